//! AdamW on this rank's shards.

use std::ops::Range;

use anyhow::Result;
use kernels::{AdamW, AdamWScalars, Dtype, Tensor};

use crate::ShardedParams;
use crate::sharded::Training;

/// The settings of one optimizer step.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// Updates applied so far, this one included.
    pub count: u64,
    pub rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
    /// Multiplies every gradient.
    pub clip: f64,
}

impl ShardedParams {
    /// After a step's last pass: sums the gradients over the replicas, and returns this rank's part of their
    /// squared norm. The parts of all ranks add up to the whole.
    pub fn finish_gradients(&self) -> Result<f64> {
        for training in self.shards.iter().filter_map(|shard| shard.training.as_ref()) {
            self.mesh.replicas.all_reduce(&training.gradient)?;
        }
        let replicas = &self.mesh.replicas;
        let runs: Vec<_> = self.runs().skip(replicas.rank()).step_by(replicas.size()).collect();
        if runs.is_empty() {
            return Ok(0.0);
        }
        let squares = self.device.allocate(1, runs.len(), Dtype::F32)?;
        for (i, (training, _, range, _)) in runs.into_iter().enumerate() {
            self.device.run(kernels::SumSquares {
                x: &training.gradient.col_range(range),
                out: &squares.col_range(i..i + 1),
            })?;
        }
        Ok(self.device.read(&squares)?.into_iter().map(f64::from).sum())
    }

    /// Clips, updates and casts in one pass. Every rank must have finished its passes first, which summing the
    /// norm ensures: a gathered unit may be the shards themselves.
    pub fn update(&self, update: Update) -> Result<()> {
        let unbiased = |beta: f64| 1.0 - beta.powf(update.count as f64);
        for (training, compute, range, decays) in self.runs() {
            let scalars = AdamWScalars {
                clip: update.clip as f32,
                one_minus_beta1: (1.0 - update.beta1) as f32,
                one_minus_beta2: (1.0 - update.beta2) as f32,
                decay: if decays { (1.0 - update.rate * update.weight_decay) as f32 } else { 1.0 },
                step_size: (update.rate / unbiased(update.beta1)) as f32,
                variance_correction: unbiased(update.beta2).sqrt().recip() as f32,
                epsilon: update.epsilon as f32,
            };
            let Training { master, gradient, moments: [m, v] } = training;
            let [master, gradient, m, v, compute] =
                [master, gradient, m, v, compute].map(|t| t.col_range(range.clone()));
            let copy = Some(&compute).filter(|compute| compute.dtype() != Dtype::F32);
            self.device.run(AdamW {
                scalars,
                gradient: &gradient,
                weights: &master,
                exp_avg: &m,
                exp_avg_sq: &v,
                bf16_copy: copy,
            })?;
        }
        Ok(())
    }

    /// Each trainable run: its shard's state and compute copy, its range, and whether it decays.
    fn runs(&self) -> impl Iterator<Item = (&Training, &Tensor, Range<usize>, bool)> {
        let runs = self.layout.flats.iter().zip(&self.shards).filter_map(|(flat, shard)| {
            let (training, runs) = (shard.training.as_ref()?, flat.runs(self.mesh.shards.rank()));
            Some(runs.into_iter().map(move |(range, decays)| (training, &shard.compute, range, decays)))
        });
        runs.flatten()
    }
}
