//! Chooses among the plans that fit: on GPUs the fastest, and on a CPU the one that recomputes least.

use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use serde::Serialize;

use super::workload::binary_search;
use super::{Choices, Usage, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Fit {
    #[serde(flatten)]
    pub(crate) choices: Choices,
    pub(crate) offloaded_units: usize,
    /// The memory that each rank needs.
    pub(crate) usage: Usage,
}

/// The cost model cannot tell times apart that are closer than this ratio, so the plan that was found first stays.
const WORTHWHILE: f64 = 0.998;

/// Sets one of the choices that buy time with memory.
type Setter = fn(&mut Choices, usize);

impl Workload<'_> {
    /// Frozen weights are offloaded only if nothing else fits, and no more of them than that takes.
    pub(crate) fn fit(&self) -> Result<Fit> {
        let offloading = |offloaded_units| Self { offloaded_units, ..*self };
        let least =
            binary_search(0..=self.most_offloaded_units(), |units| offloading(units).fits(self.leanest()))?;
        offloading(least.unwrap_or(0)).fit_on_device()
    }

    pub(super) fn leanest(&self) -> Choices {
        let (budgets, blocks) = self.open_ranges();
        Choices::lean(*budgets.start(), *blocks.end())
    }

    fn fit_on_device(&self) -> Result<Fit> {
        let (budgets, _) = self.open_ranges();
        let Some(smallest) = self.least_recomputed(Choices::lean(*budgets.start(), 0))? else {
            bail!(self.refusal()?);
        };
        let choices = match (self.capacity.hardware.is_gpu(), self.optimizer) {
            (false, _) => self.widest(smallest)?,
            (true, Some(_)) => self.fastest(smallest)?,
            (true, None) => self.gathering(self.widest(smallest)?)?,
        };
        Ok(Fit { choices, offloaded_units: self.offloaded_units, usage: self.usage(choices)? })
    }

    /// Returns `choices` with as few recomputed blocks as it takes to fit, if any number does.
    fn least_recomputed(&self, choices: Choices) -> Result<Option<Choices>> {
        let with = |recomputed_blocks| Choices { recomputed_blocks, ..choices };
        Ok(binary_search(self.open_ranges().1, |blocks| self.fits(with(blocks)))?.map(with))
    }

    /// Returns `choices`, which fit, with the largest micro-batches that still do.
    fn widest(&self, choices: Choices) -> Result<Choices> {
        let range = choices.micro_batch_tokens..=*self.open_ranges().0.end();
        self.raise(choices, range, |choices, tokens| choices.micro_batch_tokens = tokens)
    }

    /// Returns `choices`, which fit, with one of them set as high in `range` as still fits.
    fn raise(&self, choices: Choices, range: RangeInclusive<usize>, set: Setter) -> Result<Choices> {
        let (least, most) = range.into_inner();
        let lowered = |by: usize| {
            let mut changed = choices;
            set(&mut changed, most - by);
            changed
        };
        Ok(binary_search(0..=most - least, |by| self.fits(lowered(by)))?.map_or(choices, lowered))
    }

    /// Returns `choices`, which fit, with as many resident units as still do.
    fn gathering(&self, choices: Choices) -> Result<Choices> {
        let most = self.keeping_all(choices.micro_batch_tokens).resident_units;
        self.raise(choices, 0..=most, |choices, units| choices.resident_units = units)
    }

    /// Larger micro-batches save launches and collectives, but may force blocks to be recomputed or leave no room for
    /// gathered weights. So each number of micro-batches is tried with each use of the memory that it leaves.
    fn fastest(&self, smallest: Choices) -> Result<Choices> {
        let seconds =
            |choices| anyhow::Ok(self.estimate(choices)?.map_or(0.0, |estimate| estimate.step_seconds));
        let mut best: Option<(f64, Choices)> = None;
        for budget in self.budgets() {
            let candidates = self.candidates(budget)?;
            for &choices in &candidates {
                let time = seconds(choices)?;
                if best.is_none_or(|(least, _)| time < WORTHWHILE * least) {
                    best = Some((time, choices));
                }
            }
            // Once everything is kept, smaller micro-batches can only cost time.
            if candidates.contains(&self.keeping_all(budget)) {
                break;
            }
        }
        // Rows seldom fill a budget evenly, so any memory that is left widens it.
        self.widest(best.map_or(smallest, |(_, choices)| choices))
    }

    /// Returns the budgets that are worth trying, largest first: each splits a typical step into more micro-batches.
    fn budgets(&self) -> Vec<usize> {
        let (smallest, largest) = self.open_ranges().0.into_inner();
        let mut budgets = vec![largest];
        let mut rounds = self.rounds(largest);
        while budgets[budgets.len() - 1] > smallest {
            rounds += 1 + rounds / 4;
            budgets
                .push(self.train.budget_for(self.typical.tokens.div_ceil(rounds)).clamp(smallest, largest));
        }
        budgets.dedup();
        budgets
    }

    /// Returns the ways to use the memory with this `budget`, leanest first.
    fn candidates(&self, budget: usize) -> Result<Vec<Choices>> {
        let Some(lean) = self.least_recomputed(Choices::lean(budget, 0))? else { return Ok(Vec::new()) };
        let all = self.keeping_all(budget);
        let keeping = |choices: Choices| {
            let blocks = self.decoder.num_blocks() - choices.recomputed_blocks;
            self.raise(choices, 0..=blocks, |c, blocks| c.kept_mlp_activations = blocks)
        };
        let (gathered, kept) = (self.gathering(lean)?, keeping(lean)?);
        let mut candidates = vec![lean, kept];
        if gathered != lean {
            candidates.extend([gathered, keeping(gathered)?, self.gathering(kept)?]);
        }
        // On a slow link, recomputing blocks may cost less than gathering weights.
        if gathered.resident_units < all.resident_units {
            candidates.extend(self.least_recomputed(Choices { resident_units: all.resident_units, ..lean })?);
        }
        candidates.dedup();
        Ok(candidates)
    }

    fn keeping_all(&self, micro_batch_tokens: usize) -> Choices {
        let recomputed_blocks = *self.open_ranges().1.start();
        let units = if self.shards() > 1 { self.decoder.units() } else { 0 };
        Choices {
            micro_batch_tokens,
            recomputed_blocks,
            kept_mlp_activations: self.decoder.num_blocks() - recomputed_blocks,
            resident_units: units.min(self.max_resident_units.unwrap_or(units)),
        }
    }
}
