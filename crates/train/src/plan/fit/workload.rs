//! All that decides a job's memory and speed, and what is left for the plan to choose.

use std::ops::RangeInclusive;

use anyhow::Result;
use config::Options;
use config::options::{Precision, Strategy};
use cuda::ExpectedSequences;
use data::{Bucket, Statistics};
use fsdp::{Layout, Optimizer};
use kernels::Dtype;
use model::{Adapter, Decoder, Recomputation};
use serde::Serialize;

use crate::distributed::capacity::Capacity;
use crate::engine::microbatch::Needs;
use crate::engine::sharded_model;
use crate::objective::{Documents, Objective};
use crate::weights::quantization::StoredQuantization;

/// A group of experts has up to this many elements. It takes the larger number to fill a GPU, and that is still less
/// than a block of an 8B dense model.
const CPU_GROUP_ELEMENTS: usize = 1 << 25;
const GPU_GROUP_ELEMENTS: usize = 1 << 27;
/// An expert sees only its share of a micro-batch, so larger ones pay, but by no more than this factor.
const MAX_SPARSITY: usize = 8;
/// Where rows have long prefixes in common, micro-batches may be larger by this factor.
const MAX_GROWTH_FOR_SHARING: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Workload<'a> {
    pub(crate) decoder: &'a Decoder,
    pub(crate) stored: &'a StoredQuantization,
    pub(crate) objective: &'a dyn Objective,
    /// A job without one only evaluates. Its rows then take the place of the training rows, here and in the surveys.
    pub(crate) optimizer: Option<&'a dyn Optimizer>,
    pub(crate) compute: Dtype,
    pub(crate) tf32: bool,
    pub(crate) strategy: Strategy,
    pub(crate) ranks: usize,
    /// The size of a shard group, if the strategy is a hybrid.
    pub(crate) hybrid_shards: usize,
    pub(crate) capacity: Capacity,
    /// Whether the master weights and the optimizer's states lie in host memory, beside a GPU.
    pub(crate) offload: bool,
    /// The number of units, counted from the first, whose frozen weights lie there. [`Self::fit`] chooses it.
    pub(crate) offloaded_units: usize,
    pub(crate) train: TokenBounds,
    pub(crate) eval: Option<TokenBounds>,
    pub(crate) typical: TypicalStep,
    /// Up to this many tokens, larger micro-batches share more.
    pub(crate) useful_for_sharing: usize,
    /// The value of `--micro_batch_tokens`, if it was given.
    pub(crate) micro_batch_tokens: Option<usize>,
    /// The value of `--activation_checkpointing`, if it was given.
    pub(crate) recompute: Option<bool>,
    /// The value of `--max_resident_units`, if it was given.
    pub(crate) max_resident_units: Option<usize>,
}

/// How a plan trades memory for time. Beyond rounding, none of this changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Choices {
    pub(crate) micro_batch_tokens: usize,
    /// The number of blocks under activation checkpointing, counted from the first. They run again in the backward
    /// pass.
    pub(crate) recomputed_blocks: usize,
    /// The number of blocks, counted from the last, that keep the output of their MLP's activation.
    pub(crate) kept_mlp_activations: usize,
    /// The number of units, counted from the last, whose weights stay gathered.
    pub(crate) resident_units: usize,
}

impl Choices {
    /// Returns the choices that keep nothing that is only a matter of speed.
    pub(super) fn lean(micro_batch_tokens: usize, recomputed_blocks: usize) -> Self {
        Self { micro_batch_tokens, recomputed_blocks, kept_mlp_activations: 0, resident_units: 0 }
    }

    pub(crate) fn recomputation(self) -> Recomputation {
        Recomputation {
            recomputed_blocks: self.recomputed_blocks,
            kept_mlp_activations: self.kept_mlp_activations,
        }
    }
}

/// What one rank computes in an average step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TypicalStep {
    pub(super) tokens: usize,
    pub(super) sequences: usize,
    /// The length of the sequence in which the average token lies.
    pub(super) length: usize,
    /// The share of the tokens that have a target.
    pub(super) target_share: f64,
}

