//! All that decides a job's memory.

use config::options::Strategy;
use data::Statistics;
use fsdp::{Layout, Optimizer};
use kernels::Dtype;
use model::Decoder;

use crate::distributed::capacity::Capacity;
use crate::engine::sharded_model;
use crate::objective::Objective;

#[derive(Clone, Copy)]
pub(crate) struct Workload<'a> {
    pub(crate) decoder: &'a Decoder,
    pub(crate) objective: &'a dyn Objective,
    pub(crate) optimizer: &'a dyn Optimizer,
    pub(crate) compute: Dtype,
    pub(crate) strategy: Strategy,
    pub(crate) ranks: usize,
    /// The size of a shard group, if the strategy is a hybrid.
    pub(crate) hybrid_shards: usize,
    pub(crate) capacity: Capacity,
    /// Whether the master weights and the optimizer's states lie in host memory, beside a GPU.
    pub(crate) offload: bool,
    pub(crate) train: TokenBounds,
    pub(crate) eval: Option<TokenBounds>,
    /// The value of `--micro_batch_tokens`, if it was given.
    pub(crate) micro_batch_tokens: Option<usize>,
    /// The value of `--activation_checkpointing`, if it was given.
    pub(crate) recompute: Option<bool>,
}

/// Bounds on the tokens that one rank gets. A document's last token predicts nothing, and is not computed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TokenBounds {
    /// The tokens of the longest sample, which no micro-batch can split.
    pub(super) longest: usize,
    pub(super) per_step: usize,
    /// Whether every sample is the longest.
    pub(super) uniform: bool,
}

impl TokenBounds {
    /// The bounds are for `rows` at a time over `ranks`. With `whole_rows`, a row is one sample.
    pub(crate) fn new(data: &Statistics, rows: usize, ranks: usize, whole_rows: bool) -> Self {
        let longest = if whole_rows { data.longest_row } else { data.longest_document };
        let longest = longest.saturating_sub(1).max(1);
        let several_in_a_row = data.longest_document < data.longest_row;
        let uniform = !several_in_a_row && data.targets == (data.rows * longest) as u64;
        // The documents of packed rows are balanced singly, so one more may land on a rank.
        let is_packed = several_in_a_row || data.rows + data.rows_dropped != data.rows_read;
        let spill = if is_packed && !uniform { longest } else { 0 };
        let per_step = rows.min(data.rows).div_ceil(ranks) * data.longest_row.saturating_sub(1) + spill;
        Self { longest, per_step: per_step.min(data.tokens as usize).max(longest), uniform }
    }

    /// Returns the most tokens in one micro-batch. A sample that is over the budget runs alone.
    pub(super) fn per_micro_batch(self, budget: usize) -> usize {
        let tokens = budget.clamp(self.longest, self.per_step);
        if self.uniform { tokens - tokens % self.longest } else { tokens }
    }
}

impl Workload<'_> {
    pub(crate) fn layout(&self) -> Layout {
        sharded_model::layout(self.decoder, self.shards())
    }

    pub(super) fn shards(&self) -> usize {
        // The search for a remedy tries fewer ranks than the job's shard groups have.
        self.strategy.shards(self.ranks, self.hybrid_shards.min(self.ranks))
    }

    /// Returns the tokens of the longest sample, in training or in evaluation.
    pub(super) fn longest(&self) -> usize {
        self.eval.map_or(0, |eval| eval.longest).max(self.train.longest)
    }
}
