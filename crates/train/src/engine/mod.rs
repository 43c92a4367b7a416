//! Runs a set of rows through the sharded model in micro-batches, with gradient accumulation.

pub(crate) mod microbatch;
pub(crate) mod sharded_model;
#[cfg(test)]
mod tests;

use anyhow::Result;
use comm::Collectives;
use data::Dataset;
use fsdp::Purpose;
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
    /// Leaves the gradient of `loss_scale` times the summed loss. `dropout_key` names the seed and the step.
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

impl Engine<'_> {
    /// All ranks call this with the same rows. Returns what this rank's micro-batches add to each row's scores.
    pub(crate) fn run(&self, dataset: &Dataset, rows: &[u32], mode: Mode) -> Result<Vec<Scores>> {
        let objective = self.model.objective;
        let groups = microbatch::document_groups(dataset, rows, objective.keeps_rows_whole());
        let lengths: Vec<usize> = groups.iter().map(|group| group.tokens()).collect();
        let rounds = microbatch::balance(&lengths, self.world.size(), self.micro_batch_tokens);

        let mut queued = Vec::new();
        for (round, by_rank) in rounds.iter().enumerate() {
            let own = by_rank[self.world.rank()].iter().map(|&index| &groups[index]);
            let micro_batch = microbatch::build(dataset, own, mode.dropout_key());
            let batch = self.model.upload(&micro_batch)?;
            let stats = match mode {
                Mode::Evaluate => self.model.forward(&batch, Purpose::Evaluation)?.score()?,
                Mode::Train { loss_scale, .. } => {
                    let purpose =
                        Purpose::Training { accumulate: round > 0, is_last: round + 1 == rounds.len() };
                    self.model.forward(&batch, purpose)?.backward(&micro_batch, loss_scale)?
                }
            };
            queued.push((micro_batch.samples, stats));
        }

        // The host reads only now, so that the device never idles between micro-batches.
        let mut scores = vec![Scores::zero(objective); rows.len()];
        for (samples, stats) in queued {
            for (sample, stats) in samples.iter().zip(self.model.read_stats(&samples, &stats)?) {
                scores[sample.row_index].add(&objective.score(sample, &stats));
            }
        }
        Ok(scores)
    }
}
