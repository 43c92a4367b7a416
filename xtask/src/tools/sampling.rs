//! The seed of a run, and the choice between whole test matrices and samples of them.

use std::env;
use std::process::Command;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub(crate) struct Sampling {
    /// Run a seeded sample of each long matrix, as CI does. SHARDTUNE_SEED repeats an earlier sample
    #[arg(long)]
    pub quick: bool,
}

impl Sampling {
    /// Passes the choice on to `interop/support/harness.py`.
    pub(crate) fn apply<'a>(&self, python: &'a mut Command) -> &'a mut Command {
        python.env("SHARDTUNE_QUICK", if self.quick { "1" } else { "0" })
    }
}

/// Returns `SHARDTUNE_SEED`, or else a new seed.
pub(crate) fn run_seed() -> Result<u64> {
    match env::var("SHARDTUNE_SEED") {
        Ok(seed) => seed.parse().with_context(|| format!("SHARDTUNE_SEED is {seed:?}, not a number")),
        Err(_) => Ok(fastrand::u64(..1_000_000)),
    }
}