impl TypicalStep {
    /// A step has `rows` over `ranks`.
    pub(crate) fn new(data: &Statistics, rows: usize, ranks: usize, needs: Needs) -> Self {
        let skipped = skipped_tokens(needs);
        let several_in_a_row =
            data.longest_document < data.longest_row || data.targets + (data.rows as u64) < data.tokens;
        let documents = match needs.documents {
            Documents::Pair => 2 * data.rows,
            Documents::Each if several_in_a_row => data.rows.max(data.rows_read - data.rows_dropped),
            _ => data.rows,
        };
        let computed = (data.tokens as f64 - (skipped * documents) as f64).max(1.0);
        let share_of_data = rows.min(data.rows) as f64 / (data.rows * ranks) as f64;
        let longest = data.longest_document.saturating_sub(skipped).max(1) as f64;
        // A bucket's rows are from half of its bound to all of it.
        let length = |bucket: &Bucket| (0.75 * bucket.up_to as f64).min(longest);
        let moment = |power| {
            data.lengths.iter().map(|bucket| bucket.rows as f64 * length(bucket).powi(power)).sum::<f64>()
        };
        let is_uniform = computed >= longest * documents as f64;
        let length = if is_uniform { longest } else { moment(2) / moment(1) };
        Self {
            tokens: ((computed * share_of_data).round() as usize).max(1),
            sequences: ((documents as f64 * share_of_data).round() as usize).max(1),
            length: (length.round() as usize).max(1),
            target_share: (data.targets.max(1) as f64 / computed).min(1.0),
        }
    }

    /// Returns the step if only this `share` of its tokens are computed. What is shared is taken to have no targets.
    pub(crate) fn computing(self, share: f64) -> Self {
        Self {
            tokens: ((self.tokens as f64 * share).round() as usize).max(1),
            target_share: (self.target_share / share).min(1.0),
            ..self
        }
    }
}

/// A document's last token predicts nothing, and is computed only for an auxiliary loss.
fn skipped_tokens(needs: Needs) -> usize {
    usize::from(!needs.every_token)
}

/// Bounds on the tokens that one rank gets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TokenBounds {
    /// The tokens of the longest sample, which no micro-batch can split.
    pub(super) longest: usize,
    /// Those of the longest document. A pair is one sample of two.
    pub(super) longest_document: usize,
    pub(super) per_step: usize,
    /// Whether every sample is the longest.
    pub(super) uniform: bool,
    /// Whether documents share prefixes, so that a micro-batch may have forks.
    pub(super) shares: bool,
}

impl TokenBounds {
    /// The bounds are for `rows` at a time over `ranks`.
    pub(crate) fn new(data: &Statistics, rows: usize, ranks: usize, needs: Needs) -> Self {
        let sample =
            if needs.documents == Documents::Pair { data.longest_row } else { data.longest_document };
        let skipped = skipped_tokens(needs);
        let [longest, longest_document] =
            [sample, data.longest_document].map(|tokens| tokens.saturating_sub(skipped).max(1));
        let several_in_a_row = data.longest_document < data.longest_row;
        let uniform =
            !several_in_a_row && data.targets == (data.rows * sample.saturating_sub(1).max(1)) as u64;
        // The documents of packed rows are balanced singly, so one more may land on a rank.
        let is_packed = several_in_a_row || data.rows + data.rows_dropped != data.rows_read;
        let spill = if needs.documents == Documents::Each && is_packed && !uniform { longest } else { 0 };
        let per_step = rows.min(data.rows).div_ceil(ranks) * data.longest_row.saturating_sub(skipped) + spill;
        let per_step = per_step.min(data.tokens as usize).max(longest);
        Self { longest, longest_document, per_step, uniform, shares: false }
    }

    pub(crate) fn sharing(self, shares: bool) -> Self {
        Self { shares, ..self }
    }

    /// Returns the bounds if no document has more than `length` tokens.
    pub(super) fn truncated(self, length: usize) -> Self {
        let documents = self.longest.div_ceil(self.longest_document);
        Self {
            longest: self.longest.min(documents * length),
            longest_document: self.longest_document.min(length),
            ..self
        }
    }

    /// Returns the least budget under which a micro-batch can hold `tokens`.
    pub(super) fn budget_for(self, tokens: usize) -> usize {
        if self.uniform { tokens.next_multiple_of(self.longest) } else { tokens }
    }

    /// Returns the most tokens in one micro-batch. A sample that is over the budget runs alone.
    pub(crate) fn per_micro_batch(self, budget: usize) -> usize {
        let tokens = budget.clamp(self.longest, self.per_step);
        if self.uniform { tokens - tokens % self.longest } else { tokens }
    }
}

