//! Runs the checks in `interop/checks`, all of them even if one fails.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Result, bail, ensure};

use crate::tools::{Binary, Python, Sampling, repository, run_seed};

/// These have deadlines or start launchers, and must not wait for a core, so they run one at a time.
const TIME_SENSITIVE: [&str; 5] = ["headline", "reporting", "reporting_faults", "torchrun", "trackio_inbox"];
/// The other checks run beside those, this many at a time and at a lower priority.
const BACKGROUND_WORKERS: usize = 2;
const BACKGROUND_NICENESS: i32 = 10;
/// These start first, so that no long check is left to run alone at the end.
const SLOWEST: [&str; 8] =
    ["real_models", "preferences", "example", "data", "lora", "parity", "variants", "quantization"];

#[derive(clap::Args)]
pub(crate) struct InteropOptions {
    /// Checks to run, by their names in interop/checks [default: all]
    names: Vec<String>,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    binary: Binary,
}

struct CheckResult<'a> {
    name: &'a str,
    passed: bool,
    seconds: u64,
}

struct CheckRunner<'a> {
    python: Python,
    binary: &'a Path,
    token_cache: &'a Path,
    sampling: &'a Sampling,
    seed: u64,
}

pub(crate) fn run(options: &InteropOptions) -> Result<()> {
    let known = known_checks()?;
    if let Some(name) = options.names.iter().find(|name| !known.contains(name)) {
        bail!("there is no check `{name}`; there are {}", known.join(", "));
    }
    let chosen = if options.names.is_empty() { &known } else { &options.names };
    let (time_sensitive, mut background): (Vec<_>, Vec<_>) =
        chosen.iter().map(String::as_str).partition(|name| TIME_SENSITIVE.contains(name));
    background.sort_by_key(|name| !SLOWEST.contains(name));

    let token_cache = tempfile::tempdir()?;
    let runner = CheckRunner {
        binary: &options.binary.given_or_release()?,
        python: Python::pinned()?,
        token_cache: token_cache.path(),
        sampling: &options.sampling,
        seed: run_seed()?,
    };
    let next = AtomicUsize::new(0);
    let work_in_background = || {
        // On Linux this applies to the calling thread and to the processes that it starts.
        _ = rustix::process::nice(BACKGROUND_NICENESS);
        let mut results = Vec::new();
        while let Some(name) = background.get(next.fetch_add(1, Ordering::Relaxed)) {
            results.push(runner.run(name));
        }
        results
    };
    let mut results = thread::scope(|scope| {
        let workers: Vec<_> = (0..BACKGROUND_WORKERS).map(|_| scope.spawn(work_in_background)).collect();
        let mut results: Vec<_> = time_sensitive.iter().map(|name| runner.run(name)).collect();
        for worker in workers {
            results.extend(worker.join().expect("a check's thread does not panic"));
        }
        results
    });

    results.sort_by_key(|result| result.name);
    for CheckResult { name, passed, seconds } in &results {
        println!("{} {name} ({seconds} s)", if *passed { "ok  " } else { "FAIL" });
    }
    let failed: Vec<_> = results.iter().filter(|result| !result.passed).map(|result| result.name).collect();
    ensure!(
        failed.is_empty(),
        "with SHARDTUNE_SEED={}, these checks failed: {}",
        runner.seed,
        failed.join(", ")
    );
    Ok(())
}

impl CheckRunner<'_> {
    /// Prints the check's output when it ends, so that checks which run at once do not interleave.
    fn run<'a>(&self, name: &'a str) -> CheckResult<'a> {
        let began = Instant::now();
        let mut check = self.python.module(&format!("checks.{name}"));
        self.sampling.apply(&mut check).env("SHARDTUNE_SEED", self.seed.to_string());
        check.env("SHARDTUNE_BIN", self.binary).env("SHARDTUNE_CACHE", self.token_cache);
        // The checks compare CPUs, with more ranks than a machine has GPUs. PyTorch's idle threads would spin.
        check.env("CUDA_VISIBLE_DEVICES", "").env("OMP_NUM_THREADS", "1");
        let (passed, printed) = match check.output() {
            Ok(output) => (output.status.success(), [output.stdout, output.stderr].concat()),
            Err(error) => (false, format!("it cannot start: {error}\n").into_bytes()),
        };
        print!("== {name}\n{}", String::from_utf8_lossy(&printed));
        CheckResult { name, passed, seconds: began.elapsed().as_secs() }
    }
}

fn known_checks() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(repository().join("interop/checks"))? {
        names.extend(entry?.file_name().to_string_lossy().strip_suffix(".py").map(str::to_owned));
    }
    names.retain(|name| name != "__init__");
    names.sort();
    Ok(names)
}
