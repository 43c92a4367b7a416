//! One run of one trainer, which is stopped except in its turns, and killed when it is dropped.

use std::fs::{self, File};
use std::ops::Range;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use rustix::process::Signal;
use tempfile::TempDir;

use super::BenchJob;
use super::journal::Journal;
use super::process_group::ProcessGroup;
use super::timeline::Timeline;
use super::trainer::{Bench, JOURNAL, Trainer};
use crate::tools::cache;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// No run gets this far, so none exports.
const ENDLESS_STEPS: usize = 1_000_000;
const LOG: &str = "log";

/// What a run tells besides its speed.
#[derive(Clone, Copy)]
pub(super) struct RunSummary {
    /// Seconds from the command's start to that of its first step, less those of the reference pass.
    pub start_up: f64,
    pub first_step_tokens: f64,
    /// These are of shardtune's first timed step, and expose a speed-up that changes the result.
    pub loss_and_grad_norm: Option<(f64, f64)>,
}

pub(super) struct Run<'a> {
    pub trainer: Trainer,
    job: &'a BenchJob,
    // The processes are dropped before the folder that they write to.
    group: ProcessGroup,
    scratch: TempDir,
    began: f64,
    turns: Vec<Range<f64>>,
}

impl<'a> Run<'a> {
    pub(super) fn start(bench: &Bench, trainer: Trainer, job: &'a BenchJob) -> Result<Self> {
        let scratch = TempDir::new_in(cache()?)?;
        let mut command = bench.command(trainer, job, ENDLESS_STEPS, scratch.path())?;
        let log = File::create(scratch.path().join(LOG))?;
        let began = now();
        let group = ProcessGroup::spawn(command.stdout(log.try_clone()?).stderr(log))?;
        group.signal(Signal::STOP)?;
        Ok(Self { trainer, job, group, scratch, began, turns: Vec::new() })
    }

    /// Lets the trainer run until `is_over` says so or fails.
    pub(super) fn take_turn(&mut self, mut is_over: impl FnMut(&Self) -> Result<bool>) -> Result<()> {
        self.group.signal(Signal::CONT)?;
        let began = now();
        self.turns.push(began..f64::INFINITY);
        while !is_over(self)? {
            thread::sleep(POLL_INTERVAL);
            if let Some(status) = self.group.exit_status()? {
                let log = fs::read(self.scratch.path().join(LOG))?;
                bail!("{} ended with {status}\n{}", self.trainer, String::from_utf8_lossy(&log));
            }
        }
        self.group.signal(Signal::STOP)?;
        *self.turns.last_mut().context("a turn has begun")? = began..now();
        Ok(())
    }

    pub(super) fn is_warm(&self) -> bool {
        self.journal().steps_done() >= self.job.warmup
    }

    pub(super) fn timeline(&self) -> Result<Timeline> {
        let journal = self.journal();
        let reports_per_epoch = self.job.reference_steps * self.job.micro_batches(self.trainer);
        Ok(Timeline {
            turns: self.turns.clone(),
            steps: journal.timed_steps(self.job.warmup)?,
            reference_seconds: journal.reference_seconds()? / reports_per_epoch as f64,
        })
    }

    pub(super) fn summary(&self) -> Result<RunSummary> {
        let journal = self.journal();
        Ok(RunSummary {
            start_up: journal.first_step_began()? - self.began - journal.reference_seconds()?,
            first_step_tokens: journal.first_step_tokens()?,
            loss_and_grad_norm: journal.loss_and_grad_norm(self.job.warmup + 1),
        })
    }

    /// There is no file while the trainer starts, and its last line may be cut within a character.
    fn journal(&self) -> Journal {
        let bytes = fs::read(self.scratch.path().join(JOURNAL)).unwrap_or_default();
        Journal::parse(&String::from_utf8_lossy(&bytes))
    }
}

/// Returns the time by the journals' clock.
fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
