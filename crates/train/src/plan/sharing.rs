//! Decides from a sample of the steps whether a run shares prefixes, and says what that saves.
//!
//! Forks take some memory, so a run whose rows have nothing in common is planned, and runs, without them.

use anyhow::Result;
use data::{Dataset, Prepared};
use model::{ModelSpec, Noise};

use super::steps::Steps;
use crate::engine::microbatch::{self, Batching, DocumentGroup, Needs};

/// The sample has up to this many steps, evenly spaced, and no more of them than hold this many rows.
const SAMPLED_STEPS: usize = 100;
const SAMPLED_ROWS: usize = 20_000;
/// Every micro-batch computes a common prefix again, so it should have room for this many times as much.
const PREFIXES_PER_MICRO_BATCH: usize = 16;

/// Some of the batches of rows that the engine will get of one split.
pub(super) struct Survey<'a> {
    dataset: Dataset,
    batches: Vec<Vec<u32>>,
    needs: Needs,
    spec: &'a ModelSpec,
    ranks: usize,
}

/// Sums over a [`Survey`]'s micro-batches.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Savings {
    tokens: usize,
    shared: usize,
    groups: usize,
    /// The most tokens that one micro-batch computes.
    largest: usize,
}

/// Samples the whole first epoch however short the run is, so that a run that is extended keeps its plan.
pub(super) fn sample_steps(steps: Steps) -> Vec<Vec<u32>> {
    let epoch = steps.first_epoch();
    epoch.step_by(stride(steps.rows_per_epoch, steps.rows_per_step)).map(|step| step.rows).collect()
}

/// Samples the batches of `size` that `rows` make in their own order.
pub(super) fn sample_in_order(rows: usize, size: usize) -> Vec<Vec<u32>> {
    let batch = |first: usize| (first as u32..first.saturating_add(size).min(rows) as u32).collect();
    (0..rows).step_by(size).step_by(stride(rows, size)).map(batch).collect()
}

fn stride(rows: usize, batch_size: usize) -> usize {
    let wanted = (SAMPLED_ROWS / batch_size).clamp(1, SAMPLED_STEPS);
    rows.div_ceil(batch_size).div_ceil(wanted).max(1)
}

impl<'a> Survey<'a> {
    pub(super) fn new(
        data: &Prepared,
        batches: Vec<Vec<u32>>,
        (needs, spec): (Needs, &'a ModelSpec),
        ranks: usize,
    ) -> Result<Self> {
        Ok(Self { dataset: data.open()?, batches, needs, spec, ranks })
    }

    /// Returns what micro-batches of any size could save, if that is anything.
    pub(super) fn best_savings(&self) -> Option<Savings> {
        Some(self.savings(usize::MAX, usize::MAX)).filter(|savings| savings.shared > 0)
    }

    pub(super) fn savings(&self, budget: usize, shared_budget: usize) -> Savings {
        let batching = Batching { ranks: self.ranks, budget, shared_budget: Some(shared_budget) };
        let assign =
            |rows: &Vec<u32>| microbatch::assign(&self.dataset, rows, (self.needs, self.spec), batching);
        let mut sums = Savings::default();
        for groups in self.batches.iter().flat_map(assign).flatten() {
            let tokens: usize = groups.iter().map(DocumentGroup::tokens).sum();
            let shared: usize = groups.iter().map(DocumentGroup::shared_tokens).sum();
            sums.tokens += tokens;
            sums.shared += shared;
            sums.groups += groups.len();
            sums.largest = sums.largest.max(tokens - shared);
        }
        sums
    }
}

impl Savings {
    /// Returns the share of the tokens that are computed.
    pub(super) fn computed(self) -> f64 {
        1.0 - self.shared as f64 / self.tokens.max(1) as f64
    }

    /// Returns the budget up to which larger micro-batches save more. It allows for steps that were not sampled.
    pub(super) fn useful_budget(self) -> usize {
        (self.largest + self.largest / 8).min(PREFIXES_PER_MICRO_BATCH * self.shared / self.groups)
    }
}

/// What a plan has decided.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sharing {
    /// For each split that shares, the most tokens that a micro-batch then computes.
    pub(crate) train_budget: Option<usize>,
    pub(crate) eval_budget: Option<usize>,
    /// What the training rows save, or would if they had no `noise`.
    pub(super) savings: Savings,
    pub(super) noise: Option<Noise>,
}

/// The figures of `shardtune plan --json`.
#[derive(serde::Serialize)]
pub(crate) struct Summary {
    /// The share of the training tokens that are not computed again.
    tokens_saved: f64,
    /// The same, if the run had no dropout or NEFTune.
    tokens_saved_without_noise: f64,
}

impl Sharing {
    pub(crate) fn in_training(&self) -> bool {
        self.train_budget.is_some() && self.noise.is_none()
    }

    pub(crate) fn summary(&self) -> Summary {
        let possible = 1.0 - self.savings.computed();
        Summary {
            tokens_saved: if self.in_training() { possible } else { 0.0 },
            tokens_saved_without_noise: possible,
        }
    }

    /// Returns the plan's line, unless there is nothing to save. The data has `tokens`.
    pub(super) fn describe(&self, tokens: u64) -> Option<String> {
        let computed = self.savings.computed();
        let saved = report::format_count(((1.0 - computed) * tokens as f64).round() as u64, "token");
        let saving = format!("about {saved} an epoch, or {:.0}%", 100.0 * (1.0 - computed));
        let text = match self.noise {
            None => format!("shared prefixes save {saving}"),
            Some(Noise::LoraDropout) => {
                format!(
                    "none, since each row has its own dropout; with --lora_dropout 0, shared prefixes would save {saving}"
                )
            }
            Some(Noise::Neftune) => {
                format!(
                    "none, since each row has its own noise; without NEFTune or dropout, shared prefixes would save {saving}"
                )
            }
            Some(Noise::Dropout) => {
                format!(
                    "none, since config.json has dropout; without any, shared prefixes would save {saving}"
                )
            }
        };
        (self.savings.shared > 0).then_some(text)
    }
}
