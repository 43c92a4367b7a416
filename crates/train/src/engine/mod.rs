//! Runs a set of rows through the sharded model: where the decoder and the sharding meet.

mod microbatch;

use anyhow::Result;
use comm::Collectives;
use data::Dataset;
use fsdp::{Gathered, Purpose, ShardedParams};
use kernels::{Backend, TARGET_STATS, Tensor, fold_in};
use microbatch::Document;
use model::{Batch, Context, Runtime, Sequence};

use crate::plan::Plan;
use crate::weights::initial::InitialWeights;

pub(crate) struct Engine<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) device: &'a dyn Backend,
    pub(crate) world: &'a dyn Collectives,
    pub(crate) runtime: Runtime,
    pub(crate) sharded: ShardedParams,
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

/// Sums over targets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scores {
    pub(crate) loss: f64,
    pub(crate) hits: f64,
    pub(crate) entropy: f64,
}

impl Engine<'_> {
    /// All ranks call this with the same rows. Returns what this rank's share adds to each row's scores.
    pub(crate) fn run(&self, dataset: &Dataset, rows: &[u32], mode: Mode) -> Result<Vec<Scores>> {
        let documents = microbatch::documents(dataset, rows);
        let lengths: Vec<usize> = documents.iter().map(|document| document.inputs.len()).collect();
        let mut queued = Vec::new();
        for (round, lists) in
            microbatch::balance(&lengths, self.world.size(), self.plan.fit.micro_batch_tokens)
                .iter()
                .enumerate()
        {
            let own: Vec<&Document> =
                lists[self.world.rank()].iter().map(|&index| &documents[index]).collect();
            let mut sequences: Vec<Sequence> =
                own.iter().map(|document| sequence(dataset, document, mode)).collect();
            let places: Vec<usize> = own
                .iter()
                .zip(&sequences)
                .flat_map(|(document, sequence)| sequence.targets.iter().map(|_| document.place))
                .collect();
            if own.is_empty() {
                // An idle rank still joins every collective: it runs one token, with zero weight.
                sequences.push(Sequence { tokens: &[0], targets: vec![(0, 0)], dropout_key: None });
            }
            let batch = self.plan.decoder.batch(&self.runtime, &sequences)?;
            let stats = match mode {
                Mode::Evaluate => self.evaluate(&batch)?,
                Mode::Train { loss_scale, .. } => {
                    self.train(&batch, if own.is_empty() { 0.0 } else { loss_scale }, round > 0)?
                }
            };
            queued.push((places, stats));
        }
        // Read only now, so that the device never runs dry between micro-batches.
        let mut scores = vec![Scores::default(); rows.len()];
        for (places, stats) in queued {
            for (place, &[loss, hit, entropy]) in
                places.into_iter().zip(self.device.read(&stats)?.as_chunks::<TARGET_STATS>().0)
            {
                scores[place].loss += f64::from(loss);
                scores[place].hits += f64::from(hit);
                scores[place].entropy += f64::from(entropy);
            }
        }
        Ok(scores)
    }

    fn train(&self, batch: &Batch, loss_scale: f32, accumulate: bool) -> Result<Tensor> {
        let (decoder, mut pass) = (&self.plan.decoder, self.sharded.pass(Purpose::Training { accumulate }));
        let (mut x, embedded) =
            pass.forward(0, |gathered| decoder.embedding.forward(self.context(batch, gathered)))?;
        // The backward pass ends at the lowest unit that trains, so those below it keep nothing.
        let (lowest, mut kept) = (decoder.lowest_trainable_unit(), Vec::new());
        for (index, block) in decoder.blocks.iter().enumerate() {
            let recompute = index < self.plan.fit.recomputed_blocks;
            let (y, saved) = pass
                .forward(index + 1, |gathered| block.forward(self.context(batch, gathered), &x, recompute))?;
            kept.extend((index + 1 >= lowest).then_some((index + 1, block, saved)));
            x = y;
        }
        let (stats, d_x) = pass.backward(decoder.units() - 1, move |gathered| {
            decoder.head.train(self.context(batch, gathered), &x, loss_scale)
        })?;
        for (unit, block, saved) in kept.into_iter().rev() {
            pass.backward(unit, |gathered| block.backward(self.context(batch, gathered), saved, &d_x))?;
        }
        if lowest == 0 {
            pass.backward(0, |gathered| {
                decoder.embedding.backward(self.context(batch, gathered), embedded, d_x)
            })?;
        }
        Ok(stats)
    }

    fn evaluate(&self, batch: &Batch) -> Result<Tensor> {
        let (decoder, mut pass) = (&self.plan.decoder, self.sharded.pass(Purpose::Evaluation));
        let (mut x, _) =
            pass.forward(0, |gathered| decoder.embedding.forward(self.context(batch, gathered)))?;
        for (index, block) in decoder.blocks.iter().enumerate() {
            (x, _) =
                pass.forward(index + 1, |gathered| block.forward(self.context(batch, gathered), &x, true))?;
        }
        pass.forward(decoder.units() - 1, |gathered| decoder.head.evaluate(self.context(batch, gathered), &x))
    }

    fn context<'a>(&'a self, batch: &'a Batch, Gathered { weights, gradients }: Gathered<'a>) -> Context<'a> {
        Context { runtime: &self.runtime, batch, weights, gradients }
    }
}

fn sequence<'a>(dataset: &'a Dataset, Document { row, inputs, .. }: &Document, mode: Mode) -> Sequence<'a> {
    let view = dataset.row(*row as usize);
    let target = |(position, index): (u32, usize)| Some((position, view.label(index + 1)?));
    Sequence {
        tokens: &view.tokens()[inputs.clone()],
        targets: (0..).zip(inputs.clone()).filter_map(target).collect(),
        dropout_key: match mode {
            Mode::Evaluate => None,
            Mode::Train { dropout_key, .. } => {
                Some(fold_in(fold_in(dropout_key, (*row).into()), inputs.start as u64))
            }
        },
    }
}
