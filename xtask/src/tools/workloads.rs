//! The full-size models and rows that the benchmarks train on.

use std::env;
use std::path::{PathBuf, absolute};

use anyhow::Result;

use super::paths::cache;
use super::process::run;
use super::python::Python;

#[derive(clap::Args)]
pub(crate) struct Workloads {
    /// Where the workloads are kept, and made if they are not there [default: $SHARDTUNE_WORKLOADS, or in the cache]
    #[arg(long, value_name = "DIR")]
    workloads: Option<PathBuf>,
}

impl Workloads {
    pub(crate) fn prepare(&self, python: &Python) -> Result<PathBuf> {
        let dir =
            match self.workloads.clone().or_else(|| env::var_os("SHARDTUNE_WORKLOADS").map(PathBuf::from)) {
                Some(dir) => absolute(dir)?,
                None => cache()?.join("workloads"),
            };
        // The script writes this file last.
        if !dir.join("ragged.jsonl").exists() {
            eprintln!("Making the workloads in {}", dir.display());
            run(python.module("bench.workloads").arg(&dir))?;
        }
        Ok(dir)
    }

    /// Also makes those of `models` that are not there. The large ones are written only when a run names them.
    pub(crate) fn prepare_with(&self, python: &Python, models: &[String]) -> Result<PathBuf> {
        let dir = self.prepare(python)?;
        for model in models.iter().filter(|model| !dir.join(model).exists()) {
            eprintln!("Making {model} in {}", dir.display());
            run(python.module("bench.workloads").arg(&dir).args(["--model", model]))?;
        }
        Ok(dir)
    }
}
