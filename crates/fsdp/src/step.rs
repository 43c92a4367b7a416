//! The end of a training step on this rank's shards: the gradient norm, and then the optimizer's update.

use anyhow::Result;
use kernels::{Dtype, SumSquares};

use crate::optim::{Optimizer, Segment, StepSettings};
use crate::sharded::{SegmentStates, Shard, ShardedParams};

/// No computation of a pass can hide the all-gathers of the embedding and the first block. Where those stay gathered,
/// the update of the other units hides them.
const UNITS_GATHERED_EARLY: usize = 2;

impl ShardedParams {
    /// Follows a step's last pass, and returns this rank's part of the gradients' squared norm. The parts of all ranks
    /// add up to the whole.
    pub fn squared_gradient_norm(&self) -> Result<f64> {
        // The replicas hold the same gradients, so they take the segments in turns.
        let replicas = &self.mesh.replicas;
        let segments = self.shards.iter().flat_map(segments);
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
            for segment in segments(shard) {
                optimizer.update(&*self.device, settings, segment)?;
            }
            shard.weights_changed();
            if flat.unit < UNITS_GATHERED_EARLY && flat.group.is_none() && shard.resident.is_some() {
                all_gathers.push(shard.all_gather(&*self.mesh.shards)?);
            }
        }
        all_gathers.into_iter().try_for_each(|pending| pending.wait().map(drop))
    }
}

/// A frozen shard has none.
fn segments(shard: &Shard) -> Vec<Segment> {
    let Some(training) = &shard.training else { return Vec::new() };
    let segment = |SegmentStates { range, update, states }: &SegmentStates| Segment {
        weights: training.master.col_range(range.clone()),
        gradient: training.gradient.col_range(range.clone()),
        states: states.clone(),
        has_quantized_states: update.has_quantized_states,
        compute_copy: shard.compute_copy().map(|copy| copy.col_range(range.clone())),
        decays: update.decays,
    };
    training.segments.iter().map(segment).collect()
}
