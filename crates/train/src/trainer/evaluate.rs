//! When the run evaluates, and what an evaluation changes in its progress.

use anyhow::Result;
use config::options::Cadence;
use report::Event;

use super::Trainer;
use crate::evaluation::Evaluation;
use crate::metrics::early_stopping::Plateau;
use crate::plan::steps::Step;

impl Trainer<'_> {
    /// Generates samples and evaluates, as far as that is due after `step`. Returns whether either was.
    pub(super) fn evaluate_if_due(&mut self, step: &Step) -> Result<bool> {
        let samples = self.options.samples.as_ref().is_some_and(|samples| self.is_due(samples.cadence, step));
        if samples {
            self.generate_samples()?;
        }
        if !self.is_due(self.options.evaluation.cadence, step) {
            return Ok(samples);
        }
        let metrics = self.evaluate()?;
        if let Some((stopping, by)) =
            self.options.evaluation.early_stopping.zip(self.options.saving.best.as_ref())
        {
            self.progress.plateau.get_or_insert_with(|| Plateau::new(by, stopping.threshold)).add(&metrics);
        }
        Ok(true)
    }

    fn is_due(&self, cadence: Cadence, step: &Step) -> bool {
        let (delay, total) = (self.options.evaluation.delay, self.plan.steps.total);
        let due = cadence.is_due(step.number, total, step.ends_epoch);
        match cadence {
            Cadence::Never => false,
            Cadence::Every(_) => (due || step.number == total) && step.number as f64 >= delay,
            Cadence::EveryEpoch => due && step.epoch >= delay,
        }
    }

    /// Logs an evaluation, and returns its metrics.
    pub(super) fn evaluate(&mut self) -> Result<Vec<(String, f64)>> {
        let (split, prepared) =
            self.data.eval.as_ref().zip(self.inputs.eval.as_ref()).expect("the run evaluates");
        self.phase.enter(format!("in the evaluation after step {}", self.progress.run.steps));
        let mut evaluation = Evaluation::new(&self.engine, split, &prepared.sources);
        for rows in self.plan.eval_batches(split.dataset.len()) {
            evaluation.add(&rows)?;
        }
        let rows_per_batch = self.options.batch.eval_rows(self.plan.ranks);
        let metrics = evaluation.metrics(rows_per_batch, Some(self.progress.run.tokens))?;
        let entry = self.progress.entry(metrics.clone());
        self.progress.add_to_history(&entry);
        self.emit(Event::Log(entry));
        self.discard_profile()?;
        Ok(metrics)
    }
}
