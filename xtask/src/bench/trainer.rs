//! One run of one trainer.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::{BenchJob, Peer, Precision, name};
use crate::tools::{Python, cache, json_lines, output};

/// These variables hold shardtune, and the three libraries that PyTorch computes with, to AVX2.
const AVX2_ONLY: [(&str, &str); 4] = [
    ("SHARDTUNE_CPU_ISA", "avx2"),
    ("ATEN_CPU_CAPABILITY", "avx2"),
    ("ONEDNN_MAX_CPU_ISA", "AVX2"),
    ("MKL_ENABLE_INSTRUCTIONS", "AVX2"),
];

/// The folder within a run's scratch folder that shardtune writes to.
const OUTPUT_DIR: &str = "out";

/// Which shardtune runs.
#[derive(Clone, Copy)]
pub(super) enum Build {
    Current,
    /// The current one, with LoRA in place of QLoRA.
    Unquantized,
    Baseline,
}

#[derive(Clone, Copy)]
pub(super) enum Trainer {
    Shardtune { build: Build, ranks: usize },
    Peer { peer: Peer, ranks: usize },
}

impl fmt::Display for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, ranks) = match *self {
            Self::Shardtune { build: Build::Current, ranks } => ("shardtune".to_owned(), ranks),
            Self::Shardtune { build: Build::Unquantized, ranks } => ("shardtune's LoRA".to_owned(), ranks),
            Self::Shardtune { build: Build::Baseline, ranks } => ("baseline".to_owned(), ranks),
            Self::Peer { peer, ranks } => (name(peer), ranks),
        };
        write!(f, "{name}, {ranks} rank{}", if ranks == 1 { "" } else { "s" })
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct Timing {
    /// The throughput of all ranks after the warm-up. Padding does not count, and the reference pass does.
    pub tokens_per_second: f64,
    /// Seconds from the command's start to that of its first step, less those of the reference pass.
    pub start_up: f64,
    /// The loss and gradient norm of shardtune's last step, which expose a speed-up that changes the result.
    pub loss_and_grad_norm: Option<(f64, f64)>,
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
    pub(super) fn time(&self, trainer: Trainer, job: &BenchJob) -> Result<Timing> {
        let out = TempDir::new_in(cache()?)?;
        let mut command = self.command(trainer, job, out.path())?;
        let began = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64();
        let printed = output(&mut command)?;
        if let Trainer::Shardtune { .. } = trainer {
            let journal = fs::read_to_string(out.path().join(OUTPUT_DIR).join("events.jsonl"))?;
            let reference = if self.dpo { reference_seconds(&journal)? } else { 0.0 };
            return from_journal(&journal, began, job.warmup, reference);
        }
        let result = json_lines(&printed).last().context("the peer printed no result")?;
        Ok(Timing {
            tokens_per_second: number(&result["tokens_per_second"])?,
            start_up: number(&result["first_step_began"])? - began - number(&result["reference_seconds"])?,
            loss_and_grad_norm: None,
        })
    }

    pub(super) fn peak_megabytes(&self, trainer: Trainer, job: &BenchJob) -> Result<f64> {
        number(&self.sample_run("bench.peak_memory", trainer, job)?["peak_mb"])
    }

    /// Returns what `shardtune plan` predicts for all ranks together. A peer has no plan.
    pub(super) fn planned_megabytes(&self, trainer: Trainer, job: &BenchJob) -> Result<Option<f64>> {
        let Trainer::Shardtune { ranks, .. } = trainer else { return Ok(None) };
        let out = TempDir::new_in(cache()?)?;
        let training = self.command(trainer, job, out.path())?;
        let mut plan = Command::new(training.get_program());
        // A baseline may be too old to know `plan sft`.
        plan.arg("plan").args(self.dpo.then_some("dpo")).arg("--json").args(training.get_args().skip(1));
        plan.envs(training.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let planned = json_lines(&output(&mut plan)?).last().context("`shardtune plan` printed no JSON")?;
        Ok(Some(number(&planned["memory"]["total"])? * ranks as f64 / f64::from(1 << 20)))
    }

    /// Returns the CPU time of the process that reports every step to W&B, over that of the ranks.
    pub(super) fn reporter_share(&self, ranks: usize, job: &BenchJob) -> Result<f64> {
        number(
            &self.sample_run(
                "bench.reporter_cost",
                Trainer::Shardtune { build: Build::Current, ranks },
                job,
            )?["share"],
        )
    }

    /// Returns what the Python module `script` finds by sampling a run. Sampling slows it, so it is not timed.
    fn sample_run(&self, script: &str, trainer: Trainer, job: &BenchJob) -> Result<Value> {
        let out = TempDir::new_in(cache()?)?;
        let command = self.command(trainer, job, out.path())?;
        let mut sampler = self.python.module(script);
        sampler.arg(command.get_program()).args(command.get_args());
        sampler.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Ok(json_lines(&output(&mut sampler)?).last().unwrap_or_default())
    }

    fn command(&self, trainer: Trainer, job: &BenchJob, out: &Path) -> Result<Command> {
        let mut command = match trainer {
            Trainer::Shardtune { build, ranks } => self.shardtune(build, ranks, job, out)?,
            Trainer::Peer { peer, ranks } => self.peer(peer, ranks, job)?,
        };
        if self.avx2 {
            command.envs(AVX2_ONLY);
        }
        Ok(command)
    }

    fn shardtune(&self, build: Build, ranks: usize, job: &BenchJob, out: &Path) -> Result<Command> {
        let mut command = Command::new(match build {
            Build::Current | Build::Unquantized => &self.binary,
            Build::Baseline => self.baseline.as_ref().context("there is no --baseline")?,
        });
        command.arg(if self.dpo { "dpo" } else { "sft" });
        if self.dpo {
            // An empty cache makes each run pay for its reference pass.
            command.env("SHARDTUNE_CACHE", out.join("cache"));
        }
        command.args(["--logging_steps=1", "--save_strategy=no", "--report_to=none"]);
        command.arg("--model_name_or_path").arg(&job.model).arg("--dataset_name").arg(&job.data);
        command.arg("--output_dir").arg(out.join(OUTPUT_DIR)).args([
            format!("--num_processes={ranks}"),
            format!("--per_device_train_batch_size={}", job.batch / ranks),
            format!("--max_length={}", job.max_length),
            format!("--max_steps={}", job.steps),
            format!("--bf16={}", job.precision == Precision::Bf16),
        ]);
        if self.lora {
            command.args(["--use_peft", "--lora_target_modules=all-linear"]);
        }
        command.args((self.qlora && !matches!(build, Build::Unquantized)).then_some("--load_in_4bit"));
        command.args(&self.flags);
        Ok(command)
    }

    fn peer(&self, peer: Peer, ranks: usize, job: &BenchJob) -> Result<Command> {
        let mut command = self.python.command();
        if ranks > 1 {
            let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
            command.args(["-m", "torch.distributed.run", "--master_addr=127.0.0.1"]);
            command.args([format!("--master_port={port}"), format!("--nproc_per_node={ranks}")]);
            // Left to itself, torchrun gives each rank one thread however many cores there are.
            let threads = std::thread::available_parallelism()?.get() / ranks;
            command.env("OMP_NUM_THREADS", threads.max(1).to_string());
        }
        let trl = if self.dpo { "dpo" } else { "trl" };
        command.args(["-m", "bench.peer", if peer.is_trl() { trl } else { "torch" }]);
        command.arg(&job.model).arg(&job.data).args([
            format!("--batch={}", job.batch / ranks),
            format!("--max_length={}", job.max_length),
            format!("--steps={}", job.steps),
            format!("--warmup={}", job.warmup),
        ]);
        command.args((job.precision == Precision::Bf16).then_some("--bf16"));
        command.args(matches!(peer, Peer::TorchCompiled | Peer::Fsdp2Compiled).then_some("--compile"));
        command.args(peer.recomputes().then_some("--checkpointing"));
        command.args(peer.precomputes().then_some("--precompute"));
        command.args(self.widen.then_some("--widen"));
        command.args(self.lora.then_some("--lora"));
        command.args(self.qlora.then_some("--load_in_4bit"));
        Ok(command)
    }
}

/// Returns the duration of the reference pass, which must have run to its end.
fn reference_seconds(journal: &str) -> Result<f64> {
    let last = json_lines(journal).filter(|event| event["event"] == "reference").last();
    let whole = last.filter(|event| event["rows_done"] == event["rows"]);
    number(&whole.context("the journal holds no whole reference pass")?["seconds"])
}

/// Times steps by the journal's clock, as the peers do by theirs, so that the gaps between steps count.
///
/// The seconds of the `reference` pass are shared among all steps by their tokens.
fn from_journal(journal: &str, began: f64, warmup: usize, reference: f64) -> Result<Timing> {
    let of_kind = |kind: &'static str| json_lines(journal).filter(move |event| event["event"] == kind);
    let steps: Vec<Value> = of_kind("step").collect();
    ensure!(steps.len() > warmup, "the journal holds only {} steps", steps.len());
    let mut marks = vec![number(&steps[0]["time"])? - number(&steps[0]["seconds"])?];
    for step in &steps {
        marks.push(number(&step["time"])?);
    }
    let tokens_in = |steps: &[Value]| steps.iter().map(|step| number(&step["tokens"])).sum::<Result<f64>>();
    let tokens = tokens_in(&steps[warmup..])?;
    let seconds = marks[steps.len()] - marks[warmup] + reference * tokens / tokens_in(&steps)?;
    let logs = of_kind("log").map(|log| log["metrics"].clone());
    let last = logs.filter(|metrics| !metrics["grad_norm"].is_null()).last().unwrap_or_default();
    Ok(Timing {
        tokens_per_second: tokens / seconds,
        start_up: marks[0] - began - reference,
        loss_and_grad_norm: Some((number(&last["loss"])?, number(&last["grad_norm"])?)),
    })
}

fn number(value: &Value) -> Result<f64> {
    value.as_f64().with_context(|| format!("the run reported {value} in place of a finite number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warm_up_is_left_out_and_the_gaps_between_steps_count() {
        let journal = r#"{"event": "start", "time": 101}
            {"event": "step", "time": 110, "seconds": 8, "tokens": 999}
            {"event": "step", "time": 112, "seconds": 1, "tokens": 100}
            {"event": "step", "time": 115, "seconds": 1, "tokens": 200}
            {"event": "log", "metrics": {"loss": 2.5, "grad_norm": 0.5}}
            {"event": "log", "metrics": {"train_loss": 3}}"#;
        let expected =
            Timing { tokens_per_second: 60.0, start_up: 2.0, loss_and_grad_norm: Some((2.5, 0.5)) };
        assert_eq!(from_journal(journal, 100.0, 1, 0.0).unwrap(), expected);
    }

    #[test]
    fn the_timed_steps_pay_for_their_share_of_the_reference_pass() {
        let journal = r#"{"event": "reference", "rows_done": 2, "rows": 4, "seconds": 1}
            {"event": "reference", "rows_done": 4, "rows": 4, "seconds": 4}
            {"event": "step", "time": 110, "seconds": 5, "tokens": 100}
            {"event": "step", "time": 117, "seconds": 7, "tokens": 300}
            {"event": "log", "metrics": {"loss": 0.6, "grad_norm": 0.5}}"#;
        let timing = from_journal(journal, 100.0, 1, reference_seconds(journal).unwrap()).unwrap();
        assert_eq!((timing.tokens_per_second, timing.start_up), (30.0, 1.0));
        assert!(reference_seconds(journal.lines().next().unwrap()).is_err());
    }
}
