//! One training step: the forward and backward passes over its rows, and the optimizer's update.

use anyhow::Result;
use fsdp::StepSettings;
use kernels::fold_in;

use super::Trainer;
use crate::engine::{Measured, Mode};
use crate::metrics::StepResult;
use crate::metrics::experts::Balance;
use crate::objective::Scores;
use crate::plan::steps::Step;

impl Trainer<'_> {
    /// Leaves the gradient of the step's loss: the sum over all ranks' samples, divided by the step's denominator.
    pub(super) fn forward_backward(&self, step: &Step) -> Result<StepResult> {
        let denominator = self.denominator(&step.rows);
        let loss_scale = 1.0 / denominator.max(1) as f64;
        let dropout_key = fold_in(self.options.seed, step.number);
        let mode = Mode::Train { loss_scale: loss_scale as f32, dropout_key };
        let Measured { scores, load } = self.engine.run(&self.train_data, &step.rows, mode)?;
        let balance = Balance::of(self.engine.world, &self.plan.decoder.spec, load)?;

        let loss = scores.iter().map(|row| row.loss).sum::<f64>() * loss_scale;
        let (batches, metrics) = self.average_by_batch(step, &scores);
        let squared_norm = self.engine.model.params.squared_gradient_norm()?;
        let asked_to_stop = self.stop_requests.reached_this_rank().into();
        let has_warnings = self.devices.has_warnings().into();
        // This is a dense model's only all-reduce on the host.
        let sums = self
            .engine
            .world
            .all_reduce_f64(&[&[loss, squared_norm, asked_to_stop, has_warnings], &metrics[..]].concat())?;
        let of_experts = balance.metrics.into_iter().map(|(metric, value)| (metric, value * batches as f64));
        Ok(StepResult {
            rows: step.rows.len() as u64,
            tokens: step
                .rows
                .iter()
                .map(|&row| self.train_data.row(row as usize).tokens().len() as u64)
                .sum(),
            denominator,
            loss: sums[0] + balance.loss,
            grad_norm: sums[1].sqrt(),
            asked_to_stop: sums[2] > 0.0,
            has_warnings: sums[3] > 0.0,
            lr: self.options.schedule.lr(step.number - 1, self.plan.steps.total),
            batches,
            metrics: self
                .plan
                .objective
                .metrics()
                .iter()
                .zip(sums[4..].iter().copied())
                .chain(of_experts)
                .collect(),
        })
    }

    fn denominator(&self, rows: &[u32]) -> u64 {
        rows.iter().map(|&row| self.plan.objective.denominator(&self.train_data.row(row as usize))).sum()
    }

    /// TRL averages each metric within a dataloader batch. Returns the number of batches that have targets, and this
    /// rank's part of each metric's sum of those averages.
    fn average_by_batch(&self, step: &Step, scores: &[Scores]) -> (u64, Vec<f64>) {
        let mut batches = 0;
        let mut sums = vec![0.0; self.plan.objective.metrics().len()];
        for (rows, scores) in step.rows.chunks(step.rows_per_batch).zip(scores.chunks(step.rows_per_batch)) {
            let denominator = self.denominator(rows);
            if denominator == 0 {
                continue;
            }
            batches += 1;
            for (metric, sum) in sums.iter_mut().enumerate() {
                *sum += scores.iter().map(|row| row.metrics[metric]).sum::<f64>() / denominator as f64;
            }
        }
        (batches, sums)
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
