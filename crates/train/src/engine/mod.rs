//! Runs a set of rows through the sharded model in micro-batches, with gradient accumulation.

mod aux_loss;
mod balance;
pub(crate) mod microbatch;
pub(crate) mod prefixes;
pub(crate) mod sharded_model;
pub(crate) mod splits;
#[cfg(test)]
mod tests;

use anyhow::Result;
use aux_loss::AuxLoss;
use comm::Collectives;
use fsdp::Purpose;
use kernels::Tensor;
use microbatch::{Batching, DocumentGroup, Needs};
use model::ExpertLoad;
use sharded_model::ShardedModel;
use splits::SplitData;

use crate::objective::answer::{Answer, LogProb};
use crate::objective::{Documents, Scores, StepRow};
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

/// What one rank's micro-batches have measured.
pub(crate) struct Measured {
    /// What they add to each row's scores.
    pub(crate) scores: Vec<Scores>,
    /// Only a model with experts has one.
    pub(crate) load: Option<ExpertLoad>,
    /// The tokens that were not computed again, since other documents have them too.
    pub(crate) shared_tokens: usize,
    /// What training on the rest takes, by [`model::Flops`]. An evaluation counts none.
    pub(crate) flops: f64,
}

impl Engine<'_> {
    /// All ranks call this with the same rows.
    pub(crate) fn run(&self, split: &SplitData, rows: &[u32], mode: Mode) -> Result<Measured> {
        let objective = self.model.objective;
        let loss = objective.loss(self.step_rows(split, rows, mode)?);
        let own = self.own_groups(split, rows, objective.trained(), mode);
        let micro_batches =
            own.iter().map(|groups| microbatch::build(&split.dataset, groups, self.dropout_key(mode)));

        let mut aux_loss = AuxLoss::begin(self, mode, micro_batches.clone().skip(1))?;
        let (mut queued, mut routed) = (Vec::new(), Vec::new());
        let model_flops = matches!(mode, Mode::Train { .. }).then(|| self.model.decoder.flops());
        let mut flops = 0.0;
        for (round, micro_batch) in micro_batches.enumerate() {
            let batch = self.model.upload(&micro_batch)?;
            if let Some(model_flops) = model_flops.as_ref().filter(|_| !micro_batch.is_idle()) {
                flops += model_flops.of_batch(&batch);
            }
            let purpose = match mode {
                Mode::Evaluate => Purpose::Evaluation,
                Mode::Train { .. } => {
                    Purpose::Training { accumulate: round > 0, is_last: round + 1 == own.len() }
                }
            };
            let mut forward = self.model.forward(&batch, purpose)?;
            let router_stats = forward.router_stats().filter(|_| !micro_batch.is_idle());
            let stats = match mode {
                Mode::Evaluate => forward.score()?,
                Mode::Train { loss_scale, .. } => {
                    let gradient = aux_loss.gradient(self, router_stats.as_ref())?;
                    forward.with_aux_loss(gradient).backward(&micro_batch, &*loss, loss_scale)?
                }
            };
            queued.push((micro_batch.samples, stats));
            routed.extend(router_stats);
        }

        // The host reads only now, so that the device never idles between micro-batches.
        let mut scores = vec![Scores::zero(objective); rows.len()];
        for (samples, stats) in queued {
            for (sample, stats) in samples.iter().zip(self.model.read_stats(&samples, &stats)?) {
                scores[sample.row_index].add(&loss.score(sample, &stats));
            }
        }
        let shared_tokens = own.iter().flatten().map(DocumentGroup::shared_tokens).sum();
        Ok(Measured { scores, load: self.read_load(&routed)?, shared_tokens, flops })
    }

    /// All ranks call this with the same rows, and all get each row's two answers. It only runs forward, in the
    /// micro-batches that [`Self::run`] makes of these `documents`, so the two round alike.
    fn score_answers(
        &self,
        split: &SplitData,
        rows: &[u32],
        documents: Documents,
        mode: Mode,
    ) -> Result<Vec<[Answer; 2]>> {
        let mut queued = Vec::new();
        for groups in self.own_groups(split, rows, documents, mode) {
            let micro_batch = microbatch::build(&split.dataset, &groups, self.dropout_key(mode));
            let stats =
                self.model.forward(&self.model.upload(&micro_batch)?, Purpose::Evaluation)?.score()?;
            queued.push((micro_batch.samples, stats));
        }
        let mut own = vec![[Answer::default(); 2]; rows.len()];
        for (samples, stats) in queued {
            for (sample, stats) in samples.iter().zip(self.model.read_stats(&samples, &stats)?) {
                own[sample.row_index] = Answer::both(sample, &stats);
            }
        }
        // One rank has scored each row, and the others add zeros.
        let own: Vec<f64> = own.into_iter().flatten().flat_map(Answer::flatten).collect();
        let sums = self.world.all_reduce_f64(&own)?;
        let answers: Vec<Answer> = sums.as_chunks().0.iter().copied().map(Answer::unflatten).collect();
        Ok(answers.as_chunks().0.to_vec())
    }

    /// All ranks call this with the same rows. It returns their log-probabilities as a reference keeps them, from the same
    /// micro-batches as a step makes.
    pub(crate) fn score_reference(&self, split: &SplitData, rows: &[u32]) -> Result<Vec<[LogProb; 2]>> {
        let objective = self.model.objective;
        let score = |documents| self.score_answers(split, rows, documents, Mode::Evaluate);
        let mut answers = score(objective.trained())?;
        if objective.scored_first() == Some(Documents::Second) {
            for (answers, [_, second]) in answers.iter_mut().zip(score(Documents::Second)?) {
                answers[1] = second;
            }
        }
        Ok(answers.into_iter().map(|answers| answers.map(|answer| answer.log_prob)).collect())
    }

    /// Returns what the objective knows of each row before the step's micro-batches run.
    fn step_rows(&self, split: &SplitData, rows: &[u32], mode: Mode) -> Result<Vec<StepRow>> {
        let objective = self.model.objective;
        let scored = match objective.scored_first() {
            Some(documents) => self.score_answers(split, rows, documents, mode)?,
            None => vec![Default::default(); rows.len()],
        };
        let step_row = |(&row, scored): (&u32, [Answer; 2])| {
            let view = split.dataset.row(row as usize);
            if !objective.has_reference() {
                return StepRow { scored, ..StepRow::default() };
            }
            let first = view.documents().take(1).flatten();
            StepRow {
                is_desirable: view.is_desirable(),
                first_targets: first.filter(|&position| view.label(position).is_some()).count(),
                reference: split.reference.of(row),
                scored,
            }
        };
        Ok(rows.iter().zip(scored).map(step_row).collect())
    }

    /// Returns what this rank runs in each round.
    fn own_groups(
        &self,
        split: &SplitData,
        rows: &[u32],
        documents: Documents,
        mode: Mode,
    ) -> Vec<Vec<DocumentGroup>> {
        let spec = &self.model.decoder.spec;
        let needs = Needs { documents, ..Needs::of(self.model.objective, spec) };
        let batching = Batching {
            ranks: self.world.size(),
            budget: self.micro_batch_tokens,
            shared_budget: split.shared_budget.filter(|_| self.dropout_key(mode).is_none()),
        };
        let rounds = microbatch::assign(&split.dataset, rows, (needs, spec), batching);
        rounds.into_iter().map(|mut by_rank| by_rank.swap_remove(self.world.rank())).collect()
    }

    /// Returns `None` unless something is drawn at random for each row.
    fn dropout_key(&self, mode: Mode) -> Option<u64> {
        let Mode::Train { dropout_key, .. } = mode else { return None };
        self.model.decoder.noise().map(|_| dropout_key)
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
