//! Checks each operation on the first GPU.
//!
//! A kernel's fault spoils every later call of its process. So a process stops at its first failure, and a new one goes
//! on from the next check. A file tells which check is running, even if the process crashes.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use cuda::{GpuInfo, SelfCheck};

use super::checklist::Checklist;
use super::process::CheckProcess;
use crate::subprocess;

/// The hidden flag that names the file.
pub(super) const CURSOR: &str = "cursor";

pub(super) fn check(checklist: &mut Checklist) -> Result<()> {
    let (checks, cursor) = (SelfCheck::all(), tempfile::NamedTempFile::new()?);
    let mut next = 0;
    while next < checks.len() {
        fs::write(&cursor, next.to_string())?;
        let mut command = subprocess::shardtune(super::NAME)?;
        command.args(["--part", "kernels", "--device", "cuda", &format!("--{CURSOR}")]).arg(cursor.path());
        let outcome = CheckProcess::wait_all(vec![CheckProcess::spawn(&mut command)?]);
        let last = read(cursor.path())?;
        match outcome {
            Ok(passed) => checklist.failed |= !passed,
            Err(error) => checklist.record(&format!("GPU {}", checks[last].name), Err(error)),
        }
        next = last + 1;
    }
    Ok(())
}

/// Runs in the process that [`check`] starts.
pub(super) fn run_until_failure(gpu_info: &GpuInfo, cursor: &Path, checklist: &mut Checklist) -> Result<()> {
    for (index, check) in SelfCheck::all().iter().enumerate().skip(read(cursor)?) {
        fs::write(cursor, index.to_string())?;
        let outcome = check.run(gpu_info, train::kernel_cache());
        checklist.record(&format!("GPU {}", check.name), outcome.map(|()| String::new()));
        if checklist.failed {
            break;
        }
    }
    Ok(())
}

fn read(cursor: &Path) -> Result<usize> {
    fs::read_to_string(cursor)?.parse().context("the number of the running check is lost")
}
