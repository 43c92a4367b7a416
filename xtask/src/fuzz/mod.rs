//! Runs the fuzz targets under caps on memory and time, from seeds that are the tests' own files.

mod seeds;

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::tools::{Python, cache, repository, run};
use seeds::seeds;

const TARGETS: [&str; 12] = [
    "checkpoint",
    "deepspeed",
    "files",
    "flags",
    "folder",
    "journal",
    "model",
    "prompts",
    "quantized",
    "rendezvous",
    "rows",
    "template",
];

#[derive(clap::Args)]
pub(crate) struct FuzzOptions {
    /// Targets to fuzz [default: all]
    #[arg(value_parser = TARGETS)]
    targets: Vec<String>,
    /// How long each target runs
    #[arg(long, default_value_t = 600)]
    seconds: u64,
}

pub(crate) fn run_targets(options: &FuzzOptions) -> Result<()> {
    let mut failed = Vec::new();
    let is_chosen =
        |target: &&str| options.targets.is_empty() || options.targets.iter().any(|name| name == *target);
    for target in TARGETS.into_iter().filter(is_chosen) {
        let corpus = cache()?.join("fuzz").join(target);
        fs::create_dir_all(&corpus)?;
        for (index, seed) in seeds(target)?.iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed)?;
        }
        if target == "files" {
            run(Python::pinned()?.module("reference.fuzz_seeds").arg(&corpus))?;
        }
        let mut fuzzer = Command::new("cargo");
        // With no sanitizer, stable Rust will do. Overflow checks are on.
        fuzzer
            .args(["fuzz", "run", "--sanitizer=none", "--codegen-units=16", "readers"])
            .arg(&corpus)
            .arg("--");
        fuzzer.args(["-rss_limit_mb=2048", "-malloc_limit_mb=1024", "-timeout=20", "-max_len=16384"]);
        fuzzer.arg(format!("-max_total_time={}", options.seconds));
        fuzzer.arg(format!("-artifact_prefix={}-", corpus.display()));
        fuzzer.arg(format!("-dict={}", repository().join("fuzz/words.dict").display()));
        // Jobs sync their files, which costs nothing on a file system in memory.
        fuzzer.env("SHARDTUNE_FUZZ", target).env("TMPDIR", "/dev/shm").env("HF_HUB_OFFLINE", "1");
        if let Err(error) = run(fuzzer.current_dir(repository())) {
            eprintln!("{error:#}");
            failed.push(target);
        }
    }
    ensure!(
        failed.is_empty(),
        "{} failed; see the output above. If nothing was built, install g++ and `cargo install --locked cargo-fuzz`",
        failed.join(", ")
    );
    Ok(())
}
