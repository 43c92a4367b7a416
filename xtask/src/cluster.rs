//! Jobs on two test hosts, which are network namespaces of this machine. It needs root, iproute2 and MPICH.

use anyhow::{Context, Result};

use crate::gpu::simulator;
use crate::tools::{Binary, Python, Sampling, run};

#[derive(clap::Args)]
pub(crate) struct ClusterOptions {
    #[command(flatten)]
    binary: Binary,
    #[command(flatten)]
    sampling: Sampling,
    /// Parts to run, by their names in interop/cluster/two_machines.py [default: all]
    parts: Vec<String>,
}

pub(crate) fn check(options: &ClusterOptions) -> Result<()> {
    // The cases are tiny, so a debug build is done with them sooner than a release build with MPI would compile.
    let binary = options.binary.given_or_built(&["--features", "mpi"]);
    let binary = binary.context("on Debian, this needs the packages mpich, libmpich-dev and libclang-dev")?;
    let python = Python::pinned()?;
    let mut suite = python.module("cluster.two_machines");
    options.sampling.apply(&mut suite);
    run(suite
        .args(&options.parts)
        .env("SHARDTUNE_BIN", binary)
        .env("SHARDTUNE_SIMULATOR", simulator(&python)?))
}
