//! The two figures by which runs are compared: the training loss at the end, and the export's evaluation.

use std::collections::{BTreeMap, VecDeque};

use crate::format::format_float;
use crate::journal::{Event, Log};

/// A value, and a caption that says what it is.
pub(super) type Figure = (String, String);

#[derive(Default)]
pub(super) struct Losses {
    /// The steps of the last logging window and those after it. A skipped step has no loss.
    recent: VecDeque<(u64, Option<f64>)>,
    /// How many of them are in that window.
    logged: usize,
    /// How many steps the last log entry covers.
    last_entry: usize,
    evaluations: BTreeMap<u64, f64>,
    /// The step that a notice has called the best.
    best: Option<u64>,
    /// The step whose weights were exported.
    exported: Option<u64>,
}

impl Losses {
    /// Takes the run's events, except those of steps that a resume has rolled back.
    pub(super) fn add(&mut self, event: &Event) {
        match event {
            Event::Start(_) => (self.best, self.exported) = (None, None),
            Event::Step(step) => self.recent.push_back((step.step, Some(step.loss))),
            Event::Skipped(skipped) => self.skip(skipped.step),
            Event::Log(log) => self.add_log(log),
            Event::Notice(notice) => self.add_notice(&notice.text),
            Event::Saved(saved) if saved.checkpoint.is_none() => {
                self.exported = Some(saved.weights_step.or(self.best).unwrap_or(saved.step));
            }
            _ => {}
        }
    }

    fn skip(&mut self, step: u64) {
        if let Some((_, loss)) = self.recent.back_mut().filter(|last| last.0 == step) {
            *loss = None;
        }
    }

    fn add_log(&mut self, log: &Log) {
        if log.get("loss").is_some() {
            // The last entry of a run may cover fewer steps, so the window is the longer of the last two entries.
            let entry = self.recent.len() - self.logged;
            self.logged = entry.max(std::mem::replace(&mut self.last_entry, entry));
            self.recent.drain(..self.recent.len() - self.logged);
        }
        if let Some(loss) = log.get("eval_loss") {
            self.evaluations.insert(log.step, loss);
        }
    }

    fn add_notice(&mut self, text: &str) {
        if let Some(step) = step_without_targets(text) {
            self.skip(step);
        }
        if let Some((step, loss)) = best_model(text) {
            self.best = Some(step);
            // After a resume into another folder, the evaluation itself is in the other journal.
            if let Some(loss) = loss {
                self.evaluations.entry(step).or_insert(loss);
            }
        }
    }

    /// The mean over one logging window that ends at the last step.
    ///
    /// The few steps after the last entry would by themselves be nearly as noisy as a single step.
    pub(super) fn training(&self) -> Option<Figure> {
        let unlogged = self.recent.len() - self.logged;
        let window = self.recent.range(self.recent.len() - self.logged.max(unlogged)..);
        let (first, last) = (window.clone().next()?.0, self.recent.back()?.0);
        let losses = window.clone().filter_map(|&(_, loss)| loss);
        let (applied, sum) = (losses.clone().count(), losses.sum::<f64>());
        let steps = if first == last { format!("step {last}") } else { format!("steps {first}–{last}") };
        let mean = format_float(sum / applied as f64);
        Some(match (applied, window.len() - applied) {
            (0, _) => ("none".into(), format!("{steps} skipped")),
            (1, 0) => (mean, steps),
            (_, 0) => (mean, format!("mean of {steps}")),
            (_, skipped) => (mean, format!("mean of {steps}, less {skipped} skipped")),
        })
    }

    /// The evaluation of the exported weights. Without an export it is the latest one.
    pub(super) fn evaluation(&self) -> Option<Figure> {
        let (latest, latest_loss) = self.evaluations.last_key_value()?;
        let Some(step) = self.exported else {
            return Some((format_float(*latest_loss), format!("step {latest}, not exported")));
        };
        let loss = self.evaluations.get(&step).map_or("none recorded".into(), |&loss| format_float(loss));
        Some((loss, format!("exported, step {step}")))
    }
}

/// The step that a warning says had no targets. Its step event has a loss of 0, and nothing else marks it as skipped.
fn step_without_targets(notice: &str) -> Option<u64> {
    notice.strip_prefix("Step ")?.strip_suffix(" was skipped: none of its rows has a target.")?.parse().ok()
}

/// The step in the notice of `--load_best_model_at_end`, and its loss if that was the metric.
///
/// A journal without `weights_step` has no other record of which weights were exported.
fn best_model(notice: &str) -> Option<(u64, Option<f64>)> {
    let (folder, metric) = notice.strip_prefix("The best model is that of ")?.rsplit_once(", with eval_")?;
    let step = folder.rsplit_once("checkpoint-")?.1.parse().ok()?;
    let loss = metric.strip_prefix("loss ").and_then(|value| value.strip_suffix('.')?.parse().ok());
    Some((step, loss))
}
