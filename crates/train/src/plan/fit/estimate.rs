//! Estimates a typical step's time on GPUs, by walking it through the cost model.

use anyhow::Result;
use cuda::Cost;
use fsdp::Purpose;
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
        let micro_batch = dry_rank::micro_batch(&ids, length, target_share, true);
        let run = |purpose| {
            let batch = rank.model.upload(&micro_batch)?;
            let forward = rank.model.forward(&batch, purpose)?;
            let router_stats = forward.router_stats();
            let stats = forward.backward(&micro_batch, 1.0)?;
            router_stats
                .iter()
                .chain([&stats])
                .try_for_each(|stats| rank.model.device.download(stats, &mut []))
        };
        let count_choices = || rank.model.route(&rank.model.upload(&micro_batch)?);

        // Frozen units that stay gathered cost something only in a run's first step.
        if choices.resident_units > 0 {
            run(Purpose::Training { accumulate: false, is_last: true })?;
            rank.optimizer_step()?;
        }
        gpu.take_cost();
        if rounds > 1 && self.decoder.spec.has_aux_loss() {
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
        self.dry_group(Some(gpu), &rank.comm_memory, self.ranks, self.ranks).barrier()?;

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
