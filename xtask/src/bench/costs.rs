//! A trainer's memory, and the cost of reporting. Sampling slows a run, so these have runs of their own.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use super::BenchJob;
use super::journal::number;
use super::trainer::{Bench, Trainer};
use crate::tools::{cache, json_lines, output};

/// Memory peaks by the second step, which is the first to begin with the optimizer's state.
const STEPS: usize = 2;

impl Bench {
    pub(super) fn peak_megabytes(&self, trainer: Trainer, job: &BenchJob) -> Result<f64> {
        number(&self.sample_run("bench.peak_memory", trainer, job)?["peak_mb"])
    }

    /// Returns what `shardtune plan` predicts for all ranks together. A peer has no plan.
    pub(super) fn planned_megabytes(&self, trainer: Trainer, job: &BenchJob) -> Result<Option<f64>> {
        let Trainer::Shardtune { ranks, .. } = trainer else { return Ok(None) };
        let out = TempDir::new_in(cache()?)?;
        let training = self.command(trainer, job, STEPS, out.path())?;
        let mut plan = Command::new(training.get_program());
        plan.arg("plan").args(training.get_args()).arg("--json");
        plan.envs(training.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let planned = json_lines(&output(&mut plan)?).last().context("`shardtune plan` printed no JSON")?;
        Ok(Some(number(&planned["memory"]["total"])? * ranks as f64 / f64::from(1 << 20)))
    }

    /// Returns the CPU time of the process that reports every step to W&B, over that of the ranks.
    pub(super) fn reporter_share(&self, trainer: Trainer, job: &BenchJob) -> Result<f64> {
        number(&self.sample_run("bench.reporter_cost", trainer, job)?["share"])
    }

    /// Returns what the Python module `script` finds by sampling a run.
    fn sample_run(&self, script: &str, trainer: Trainer, job: &BenchJob) -> Result<Value> {
        let out = TempDir::new_in(cache()?)?;
        let command = self.command(trainer, job, STEPS, out.path())?;
        let mut sampler = self.python.module(script);
        sampler.arg(command.get_program()).args(command.get_args());
        sampler.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Ok(json_lines(&output(&mut sampler)?).last().unwrap_or_default())
    }
}
