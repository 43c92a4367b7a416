//! Runs the tests, and every check over its whole matrix on the release binary.

use std::ffi::OsStr;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::Task;
use crate::tools::{self, Binary, cargo};

const CARGO_TESTS: [&str; 2] = [
    "test --workspace --no-fail-fast",
    "test --package shardtune --package shardtune-comm --features mpi --lib mpi",
];
const TASKS_ON_THE_BINARY: [&str; 3] = ["soak", "gpu-sim", "interop"];
/// These build whatever binary they need.
const OTHER_TASKS: [&str; 4] = ["lint-python", "gpu-offline", "cluster", "installs"];

/// Continues after a failure, so that one long run shows them all.
pub(crate) fn run(binary: &Binary) -> Result<()> {
    let binary = binary.given_or_release()?;
    let mut failed = Vec::new();
    let mut step = |name: &'static str, work: &dyn Fn() -> Result<()>| {
        println!("=== {name}");
        let began = Instant::now();
        match work() {
            Ok(()) => println!("=== {name} passed in {} s", began.elapsed().as_secs()),
            Err(error) => {
                eprintln!("error: {error:#}");
                failed.push(name);
            }
        }
    };
    for line in CARGO_TESTS {
        step(line, &|| tools::run(cargo().args(line.split(' '))));
    }
    for name in TASKS_ON_THE_BINARY {
        let words = [OsStr::new("xtask"), OsStr::new(name), OsStr::new("--binary"), binary.as_os_str()];
        step(name, &|| Task::try_parse_from(words)?.run());
    }
    for name in OTHER_TASKS {
        step(name, &|| Task::try_parse_from(["xtask", name])?.run());
    }
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}
