//! The trainers, and the command that starts each.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, fs};

use anyhow::{Context, Result};

use super::{BenchJob, Data, Peer, Precision, name};
use crate::tools::Python;

/// These variables hold shardtune, and the three libraries that PyTorch computes with, to AVX2.
const AVX2_ONLY: [(&str, &str); 4] = [
    ("SHARDTUNE_CPU_ISA", "avx2"),
    ("ATEN_CPU_CAPABILITY", "avx2"),
    ("ONEDNN_MAX_CPU_ISA", "AVX2"),
    ("MKL_ENABLE_INSTRUCTIONS", "AVX2"),
];

/// The folder within a run's scratch folder that shardtune writes to.
const OUTPUT_DIR: &str = "out";
pub(super) const JOURNAL: &str = "out/events.jsonl";

/// Which shardtune runs.
#[derive(Clone, Copy)]
pub(super) enum Build {
    Current,
    /// The current one, with LoRA in place of QLoRA.
    Unquantized,
    /// The current one, which computes every row's prefix for itself.
    Unshared,
    Baseline,
}

#[derive(Clone, Copy)]
pub(super) enum Trainer {
    Shardtune { build: Build, ranks: usize },
    Peer { peer: Peer, compiled: bool, ranks: usize },
}

impl fmt::Display for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, ranks) = match *self {
            Self::Shardtune { build: Build::Current, ranks } => ("shardtune".to_owned(), ranks),
            Self::Shardtune { build: Build::Unquantized, ranks } => ("shardtune's LoRA".to_owned(), ranks),
            Self::Shardtune { build: Build::Baseline, ranks } => ("baseline".to_owned(), ranks),
            Self::Shardtune { build: Build::Unshared, ranks } => ("shardtune, sharing off".to_owned(), ranks),
            Self::Peer { peer, compiled: false, ranks } => (name(peer), ranks),
            Self::Peer { peer, compiled: true, ranks } => (format!("{}, compiled", name(peer)), ranks),
        };
        write!(f, "{name}, {ranks} rank{}", if ranks == 1 { "" } else { "s" })
    }
}

pub(super) struct Bench {
    pub python: Python,
    pub binary: PathBuf,
    pub baseline: Option<PathBuf>,
    pub flags: Vec<String>,
    pub dpo: bool,
    pub avx2: bool,
    pub widen: bool,
    pub lora: bool,
    pub qlora: bool,
}

impl Bench {
    /// Returns the command for a run of `steps` steps that writes only within `out`.
    pub(super) fn command(
        &self,
        trainer: Trainer,
        job: &BenchJob,
        steps: usize,
        out: &Path,
    ) -> Result<Command> {
        let mut command = match trainer {
            Trainer::Shardtune { build, ranks } => self.shardtune(build, ranks, job, steps, out)?,
            Trainer::Peer { peer, compiled, ranks } => {
                let micro_batches = job.micro_batches(trainer);
                let mut command = self.peer(peer, compiled, ranks, job);
                command.arg(format!("--batch={}", job.batch / ranks / micro_batches));
                command.args([format!("--accumulation={micro_batches}"), format!("--steps={steps}")]);
                fs::create_dir(out.join(OUTPUT_DIR))?;
                command.arg("--journal").arg(out.join(JOURNAL));
                command
            }
        };
        if self.avx2 {
            command.envs(AVX2_ONLY);
        }
        Ok(command)
    }

    fn shardtune(
        &self,
        build: Build,
        ranks: usize,
        job: &BenchJob,
        steps: usize,
        out: &Path,
    ) -> Result<Command> {
        let mut command = Command::new(match build {
            Build::Current | Build::Unquantized | Build::Unshared => &self.binary,
            Build::Baseline => self.baseline.as_ref().context("there is no --baseline")?,
        });
        command.arg(if self.dpo { "dpo" } else { "sft" });
        if self.dpo {
            // An empty cache makes each run pay for its reference pass.
            command.env("SHARDTUNE_CACHE", out.join("cache"));
        }
        command.args(["--logging_steps=1", "--save_strategy=no", "--report_to=none"]);
        command.arg("--train_sampling_strategy=sequential");
        command.arg("--model_name_or_path").arg(&job.model).arg("--dataset_name").arg(&job.rows);
        command.arg("--output_dir").arg(out.join(OUTPUT_DIR)).args([
            format!("--num_processes={ranks}"),
            format!("--per_device_train_batch_size={}", job.batch / ranks),
            format!("--max_length={}", job.max_length),
            format!("--max_steps={steps}"),
            format!("--bf16={}", job.precision == Precision::Bf16),
        ]);
        if self.lora {
            command.args(["--use_peft", "--lora_target_modules=all-linear"]);
        }
        command.args((self.qlora && !matches!(build, Build::Unquantized)).then_some("--load_in_4bit"));
        command.args(matches!(build, Build::Unshared).then_some("--share_prefixes=false"));
        command.args(&self.flags);
        Ok(command)
    }

    fn peer(&self, peer: Peer, compiled: bool, ranks: usize, job: &BenchJob) -> Command {
        let mut command = self.python.module(if ranks > 1 { "bench.ranks" } else { "bench.peer" });
        if ranks > 1 {
            command.args([&ranks.to_string(), "bench.peer"]);
        }
        let trl = if self.dpo { "dpo" } else { "trl" };
        command.arg(if peer.is_trl() { trl } else { "torch" }).arg(&job.model).arg(&job.rows);
        command.args([format!("--max_length={}", job.max_length), "--warmup=0".to_owned()]);
        command.args((job.precision == Precision::Bf16).then_some("--bf16"));
        command.args(compiled.then_some("--compile"));
        command.args(matches!(job.data, Data::Ragged | Data::Tools | Data::Pairs).then_some("--dynamic"));
        command.args(peer.recomputes().then_some("--checkpointing"));
        command.args(peer.precomputes().then_some("--precompute"));
        command.args(self.widen.then_some("--widen"));
        command.args(self.lora.then_some("--lora"));
        command.args(self.qlora.then_some("--load_in_4bit"));
        command
    }
}
