//! The project's tasks, run as `cargo xtask COMMAND`.

mod bench;
mod cluster;
mod compare;
mod full;
mod fuzz;
mod gpu;
mod gpu_cost;
mod interop;
mod soak;
mod tools;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use tools::{Binary, Python, Sampling, Workloads, repository, run};

/// The project's tasks. Those that need Python install the packages of interop/requirements.txt into
/// ~/.cache/shardtune-xtask, unless SHARDTUNE_PYTHON names an interpreter that has them.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the tests and every check that CI samples, each over its whole matrix. It needs root.
    Full {
        #[command(flatten)]
        binary: Binary,
    },
    /// Check the release binary against PyTorch, transformers, TRL and W&B.
    Interop(interop::InteropOptions),
    /// Check that an older binary gives the same bytes on every committed parity case, and that its checkpoints resume.
    Compare(compare::CompareOptions),
    /// Train a full-size OPT-350m for two steps on eight ranks, and check its memory and its export.
    FullSize {
        #[command(flatten)]
        binary: Binary,
        #[command(flatten)]
        workloads: Workloads,
    },
    /// Time shardtune in turns with its PyTorch peers, or with another build of itself.
    Bench(Box<bench::BenchOptions>),
    /// Kill a tiny job at random, again and again, and compare its end with an uninterrupted one's.
    Soak(soak::SoakOptions),
    /// Check the GPU back end on simulated GPUs, or with `-- sft FLAGS` run shardtune on eight of them.
    GpuSim(gpu::SimulationOptions),
    /// Count a full-size step on H100s without computing it, and print the time and the share of peak that follow.
    GpuCost(gpu_cost::CostOptions),
    /// Check the GPU kernels with the real NVRTC, and the attention graphs with the real cuDNN.
    GpuOffline(gpu::OfflineOptions),
    /// Run jobs on two hosts, made as network namespaces, over MPICH and on simulated GPUs. It needs root.
    Cluster(cluster::ClusterOptions),
    /// Fuzz the readers. It needs cargo-fuzz.
    Fuzz(fuzz::FuzzOptions),
    /// Install with cargo and with pip, train with each outside the checkout, and test the Python package.
    Installs {
        /// Build both in the dev profile, as CI does, which reuses what `cargo test` has compiled
        #[arg(long)]
        quick: bool,
    },
    /// Write the committed files that `cargo test` reads.
    Fixtures {
        /// Write only these families' parity cases, by their names in interop/reference/cases [default: all files]
        families: Vec<String>,
    },
    /// Run ruff and mypy on interop/ and on the Python package.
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
            Self::Full { binary } => full::run(&binary),
            Self::Interop(options) => interop::run(&options),
            Self::Compare(options) => compare::run(&options),
            Self::FullSize { binary, workloads } => {
                let python = Python::pinned()?;
                let mut check = python.module("checks.standalone.full_size");
                run(check.arg(workloads.prepare(&python)?).env("SHARDTUNE_BIN", binary.given_or_release()?))
            }
            Self::Bench(options) => bench::run(&options),
            Self::Soak(options) => soak::run(&options),
            Self::GpuSim(options) => gpu::simulate(&options),
            Self::GpuCost(options) => gpu_cost::run(&options),
            Self::GpuOffline(options) => gpu::check_with_real_libraries(&options),
            Self::Cluster(options) => cluster::check(&options),
            Self::Fuzz(options) => fuzz::run_targets(&options),
            Self::Installs { quick } => {
                let python = Python::pinned()?;
                let mut check = python.module("checks.standalone.installs");
                run(Sampling { quick }.apply(&mut check).env("SHARDTUNE_SIMULATOR", gpu::simulator(&python)?))
            }
            Self::Fixtures { families } => {
                run(Python::pinned()?.module("reference.make_fixtures").args(families))
            }
            Self::LintPython => lint_python(),
        }
    }
}

fn lint_python() -> Result<()> {
    let python = Python::pinned()?;
    // Each has its own settings, since the package supports older versions of Python than the checks do.
    for (folder, mypy) in [(repository().join("interop"), "mypy ."), (repository().to_owned(), "mypy")] {
        for linter in ["ruff format --check", "ruff check", mypy] {
            let mut command = python.command();
            // mypy would take what PYTHONPATH has for an installed package without types.
            run(command.arg("-m").args(linter.split(' ')).current_dir(&folder).env_remove("PYTHONPATH"))?;
        }
    }
    Ok(())
}
