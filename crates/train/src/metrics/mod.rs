//! What a run has measured so far, and the entries that TRL would log of it.

pub(crate) mod early_stopping;
pub(crate) mod experts;
pub(crate) mod log_history;

use std::collections::BTreeMap;

use anyhow::ensure;
use config::Options;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::metrics::early_stopping::Plateau;
use crate::metrics::log_history::LogHistory;
use crate::objective::{Mean, Metric};

/// One step, summed over all ranks.
#[derive(Clone, Debug)]
pub(crate) struct StepResult {
    pub(crate) rows: u64,
    pub(crate) tokens: u64,
    /// Those of `tokens` that were not computed again, since other rows have them too.
    pub(crate) shared_tokens: u64,
    pub(crate) flops: f64,
    /// What the objective divides the summed loss by. For SFT it is the number of targets.
    pub(crate) denominator: u64,
    pub(crate) loss: f64,
    pub(crate) grad_norm: f64,
    pub(crate) lr: f64,
    /// The number of TRL's dataloader batches in the step. TRL averages a metric within each, and then over them.
    pub(crate) batches: u64,
    /// The objective's metrics and the experts', each with its averages in those batches that have one.
    pub(crate) metrics: Vec<(&'static Metric, Mean)>,
    /// Whether any rank had been asked to stop by then.
    pub(crate) asked_to_stop: bool,
    /// Whether any rank's device has a warning.
    pub(crate) has_warnings: bool,
}

impl StepResult {
    pub(crate) fn tokens_computed(&self) -> u64 {
        self.tokens - self.shared_tokens
    }

    pub(crate) fn is_finite(&self) -> bool {
        self.loss.is_finite() && self.grad_norm.is_finite()
    }

    /// Whether the step changes the weights.
    pub(crate) fn applies(&self) -> bool {
        self.is_finite() && self.denominator > 0
    }
}

/// Sums over steps. One that was not applied counts only for its rows, tokens and time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) steps: u64,
    pub(crate) applied: u64,
    pub(crate) rows: u64,
    pub(crate) tokens: u64,
    pub(crate) seconds: f64,
    loss: f64,
    #[serde(rename = "passes")]
    batches: u64,
    /// The other metrics, by their checkpoint keys.
    #[serde(flatten, deserialize_with = "numeric_fields")]
    metrics: BTreeMap<String, f64>,
}

/// The checkpoint format lets a writer add fields of any type, which a reader ignores.
fn numeric_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, f64>, D::Error> {
    let fields = BTreeMap::<String, Value>::deserialize(deserializer)?;
    Ok(fields.into_iter().filter_map(|(key, value)| Some((key, value.as_f64()?))).collect())
}

/// Returns the key that counts the batches without this metric, such as KTO's that have no desirable row.
fn absent_key(metric: &Metric) -> String {
    format!("{}:absent", metric.checkpoint_key)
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
            self.batches += step.batches;
        }
        for (metric, mean) in &step.metrics {
            let sum = self.metrics.entry(metric.checkpoint_key.to_owned()).or_default();
            if step.applies() {
                *sum += mean.sum;
            }
            let absent = step.batches as f64 - mean.count;
            if step.applies() && absent > 0.0 {
                *self.metrics.entry(absent_key(metric)).or_default() += absent;
            }
        }
    }

    /// Returns the sums, and starts them again. The metrics keep their keys, which the checkpoint format requires.
    fn take(&mut self) -> Self {
        let metrics = self.metrics.keys().map(|key| (key.clone(), 0.0)).collect();
        std::mem::replace(self, Self { metrics, ..Self::default() })
    }

    /// Returns `None` if there were batches, and none had the metric.
    fn mean(&self, metric: &Metric) -> Option<f64> {
        let present = self.batches as f64 - self.metrics.get(&absent_key(metric)).unwrap_or(&0.0);
        (present > 0.0 || self.batches == 0).then(|| self.metrics[metric.checkpoint_key] / present)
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
    /// Only a run with early stopping has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) plateau: Option<Plateau>,
    /// A checkpoint keeps this in `trainer_state.json`.
    #[serde(skip)]
    pub(crate) log_history: LogHistory,
}

