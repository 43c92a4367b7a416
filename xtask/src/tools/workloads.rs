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

    /// Also makes those of `names` that are not there. The pairs and the large models are written only when needed.
    pub(crate) fn prepare_with(&self, python: &Python, names: &[String]) -> Result<PathBuf> {
        let dir = self.prepare(python)?;
        for name in names.iter().filter(|name| !dir.join(name).exists()) {
            eprintln!("Making {name} in {}", dir.display());
            run(python.module("bench.workloads").arg(&dir).args(["--add", name]))?;
        }
        Ok(dir)
    }
}
