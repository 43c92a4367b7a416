//! Estimates a typical step's time on GPUs, by walking it through the cost model.

use anyhow::Result;
use cuda::Cost;
use fsdp::Purpose;
use kernels::Tensor;
use serde::Serialize;

use super::dry_rank::{self, MAX_DRY_RUN_TOKENS};
use super::{Choices, TypicalStep, Workload};

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Estimate {
    pub(crate) step_seconds: f64,
    /// The model's FLOPs over those that the card could do in that time (MFU).
    pub(crate) share_of_peak: f64,
    pub(crate) micro_batches: usize,
    /// The work of one rank in one step.
    #[serde(flatten)]
    pub(crate) cost: Cost,
}

impl Workload<'_> {
    /// Returns `None` on a CPU, which has no cost model.
    pub(crate) fn estimate(&self, choices: Choices) -> Result<Option<Estimate>> {
        let rank = self.dry_rank(choices)?;
        let Some(gpu) = &rank.gpu else { return Ok(None) };
        let TypicalStep { tokens, length, target_share, .. } = self.typical;
        let rounds = self.rounds(choices.micro_batch_tokens).max(tokens.div_ceil(MAX_DRY_RUN_TOKENS));
        let ids = rank.tokens(tokens.div_ceil(rounds));
        let micro_batch = dry_rank::micro_batch(&ids, length, target_share, self.decoder.noise().is_some());
        let has_aux_loss = self.decoder.spec.has_aux_loss();
        let read =
            |stats: Option<&Tensor>| stats.map_or(Ok(()), |stats| rank.model.device.download(stats, &mut []));
        // A lookup on one GPU reads only its own rows, but an all-gather reads whole shards, in each direction.
        let fetched = if self.shards() > 1 { 2 * rank.model.params.bytes().offloaded_weights } else { 0 };
        let run = |purpose| {
            gpu.read_from_host(fetched);
            let batch = rank.model.upload(&micro_batch)?;
            let forward = rank.model.forward(&batch, purpose)?;
            let router_stats = forward.router_stats();
            if has_aux_loss && matches!(purpose, Purpose::Training { accumulate: false, .. }) {
                read(router_stats.as_ref())?;
            }
            read(Some(&rank.backward(forward, &micro_batch)?))?;
            read(router_stats.as_ref())
        };
        let count_choices = || read(rank.model.route(&rank.model.upload(&micro_batch)?)?.as_ref());

        // Frozen units that stay gathered cost something only in a run's first step.
        if choices.resident_units > 0 {
            run(Purpose::Training { accumulate: false, is_last: true })?;
            rank.optimizer_step()?;
        }
        gpu.take_cost();
        if self.objective.scored_first().is_some() {
            let score = || {
                let batch = rank.model.upload(&micro_batch)?;
                read(Some(&rank.model.forward(&batch, Purpose::Evaluation)?.score()?))
            };
            score()?;
            if rounds > 1 {
                gpu.repeated(rounds - 1, score)?;
            }
        }
        if rounds > 1 && has_aux_loss {
            // Resident units are gathered only by the first of these passes.
            count_choices()?;
            if rounds > 2 {
                gpu.repeated(rounds - 2, count_choices)?;
            }
        }
        run(Purpose::Training { accumulate: false, is_last: rounds == 1 })?;
        if rounds > 2 {
            gpu.repeated(rounds - 2, || run(Purpose::Training { accumulate: true, is_last: false }))?;
        }
        if rounds > 1 {
            run(Purpose::Training { accumulate: true, is_last: true })?;
        }
        rank.optimizer_step()?;
        // The host sums the metrics over the ranks, the experts' load, and the counts for an auxiliary loss.
        let sums =
            1 + usize::from(self.decoder.spec.experts_and_top_k().is_some()) + usize::from(has_aux_loss);
        let world = self.dry_group(Some(gpu), &rank.comm_memory, self.ranks, self.ranks);
        (0..sums).try_for_each(|_| world.barrier())?;

        let cost = gpu.take_cost();
        let step_seconds = cost.seconds.total();
        let model_flops = self.decoder.flops();
        let sequences = micro_batch.sequences.iter();
        let flops: f64 = sequences.map(|each| model_flops.of(each.tokens.len(), each.targets.len())).sum();
        let peak = gpu.card().peak_flops(self.compute, self.tf32);
        let share_of_peak = rounds as f64 * flops / (peak * step_seconds);
        Ok(Some(Estimate { step_seconds, share_of_peak, micro_batches: rounds, cost }))
    }
}
