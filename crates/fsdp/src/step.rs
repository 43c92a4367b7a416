//! The end of a training step on this rank's shards: the gradient norm, and then the optimizer's update.

use std::ops::Range;

use anyhow::Result;
use kernels::{Dtype, SumSquares, Tensor};

use crate::layout::FlatParam;
use crate::optim::{Optimizer, Segment, StepSettings};
use crate::sharded::{Shard, ShardedParams};

/// No computation of a pass can hide the all-gathers of the embedding and the first block. Where those stay gathered,
/// the update of the other units hides them.
const UNITS_GATHERED_EARLY: usize = 2;

impl ShardedParams {
    /// Follows a step's last pass, and returns this rank's part of the gradients' squared norm. The parts of all ranks
    /// add up to the whole.
    pub fn squared_gradient_norm(&self) -> Result<f64> {
        // The replicas hold the same gradients, so they take the segments in turns.
        let replicas = &self.mesh.replicas;
        let flats = self.layout.flats.iter().zip(&self.shards);
        let segments = flats.flat_map(|(flat, shard)| self.segments(flat, shard));
        let segments: Vec<_> = segments.skip(replicas.rank()).step_by(replicas.size()).collect();
        if segments.is_empty() {
            return Ok(0.0);
        }
        let squares = self.device.allocate(1, segments.len(), Dtype::F32)?;
        for (i, segment) in segments.iter().enumerate() {
            self.device.run(SumSquares { x: &segment.gradient, out: &squares.col_range(i..i + 1) })?;
        }
        Ok(self.device.read(&squares)?.into_iter().map(f64::from).sum())
    }

    /// An all-gathered unit may be the shards themselves, so every rank must have finished its passes first. Summing
    /// the gradient norm over the ranks ensures that.
    pub fn optimizer_step(&self, optimizer: &dyn Optimizer, settings: StepSettings) -> Result<()> {
        let mut all_gathers = Vec::new();
        for (flat, shard) in self.layout.flats.iter().zip(&self.shards).filter(|(flat, _)| flat.trainable) {
            for segment in self.segments(flat, shard) {
                optimizer.update(&*self.device, settings, segment)?;
            }
            shard.weights_changed();
            if flat.unit < UNITS_GATHERED_EARLY && flat.group.is_none() && shard.resident.is_some() {
                all_gathers.push(shard.all_gather(&*self.mesh.shards)?);
            }
        }
        all_gathers.into_iter().try_for_each(|pending| pending.wait().map(drop))
    }

    /// A frozen shard has none.
    fn segments(&self, flat: &FlatParam, shard: &Shard) -> Vec<Segment> {
        let Some(training) = &shard.training else { return Vec::new() };
        let segment = |(range, decays): (Range<usize>, bool)| Segment {
            weights: training.master.col_range(range.clone()),
            gradient: training.gradient.col_range(range.clone()),
            states: self.state_views(&training.states, &range),
            compute_copy: shard.compute_copy().map(|copy| copy.col_range(range)),
            decays,
        };
        flat.segments(self.mesh.shards.rank()).into_iter().map(segment).collect()
    }

    fn state_views(&self, states: &[Tensor], range: &Range<usize>) -> Vec<Tensor> {
        let declared = self.optimizer_states.iter().zip(states);
        declared.map(|(state, tensor)| state.storage.view(tensor, range.clone())).collect()
    }
}
