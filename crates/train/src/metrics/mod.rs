//! What a run has measured so far, and the entries that TRL would log of it.

pub(crate) mod log_history;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::metrics::log_history::LogHistory;

/// One step, summed over all ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StepResult {
    pub(crate) rows: u64,
    pub(crate) tokens: u64,
    pub(crate) targets: u64,
    pub(crate) loss: f64,
    pub(crate) grad_norm: f64,
    pub(crate) rate: f64,
    /// TRL averages accuracy and entropy within each of its passes, and then over the passes. These are the
    /// number of passes, and the sums of their averages.
    pub(crate) passes: u64,
    pub(crate) accuracy: f64,
    pub(crate) entropy: f64,
    /// Whether any rank had been asked to stop by then.
    pub(crate) asked_to_stop: bool,
    /// Whether any rank's device has something to say.
    pub(crate) has_notices: bool,
}

impl StepResult {
    pub(crate) fn is_finite(&self) -> bool {
        self.loss.is_finite() && self.grad_norm.is_finite()
    }

    /// Whether the step changes the weights.
    pub(crate) fn applies(&self) -> bool {
        self.is_finite() && self.targets > 0
    }
}

/// Sums over steps. One that was not applied counts only for its rows, tokens and time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) steps: u64,
    pub(crate) applied: u64,
    pub(crate) rows: u64,
    pub(crate) tokens: u64,
    pub(crate) seconds: f64,
    loss: f64,
    passes: u64,
    accuracy: f64,
    entropy: f64,
}

impl Totals {
    fn add(&mut self, step: &StepResult, seconds: f64) {
        self.steps += 1;
        self.rows += step.rows;
        self.tokens += step.tokens;
        self.seconds += seconds;
        if step.applies() {
            self.applied += 1;
            self.loss += step.loss;
            self.passes += step.passes;
            self.accuracy += step.accuracy;
            self.entropy += step.entropy;
        }
    }

    pub(crate) fn mean_loss(&self) -> f64 {
        self.loss / self.applied as f64
    }
}

/// The best checkpoint so far.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Best {
    pub(crate) step: u64,
    pub(crate) metric: String,
    pub(crate) greater_is_better: bool,
    pub(crate) value: f64,
}

/// All of a run's state besides its tensors. But for the times, it is the same on every rank.
/// Checkpoints hold it, so its fields are part of their format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) run: Totals,
    pub(crate) since_log: Totals,
    pub(crate) epoch: f64,
    pub(crate) skipped_in_a_row: u64,
    pub(crate) last_watched: Option<u64>,
    pub(crate) best: Option<Best>,
    /// As `trainer_state.json` has it, which is where a checkpoint keeps it.
    #[serde(skip)]
    pub(crate) log_history: LogHistory,
}

impl Progress {
    /// Whether a run can have counted this, so that counting on cannot overflow.
    pub(crate) fn is_plausible(&self) -> bool {
        let steps = self.run.steps;
        let sums = [self.run, self.since_log].map(|tally| [tally.rows, tally.tokens, tally.passes]);
        let (watched, best) =
            (self.last_watched.unwrap_or(0), self.best.as_ref().map_or(0, |best| best.step));
        let within_run = [
            self.run.applied,
            self.since_log.steps,
            self.since_log.applied,
            self.skipped_in_a_row,
            watched,
            best,
        ];
        sums.as_flattened().iter().all(|&sum| sum < 1 << 62) && within_run.iter().all(|&count| count <= steps)
    }

    pub(crate) fn add(&mut self, step: &StepResult, epoch: f64, seconds: f64) {
        self.run.add(step, seconds);
        self.since_log.add(step, seconds);
        self.epoch = epoch;
        self.skipped_in_a_row = if step.is_finite() { 0 } else { self.skipped_in_a_row + 1 };
    }

    /// Closes the steps since the last entry, of which `latest` is the last.
    pub(crate) fn training_entry(&mut self, latest: &StepResult) -> report::Log {
        let steps = std::mem::take(&mut self.since_log);
        let entry = self.entry([
            ("loss", steps.mean_loss()),
            ("grad_norm", latest.grad_norm),
            ("learning_rate", latest.rate),
            ("entropy", steps.entropy / steps.passes as f64),
            ("num_tokens", self.run.tokens as f64),
            ("mean_token_accuracy", steps.accuracy / steps.passes as f64),
        ]);
        self.remember(&entry);
        let step_seconds = Some(steps.seconds / steps.steps as f64);
        report::Log { tokens_per_second: Some(steps.tokens as f64 / steps.seconds), step_seconds, ..entry }
    }

    /// `before` is what had been done when this process began to train, `seconds` ago.
    pub(crate) fn closing_entry(&self, before: &Totals, seconds: f64, total_flos: f64) -> report::Log {
        let run = &self.run;
        // A process that ran no step has no speed of its own.
        let (steps, rows, seconds) = match run.steps - before.steps {
            0 => (run.steps, run.rows, run.seconds),
            steps => (steps, run.rows - before.rows, seconds),
        };
        self.entry([
            ("train_runtime", seconds),
            ("train_samples_per_second", rows as f64 / seconds),
            ("train_steps_per_second", steps as f64 / seconds),
            ("total_flos", total_flos),
            ("train_loss", self.run.mean_loss()),
        ])
    }

    /// `metrics` at the present step and epoch.
    pub(crate) fn entry<K: Into<String>>(&self, metrics: impl IntoIterator<Item = (K, f64)>) -> report::Log {
        let named = metrics.into_iter().map(|(key, value)| (key.into(), value));
        let metrics = named.chain([("epoch".to_owned(), self.epoch)]).collect();
        report::Log { step: self.run.steps, metrics, ..report::Log::default() }
    }

    /// A value that is not finite becomes null: JSON has no other way to say it.
    pub(crate) fn remember(&mut self, entry: &report::Log) {
        let values = entry.metrics.iter().map(|(key, value)| (key.clone(), Value::from(*value)));
        self.log_history.push(values.chain([("step".to_owned(), entry.step.into())]).collect());
    }
}