impl<'a> Workload<'a> {
    /// The job takes `rows` of `data` at a time. It has no optimizer and no second split yet.
    pub(crate) fn new(
        options: &Options,
        (decoder, stored): (&'a Decoder, &'a StoredQuantization),
        objective: &'a dyn Objective,
        (data, rows): (&Statistics, usize),
        (ranks, local_ranks): (usize, usize),
        capacity: Capacity,
    ) -> Self {
        let needs = Needs::of(objective, &decoder.spec);
        Self {
            decoder,
            stored,
            objective,
            optimizer: None,
            compute: if options.precision == Precision::Bf16 { Dtype::Bf16 } else { Dtype::F32 },
            tf32: options.tf32,
            strategy: options.strategy,
            ranks,
            hybrid_shards: options.shards(ranks, local_ranks),
            capacity,
            offload: options.offload,
            offloaded_units: 0,
            train: TokenBounds::new(data, rows, ranks, needs),
            eval: None,
            typical: TypicalStep::new(data, rows, ranks, needs),
            useful_for_sharing: 0,
            micro_batch_tokens: options.micro_batch_tokens,
            recompute: options.recompute,
            max_resident_units: options.max_resident_units,
        }
    }

    pub(crate) fn layout(&self) -> Layout {
        let group_len = if self.capacity.hardware.is_gpu() { GPU_GROUP_ELEMENTS } else { CPU_GROUP_ELEMENTS };
        sharded_model::layout(self.decoder, self.optimizer, self.shards(), group_len)
    }

    /// Returns the micro-batch budgets and the numbers of recomputed blocks that the flags leave open.
    pub(super) fn open_ranges(&self) -> (RangeInclusive<usize>, RangeInclusive<usize>) {
        let (shortest, blocks) = (self.train.longest, self.decoder.num_blocks());
        let sparsity = self
            .decoder
            .spec
            .experts_and_top_k()
            .map_or(1, |(experts, top_k)| (experts / top_k).min(MAX_SPARSITY));
        let useful = self.capacity.max_useful_tokens;
        let useful = (sparsity * useful).max(self.useful_for_sharing.min(MAX_GROWTH_FOR_SHARING * useful));
        let budgets = match self.micro_batch_tokens {
            Some(tokens) => tokens..=tokens,
            None => shortest..=useful.max(shortest),
        };
        let blocks = match self.recompute {
            _ if self.optimizer.is_none() => 0..=0,
            Some(true) => blocks..=blocks,
            Some(false) => 0..=0,
            None => 0..=blocks,
        };
        (budgets, blocks)
    }

    /// The embedding is cheap to offload, so it needs no flag. DoRA, though, multiplies by all of it.
    pub(super) fn most_offloaded_units(&self) -> usize {
        let Self { decoder, capacity, .. } = self;
        let is_multiplied =
            |adapter: &Adapter| adapter.dora.is_some() && decoder.parameters[adapter.weight].unit == 0;
        match self.shards() {
            _ if !capacity.hardware.is_gpu() || !decoder.has_frozen() => 0,
            1 => usize::from(!decoder.adapters.iter().any(is_multiplied)),
            _ if self.offload => decoder.units(),
            _ => 1,
        }
    }

    /// Returns the micro-batches into which a typical step falls.
    pub(super) fn rounds(&self, budget: usize) -> usize {
        self.typical.tokens.div_ceil(self.train.per_micro_batch(budget))
    }

    pub(crate) fn expected_sequences(&self, choices: Choices) -> ExpectedSequences {
        let count = self.typical.sequences.div_ceil(self.rounds(choices.micro_batch_tokens));
        ExpectedSequences { count, longest: self.longest_document() }
    }

    pub(super) fn shards(&self) -> usize {
        // The search for a remedy tries fewer ranks than the job's shard groups have.
        self.strategy.shards(self.ranks, self.hybrid_shards.min(self.ranks))
    }

    /// Returns the tokens of the longest document, in training or in evaluation.
    pub(super) fn longest_document(&self) -> usize {
        self.eval.map_or(0, |eval| eval.longest_document).max(self.train.longest_document)
    }
}

/// Returns the least number in `range` that `holds` is true of, given that it is then true of all above.
pub(super) fn binary_search(
    range: RangeInclusive<usize>,
    holds: impl Fn(usize) -> Result<bool>,
) -> Result<Option<usize>> {
    let (mut fails, mut passes) = range.into_inner();
    if holds(fails)? {
        return Ok(Some(fails));
    }
    if passes <= fails || !holds(passes)? {
        return Ok(None);
    }
    while passes - fails > 1 {
        let middle = fails.midpoint(passes);
        if holds(middle)? { passes = middle } else { fails = middle }
    }
    Ok(Some(passes))
}
