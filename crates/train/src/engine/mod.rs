//! Runs a set of rows through the sharded model in micro-batches, with gradient accumulation.

mod aux_loss;
pub(crate) mod microbatch;
pub(crate) mod sharded_model;
#[cfg(test)]
mod tests;

use anyhow::Result;
use aux_loss::AuxLoss;
use comm::Collectives;
use data::Dataset;
use fsdp::Purpose;
use kernels::Tensor;
use microbatch::Needs;
use model::ExpertLoad;
use sharded_model::ShardedModel;

use crate::objective::Scores;
use crate::weights::initial::InitialWeights;

pub(crate) struct Engine<'a> {
    pub(crate) model: ShardedModel<'a>,
    pub(crate) world: &'a dyn Collectives,
    pub(crate) micro_batch_tokens: usize,
    /// The export reads frozen tensors from here, and measures the update against them.
    pub(crate) initial_weights: &'a InitialWeights<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Mode {
    Evaluate,
    /// Leaves the gradient of `loss_scale` times the summed loss, plus that of any auxiliary loss. `dropout_key` names the
    /// seed and the step.
    Train {
        loss_scale: f32,
        dropout_key: u64,
    },
}

impl Mode {
    fn dropout_key(self) -> Option<u64> {
        match self {
            Self::Evaluate => None,
            Self::Train { dropout_key, .. } => Some(dropout_key),
        }
    }
}

/// What one rank's micro-batches have measured.
pub(crate) struct Measured {
    /// What they add to each row's scores.
    pub(crate) scores: Vec<Scores>,
    /// Only a model with experts has one.
    pub(crate) load: Option<ExpertLoad>,
}

impl Engine<'_> {
    /// All ranks call this with the same rows.
    pub(crate) fn run(&self, dataset: &Dataset, rows: &[u32], mode: Mode) -> Result<Measured> {
        let ShardedModel { objective, decoder, .. } = self.model;
        let groups = microbatch::document_groups(dataset, rows, Needs::of(objective, &decoder.spec));
        let lengths: Vec<usize> = groups.iter().map(|group| group.tokens()).collect();
        let rounds = microbatch::balance(&lengths, self.world.size(), self.micro_batch_tokens);
        let micro_batches = rounds.iter().map(|by_rank| {
            let own = by_rank[self.world.rank()].iter().map(|&index| &groups[index]);
            microbatch::build(dataset, own, mode.dropout_key())
        });

        let mut aux_loss = AuxLoss::begin(self, mode, micro_batches.clone().skip(1))?;
        let (mut queued, mut routed) = (Vec::new(), Vec::new());
        for (round, micro_batch) in micro_batches.enumerate() {
            let batch = self.model.upload(&micro_batch)?;
            let purpose = match mode {
                Mode::Evaluate => Purpose::Evaluation,
                Mode::Train { .. } => {
                    Purpose::Training { accumulate: round > 0, is_last: round + 1 == rounds.len() }
                }
            };
            let mut forward = self.model.forward(&batch, purpose)?;
            let router_stats = forward.router_stats().filter(|_| !micro_batch.is_idle());
            let stats = match mode {
                Mode::Evaluate => forward.score()?,
                Mode::Train { loss_scale, .. } => {
                    let gradient = aux_loss.gradient(self, router_stats.as_ref())?;
                    forward.with_aux_loss(gradient).backward(&micro_batch, loss_scale)?
                }
            };
            queued.push((micro_batch.samples, stats));
            routed.extend(router_stats);
        }

        // The host reads only now, so that the device never idles between micro-batches.
        let mut scores = vec![Scores::zero(objective); rows.len()];
        for (samples, stats) in queued {
            for (sample, stats) in samples.iter().zip(self.model.read_stats(&samples, &stats)?) {
                scores[sample.row_index].add(&objective.score(sample, &stats));
            }
        }
        Ok(Measured { scores, load: self.read_load(&routed)? })
    }

    /// Waits for the device, and sums the routers' statistics of some micro-batches.
    fn read_load(&self, router_stats: &[Tensor]) -> Result<Option<ExpertLoad>> {
        let Some(mut load) = ExpertLoad::new(&self.model.decoder.spec) else { return Ok(None) };
        for stats in router_stats {
            load.add(&self.model.device.read(stats)?);
        }
        Ok(Some(load))
    }
}
