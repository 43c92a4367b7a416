//! Times two trainers in turns, or one alone, until the spread is small enough or the time is up.

use std::time::Instant;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};

use super::rounds::Rounds;
use super::run::{Run, RunSummary};
use super::trainer::{Bench, Trainer};
use super::{BenchJob, Schedule, peak};

/// With less memory than this, the kernel would soon drop the trainers' mapped files, or kill a process.
const LEAST_AVAILABLE_KILOBYTES: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Comparison {
    pub rounds: Rounds,
    /// There is one for each trainer.
    pub summaries: Vec<RunSummary>,
    /// The machine's peak FLOP/s after each turn.
    pub peaks: Vec<f64>,
    /// Whether whole runs alternated in place of turns.
    pub ran_apart: bool,
}

#[derive(Debug)]
struct MemoryShortage;

impl fmt::Display for MemoryShortage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the trainers do not fit in memory together")
    }
}

impl Comparison {
    pub(super) fn measure(
        bench: &Bench,
        trainers: &[Trainer],
        job: &BenchJob,
        schedule: &Schedule,
    ) -> Result<Self> {
        if schedule.apart && trainers.len() > 1 {
            return Self::apart(bench, trainers, job, schedule);
        }
        match Self::in_turns(bench, trainers, job, schedule) {
            Err(error) if error.is::<MemoryShortage>() => {
                eprintln!("{error}, so they run apart");
                Self::apart(bench, trainers, job, schedule)
            }
            outcome => outcome,
        }
    }

    fn in_turns(bench: &Bench, trainers: &[Trainer], job: &BenchJob, schedule: &Schedule) -> Result<Self> {
        let check_memory = || if trainers.len() > 1 { ensure_memory_is_left() } else { Ok(()) };
        let mut runs = Vec::new();
        for &trainer in trainers {
            eprintln!("warming up {trainer}");
            let mut run = Run::start(bench, trainer, job)?;
            run.take_turn(|run| check_memory().map(|()| run.is_warm()))?;
            runs.push(run);
        }
        ensure_same_work(trainers, &summarize(&runs)?)?;
        let mut comparison = Self::default();
        let began = Instant::now();
        while !comparison.is_done(schedule, began) {
            for run in &mut runs {
                let seconds = turn_seconds(run.trainer, job, schedule);
                let turn_began = Instant::now();
                run.take_turn(|_| check_memory().map(|()| turn_began.elapsed().as_secs_f64() >= seconds))?;
                comparison.measure_peak(job);
            }
            let timelines = runs.iter().map(Run::timeline).collect::<Result<Vec<_>>>()?;
            let reported = comparison.rounds.count();
            comparison.rounds = Rounds::of_turns(&timelines);
            if comparison.rounds.count() > reported {
                comparison.report_progress(began);
            }
        }
        comparison.summaries = summarize(&runs)?;
        Ok(comparison)
    }

    /// In each round every trainer starts anew, warms up, and is timed for one step.
    fn apart(bench: &Bench, trainers: &[Trainer], job: &BenchJob, schedule: &Schedule) -> Result<Self> {
        let mut comparison = Self { ran_apart: true, ..Self::default() };
        let began = Instant::now();
        while !comparison.is_done(schedule, began) {
            let mut results = Vec::new();
            for &trainer in trainers {
                let mut run = Run::start(bench, trainer, job)?;
                run.take_turn(|run| Ok(run.is_warm() && !run.timeline()?.steps.is_empty()))?;
                comparison.measure_peak(job);
                results.push((run.timeline()?.all_work(), run.summary()?));
            }
            let (round, summaries) = results.into_iter().unzip();
            comparison.rounds.push(round);
            comparison.summaries = summaries;
            ensure_same_work(trainers, &comparison.summaries)?;
            comparison.report_progress(began);
        }
        Ok(comparison)
    }

    pub(super) fn is_steady(&self, schedule: &Schedule) -> bool {
        self.rounds.spread().is_some_and(|spread| 100.0 * spread < schedule.spread)
    }

    fn is_done(&self, schedule: &Schedule, began: Instant) -> bool {
        let is_late = began.elapsed().as_secs_f64() >= 60.0 * schedule.minutes;
        let rounds = self.rounds.count();
        (is_late && rounds > 0) || (rounds >= schedule.rounds && self.is_steady(schedule))
    }

    fn measure_peak(&mut self, job: &BenchJob) {
        if job.flops_per_token.is_some() {
            self.peaks.extend(peak::measure_flops(job.precision));
        }
    }

    fn report_progress(&self, began: Instant) {
        let (seconds, rounds, ratio) = (began.elapsed().as_secs(), self.rounds.count(), self.rounds.ratio());
        let spread = self.rounds.spread().map(|spread| format!(", spread {:.1}%", 100.0 * spread));
        eprintln!("{seconds} s, round {rounds}: {ratio:.3}{}", spread.unwrap_or_default());
    }
}

fn summarize(runs: &[Run]) -> Result<Vec<RunSummary>> {
    runs.iter().map(Run::summary).collect()
}

/// A peer's whole step is far longer than shardtune's, so with equal turns shardtune would take needless steps.
fn turn_seconds(trainer: Trainer, job: &BenchJob, schedule: &Schedule) -> f64 {
    let is_slow = matches!(trainer, Trainer::Peer { .. }) && job.micro_batches(trainer) == 1;
    schedule.turn * if is_slow { 2.0 } else { 1.0 }
}

fn ensure_same_work(trainers: &[Trainer], summaries: &[RunSummary]) -> Result<()> {
    let [first, second] = summaries else { return Ok(()) };
    ensure!(
        first.first_step_tokens == second.first_step_tokens,
        "the first step has {} tokens in {}, but {} in {}",
        first.first_step_tokens,
        trainers[0],
        second.first_step_tokens,
        trainers[1]
    );
    Ok(())
}

fn ensure_memory_is_left() -> Result<()> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let field = text.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.split_whitespace().next());
    let kilobytes: u64 = field.context("/proc/meminfo lacks MemAvailable")?.parse()?;
    ensure!(kilobytes >= LEAST_AVAILABLE_KILOBYTES, MemoryShortage);
    Ok(())
}
