//! Measures a rank's memory in a dry run. The figures include the gaps that the allocator leaves, and only what lies
//! outside our allocator is a constant.

use anyhow::Result;
use fsdp::Purpose;
use kernels::Backend;

use super::dry_rank::{self, DryRank, MAX_DRY_RUN_TOKENS};
use super::usage::GPU_RUNTIME_BYTES;
use super::{Choices, TokenBounds, Usage, Workload};
use crate::distributed::capacity::Hardware;
use crate::engine::prefixes;

/// A rank's heap and stacks, and its buffers for loading and saving.
const RANK_BYTES: usize = 6 << 20;
/// A thread's scratch: packed GEMM operands, or attention's on short rows.
const THREAD_BYTES: usize = 8 << 20;
/// The part of attention's scratch that does not grow with the rows.
const ATTENTION_BLOCK_BYTES: usize = 3 << 20;
/// The program's code, the launcher and the reporter, once on a machine.
const MACHINE_BYTES: usize = 32 << 20;
/// The tokenizer, which rank 0 keeps for the export.
const BYTES_PER_VOCABULARY_ENTRY: usize = 800;

/// The bytes that one micro-batch takes on the device.
pub(super) struct Footprint {
    /// What the forward pass keeps for the backward pass.
    activations: usize,
    /// The peak, activations included.
    pub(super) peak: usize,
}

impl Workload<'_> {
    pub(super) fn fits(&self, choices: Choices) -> Result<bool> {
        Ok(self.usage(choices)?.total() <= self.capacity.usable_bytes())
    }

    pub(super) fn usage(&self, choices: Choices) -> Result<Usage> {
        Ok(self.usage_and_peak(choices)?.0)
    }

    /// The peak is the part of the usage that is free between steps.
    pub(super) fn usage_and_peak(&self, choices: Choices) -> Result<(Usage, usize)> {
        let rank = self.dry_rank(choices)?;
        let state = rank.model.params.bytes();
        let tables = rank.table_bytes();

        let budget = choices.micro_batch_tokens;
        let train = match self.optimizer {
            Some(_) => Purpose::Training { accumulate: false, is_last: true },
            None => Purpose::Evaluation,
        };
        let training = rank.measure(self.train, budget, train, false)?;
        let mut others = Vec::from_iter(self.train.shares.then_some((self.train, train, true)));
        if let Some(eval) = self.eval {
            others.push((eval, Purpose::Evaluation, false));
            others.extend(eval.shares.then_some((eval, Purpose::Evaluation, true)));
        }
        let mut peak = training.peak;
        for (bounds, purpose, has_forks) in others {
            // A device remembers only its highest peak, so each gets its own.
            let measured = self.dry_rank(choices)?.measure(bounds, budget, purpose, has_forks)?.peak;
            // The dry micro-batch branches from one token. A delta net holds a state for each such token.
            let forks = if has_forks { prefixes::max_forks(bounds.per_micro_batch(budget)) } else { 0 };
            peak = peak.max(measured + forks * self.decoder.spec.bytes_per_fork(self.compute));
        }

        let offloads = self.offload && self.capacity.hardware.is_gpu();
        let on_device = |bytes| if offloads { 0 } else { bytes };
        let usage = Usage {
            weights: state.compute_weights + on_device(state.master_weights),
            gradients: state.gradients,
            moments: on_device(state.optimizer_states),
            gathered_units: rank.comm_memory.peak_bytes() - state.compute_weights,
            activations: training.activations,
            workspace: peak - training.activations + tables + self.bytes_outside_allocator(),
            offloaded: state.offloaded_weights
                + if offloads { state.master_weights + state.optimizer_states } else { 0 },
        };
        Ok((usage, peak))
    }

    /// Allows for the program and its libraries.
    fn bytes_outside_allocator(&self) -> usize {
        let Hardware::Cpu { local_ranks, threads } = self.capacity.hardware else { return GPU_RUNTIME_BYTES };
        let once = MACHINE_BYTES + BYTES_PER_VOCABULARY_ENTRY * self.decoder.spec.vocab_size();
        let attention = self.decoder.spec.attention_scratch_per_token() * self.longest_document();
        RANK_BYTES + threads * THREAD_BYTES.max(ATTENTION_BLOCK_BYTES + attention) + once / local_ranks
    }
}

impl DryRank<'_> {
    /// Besides its shards, a rank holds the RoPE tables for the whole run.
    pub(super) fn table_bytes(&self) -> usize {
        let state = self.model.params.bytes();
        self.memory.bytes_in_use() - state.master_weights - state.gradients - state.optimizer_states
    }

    /// Runs a whole step of one micro-batch, the largest that `bounds` allow, with the most targets.
    pub(super) fn measure(
        &self,
        bounds: TokenBounds,
        budget: usize,
        purpose: Purpose,
        has_forks: bool,
    ) -> Result<Footprint> {
        let resident = self.memory.bytes_in_use();
        let tokens = bounds.per_micro_batch(budget);
        let ids = self.tokens(tokens.min(MAX_DRY_RUN_TOKENS));
        let is_training = purpose != Purpose::Evaluation;
        let mut micro_batch = if has_forks {
            dry_rank::forked_micro_batch(&ids, bounds.longest_document)
        } else {
            dry_rank::micro_batch(
                &ids,
                bounds.longest_document,
                1.0,
                is_training && self.model.decoder.noise().is_some(),
            )
        };
        // The head copies the rows that have a target unless all do, so one goes without.
        if ids.len() > 1 {
            micro_batch.sequences[0].targets.pop();
        }
        let batch = self.model.upload(&micro_batch)?;

        let mut forward = self.model.forward(&batch, purpose)?;
        let activations = self.memory.bytes_in_use() - resident;
        if is_training {
            self.backward(forward, &micro_batch)?;
            self.optimizer_step()?;
        } else {
            forward.score()?;
        }
        // The cap keeps sums of these figures from overflowing.
        let scaled = |bytes: usize| (bytes as f64 * (tokens as f64 / ids.len() as f64)).min(2e18) as usize;
        Ok(Footprint { activations: scaled(activations), peak: scaled(self.memory.peak_bytes() - resident) })
    }
}
