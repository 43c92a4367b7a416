//! One training step: the forward and backward passes over its rows, and the optimizer's update.

use anyhow::Result;
use fsdp::StepSettings;
use kernels::fold_in;

use super::Trainer;
use crate::engine::{Measured, Mode};
use crate::metrics::StepResult;
use crate::metrics::experts::Balance;
use crate::objective::{Mean, Metric, Scores};
use crate::plan::steps::Step;

impl Trainer<'_> {
    /// Leaves the gradient of the step's loss: the sum over all ranks' samples, divided by the step's denominator.
    pub(super) fn forward_backward(&self, step: &Step) -> Result<StepResult> {
        let denominator = self.denominator(&step.rows);
        let loss_scale = 1.0 / denominator.max(1) as f64;
        let dropout_key = fold_in(self.options.seed, step.number);
        let mode = Mode::Train { loss_scale: loss_scale as f32, dropout_key };
        let Measured { scores, load, shared_tokens, flops } =
            self.engine.run(&self.data.train, &step.rows, mode)?;
        let balance = Balance::of(self.engine.world, &self.plan.decoder.spec, load)?;

        let loss = scores.iter().map(|row| row.loss).sum::<f64>() * loss_scale;
        let squared_norm = self.engine.model.params.squared_gradient_norm()?;
        let asked_to_stop = self.stop_requests.reached_this_rank().into();
        let has_warnings = self.devices.has_warnings().into();
        let mut own = vec![loss, squared_norm, asked_to_stop, has_warnings, shared_tokens as f64, flops];
        let batches = self.sum_by_batch(step, &scores);
        own.extend(batches.iter().flat_map(|batch| Mean::flatten(&batch.metrics)));
        // In SFT, this is a dense model's only all-reduce on the host.
        let sums = self.engine.world.all_reduce_f64(&own)?;
        let (&[loss, squared_norm, asked_to_stop, has_warnings, shared_tokens, flops], metric_sums) =
            sums.split_first_chunk().expect("the sums are in the order above");

        let batches = batches.len() as f64;
        let mut metrics = self.average_batches(&Mean::unflatten(metric_sums));
        let of_batches = |value: f64| Mean { sum: value * batches, count: batches };
        metrics.extend(balance.metrics.into_iter().map(|(metric, value)| (metric, of_batches(value))));
        Ok(StepResult {
            rows: step.rows.len() as u64,
            tokens: step.rows.iter().map(|&row| self.tokens(row)).sum(),
            shared_tokens: shared_tokens as u64,
            flops,
            denominator,
            loss: loss + balance.loss,
            grad_norm: squared_norm.sqrt(),
            asked_to_stop: asked_to_stop > 0.0,
            has_warnings: has_warnings > 0.0,
            lr: self.options.schedule.lr(step.number - 1, self.plan.steps.total),
            batches: batches as u64,
            metrics,
        })
    }

    fn denominator(&self, rows: &[u32]) -> u64 {
        let dataset = &self.data.train.dataset;
        rows.iter().map(|&row| self.plan.objective.denominator(&dataset.row(row as usize))).sum()
    }

    /// Counts the tokens of the row's documents that train.
    fn tokens(&self, row: u32) -> u64 {
        let documents = self.data.train.dataset.row(row as usize).documents().enumerate();
        let trained = documents.filter(|&(index, _)| self.plan.objective.trained().includes(index));
        trained.map(|(_, span)| span.len() as u64).sum()
    }

    /// TRL averages each metric within a dataloader batch. Returns this rank's sums for each batch that has targets.
    fn sum_by_batch(&self, step: &Step, scores: &[Scores]) -> Vec<Scores> {
        let objective = &*self.plan.objective;
        let size = if objective.has_reference() { step.rows.len() } else { step.rows_per_batch };
        let batches =
            step.rows.chunks(size).zip(scores.chunks(size)).filter(|(rows, _)| self.denominator(rows) > 0);
        let sum = |(_, scores): (_, &[Scores])| {
            let mut sum = Scores::zero(objective);
            scores.iter().for_each(|row| sum.add(row));
            sum
        };
        batches.map(sum).collect()
    }

    /// Returns each metric with its values in the batches, whose sums over all ranks lie end to end.
    fn average_batches(&self, sums: &[Mean]) -> Vec<(&'static Metric, Mean)> {
        let objective = &self.plan.objective;
        let mut metrics = Vec::from_iter(objective.metrics().iter().map(|metric| (metric, Mean::default())));
        for batch in sums.chunks(metrics.len()) {
            for ((_, mean), value) in metrics.iter_mut().zip(objective.metric_values(batch)) {
                *mean = *mean + value.map(Mean::of_one).unwrap_or_default();
            }
        }
        metrics
    }

    /// Applies gradient clipping by the global norm, as `torch.nn.utils.clip_grad_norm_` does, and updates the weights.
    pub(super) fn optimizer_step(&self, result: &StepResult) -> Result<()> {
        let max_norm = self.options.optimizer.max_grad_norm;
        let clip = max_norm.map_or(1.0, |max_norm| (max_norm / (result.grad_norm + 1e-6)).min(1.0));
        let step = self.progress.run.applied + 1;
        self.engine
            .model
            .params
            .optimizer_step(&*self.plan.optimizer, StepSettings { step, lr: result.lr, clip })
    }
}
