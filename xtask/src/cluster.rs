//! Jobs on two test hosts, which are network namespaces of this machine. It needs root, iproute2 and MPICH.

use anyhow::{Context, Result};

use crate::gpu::simulator;
use crate::tools::{Binary, Python, run};

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    binary: Binary,
    /// Parts to run, by their names in interop/cluster/two_machines.py [default: all]
    parts: Vec<String>,
}

pub(crate) fn check(options: &Options) -> Result<()> {
    // A debug build: the cases are tiny, and a release build with another feature would take longer than they do.
    let binary = options.binary.given_or_built(&["--features", "mpi"]);
    let binary = binary.context("on Debian, this needs the packages mpich, libmpich-dev and libclang-dev")?;
    let python = Python::pinned()?;
    let mut suite = python.module("cluster.two_machines");
    run(suite
        .args(&options.parts)
        .env("SHARDTUNE_BIN", binary)
        .env("SHARDTUNE_SIMULATOR", simulator(&python)?))
}
