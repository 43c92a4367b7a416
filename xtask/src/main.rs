//! The project's chores, as `cargo xtask COMMAND`.

mod bench;
mod cluster;
mod fuzz;
mod gpu;
mod interop;
mod soak;
mod tools;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use tools::{Binary, Python, Workloads, repository, run};

/// The project's chores. Those that need Python install the packages of interop/requirements.txt into
/// ~/.cache/shardtune-xtask, unless SHARDTUNE_PYTHON names an interpreter that has them.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check the release binary against PyTorch, transformers, TRL and W&B.
    Interop {
        /// Checks to run, by their names in interop/checks [default: all]
        names: Vec<String>,
        #[command(flatten)]
        binary: Binary,
    },
    /// Train a full-size OPT-350m for two steps on eight ranks, and check its memory and its export.
    FullSize {
        #[command(flatten)]
        binary: Binary,
        #[command(flatten)]
        workloads: Workloads,
    },
    /// Time shardtune and its PyTorch peers in turns.
    Bench(Box<bench::Options>),
    /// Kill a tiny job at random, again and again, and compare its end with an unbroken one's.
    Soak(soak::Options),
    /// Check the GPU back end on simulated GPUs, or with `-- sft FLAGS` run shardtune on eight of them.
    GpuSim(gpu::Simulation),
    /// Check the GPU kernels with the real NVRTC, and the attention graphs with the real cuDNN.
    GpuOffline,
    /// Run jobs on two hosts, made as network namespaces, over MPICH and on simulated GPUs. It needs root.
    Cluster(cluster::Options),
    /// Fuzz the readers. It needs cargo-fuzz.
    Fuzz(fuzz::Options),
    /// Install with cargo and with pip, and train with each outside the checkout.
    Installs,
    /// Write anew the fixtures that `cargo test` holds.
    Fixtures,
    /// Run ruff and mypy on interop/.
    LintPython,
}

fn main() -> ExitCode {
    match Task::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

impl Task {
    fn run(self) -> Result<()> {
        match self {
            Self::Interop { names, binary } => interop::run_checks(&names, &binary),
            Self::FullSize { binary, workloads } => {
                let python = Python::pinned()?;
                let mut check = python.module("checks.standalone.full_size");
                run(check.arg(workloads.made(&python)?).env("SHARDTUNE_BIN", binary.built()?))
            }
            Self::Bench(options) => bench::run(&options),
            Self::Soak(options) => soak::run(&options),
            Self::GpuSim(simulation) => simulation.run(),
            Self::GpuOffline => gpu::check_with_real_libraries(),
            Self::Cluster(options) => cluster::check(&options),
            Self::Fuzz(options) => fuzz::run_targets(&options),
            Self::Installs => {
                let python = Python::pinned()?;
                run(python
                    .module("checks.standalone.installs")
                    .env("SHARDTUNE_SIMULATOR", gpu::simulator(&python)?))
            }
            Self::Fixtures => run(Python::pinned()?.module("reference.make_fixtures").arg(repository())),
            Self::LintPython => {
                let python = Python::pinned()?;
                ["ruff format --check", "ruff check", "mypy ."].into_iter().try_for_each(|linter| {
                    run(python
                        .command()
                        .arg("-m")
                        .args(linter.split(' '))
                        .current_dir(repository().join("interop")))
                })
            }
        }
    }
}