impl Progress {
    /// Whether a run can have counted this, so that counting on cannot overflow.
    pub(crate) fn is_plausible(&self) -> bool {
        let steps = self.run.steps;
        let sums = [&self.run, &self.since_log].map(|totals| [totals.rows, totals.tokens, totals.batches]);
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

    /// Drops the sums that were read from a checkpoint but are not of these `metrics`. Fails if one of theirs is
    /// missing.
    pub(crate) fn keep_metrics(&mut self, metrics: &[&Metric]) -> anyhow::Result<()> {
        for totals in [&mut self.run, &mut self.since_log] {
            totals.metrics.retain(|key, _| {
                metrics.iter().any(|metric| metric.checkpoint_key == key || absent_key(metric) == *key)
            });
            for Metric { name, checkpoint_key } in metrics {
                ensure!(totals.metrics.contains_key(*checkpoint_key), "its record has no sum of {name}");
            }
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, step: &StepResult, epoch: f64, seconds: f64) {
        self.run.add(step, seconds);
        self.since_log.add(step, seconds);
        self.epoch = epoch;
        self.skipped_in_a_row = if step.is_finite() { 0 } else { self.skipped_in_a_row + 1 };
    }

    /// Says why the run stops after the present step, if it stops early.
    pub(crate) fn reason_to_stop(&self, options: &Options) -> Option<String> {
        self.plateau.as_ref()?.reason_to_stop(options.evaluation.early_stopping?.patience)
    }

    /// Returns the log entry for the steps since the previous one, of which `latest` is the last.
    pub(crate) fn training_entry(&mut self, latest: &StepResult) -> report::Log {
        let steps = self.since_log.take();
        let common =
            [("loss", steps.mean_loss()), ("grad_norm", latest.grad_norm), ("learning_rate", latest.lr)];
        let means = latest.metrics.iter().filter_map(|(metric, _)| Some((metric.name, steps.mean(metric)?)));
        let entry = self.entry(common.into_iter().chain(with_num_tokens(means.collect(), self.run.tokens)));
        self.add_to_history(&entry);
        let step_seconds = Some(steps.seconds / steps.steps as f64);
        report::Log { tokens_per_second: Some(steps.tokens as f64 / steps.seconds), step_seconds, ..entry }
    }

    /// `before` is what had been done when this process began to train, `seconds` ago.
    pub(crate) fn final_entry(&self, before: &Totals, seconds: f64, total_flos: f64) -> report::Log {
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

    /// Returns `metrics` at the present step and epoch.
    pub(crate) fn entry<K: Into<String>>(&self, metrics: impl IntoIterator<Item = (K, f64)>) -> report::Log {
        let named = metrics.into_iter().map(|(key, value)| (key.into(), value));
        let metrics = named.chain([("epoch".to_owned(), self.epoch)]).collect();
        report::Log { step: self.run.steps, metrics, ..report::Log::default() }
    }

    /// A value that is not finite becomes null: JSON has no other way to say it.
    pub(crate) fn add_to_history(&mut self, entry: &report::Log) {
        let values = entry.metrics.iter().map(|(key, value)| (key.clone(), Value::from(*value)));
        self.log_history.push(values.chain([("step".to_owned(), entry.step.into())]).collect());
    }
}

/// Adds `num_tokens` to an objective's metrics where TRL logs it, which is after the entropy.
pub(crate) fn with_num_tokens(
    mut metrics: Vec<(&'static str, f64)>,
    tokens: u64,
) -> Vec<(&'static str, f64)> {
    let entropy = metrics.iter().position(|&(name, _)| name == Metric::ENTROPY.name);
    metrics.insert(entropy.map_or(0, |index| index + 1), ("num_tokens", tokens as f64));
    metrics
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::objective::Objective;
    use crate::objective::sft::Sft;

    fn progress_with(totals: &Value) -> Value {
        json!({
            "run": totals, "since_log": totals, "epoch": 0.5, "skipped_in_a_row": 0, "last_watched": null, "best": null,
        })
    }

    fn resume(totals: &Value) -> anyhow::Result<Value> {
        let mut progress: Progress = serde_json::from_value(progress_with(totals))?;
        progress.keep_metrics(&Vec::from_iter(Sft(kernels::TokenLoss::Nll).metrics()))?;
        Ok(json!(progress))
    }

    #[test]
    fn stored_sums_need_their_metrics_and_ignore_unknown_fields() {
        let totals = json!({
            "steps": 2, "applied": 2, "rows": 8, "tokens": 90, "seconds": 1.5, "loss": 7.25, "passes": 4,
            "accuracy": 0.75, "entropy": 9.5,
        });
        let mut extended = totals.clone();
        extended["note"] = json!("text");
        extended["count"] = json!(3);
        assert_eq!(resume(&extended).unwrap(), progress_with(&totals));

        extended["entropy"] = Value::Null;
        assert_eq!(resume(&extended).unwrap_err().to_string(), "its record has no sum of entropy");
    }
}
