//! Runs the checks in `interop/checks`, all of them even if one fails.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Result, bail, ensure};

use crate::tools::{Binary, Python, repository};

/// These have deadlines or start launchers, and must not wait for a core. The others run two at a time.
const RUN_ALONE: [&str; 5] = ["headline", "reporting", "reporting_faults", "torchrun", "trackio_inbox"];

pub(crate) fn run_checks(names: &[String], binary: &Binary) -> Result<()> {
    let known = known_checks()?;
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        bail!("there is no check `{name}`; there are {}", known.join(", "));
    }
    let (binary, python) = (binary.built()?, Python::pinned()?);
    let tokenized = tempfile::tempdir()?;
    let run = |name: &String| {
        let began = Instant::now();
        let mut check = python.module(&format!("checks.{name}"));
        // The checks compare CPUs, with more ranks than a machine has GPUs. PyTorch's idle threads would spin.
        check.env("CUDA_VISIBLE_DEVICES", "").env("OMP_NUM_THREADS", "1");
        let output = check.env("SHARDTUNE_BIN", &binary).env("SHARDTUNE_CACHE", tokenized.path()).output();
        let said = match &output {
            Ok(output) => {
                String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
            }
            Err(error) => format!("it cannot start: {error}\n"),
        };
        print!("== {name}\n{said}");
        (name.clone(), output.is_ok_and(|output| output.status.success()), began.elapsed().as_secs())
    };

    let chosen = if names.is_empty() { &known } else { names };
    let (alone, paired): (Vec<_>, Vec<_>) =
        chosen.iter().partition(|name| RUN_ALONE.contains(&name.as_str()));
    let next = AtomicUsize::new(0);
    let work =
        || Vec::from_iter(std::iter::from_fn(|| paired.get(next.fetch_add(1, Relaxed)).copied()).map(run));
    let mut results = thread::scope(|scope| {
        let other = scope.spawn(work);
        [work(), other.join().expect("a check's thread does not panic")].concat()
    });
    results.extend(alone.into_iter().map(run));

    results.sort();
    for (name, passed, seconds) in &results {
        println!("{} {name} ({seconds} s)", if *passed { "ok  " } else { "FAIL" });
    }
    let failed: Vec<_> =
        results.into_iter().filter(|(_, passed, _)| !passed).map(|(name, ..)| name).collect();
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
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
