//! Fits the generation of samples into the memory that is free between two steps.
//!
//! Training is fitted first and alone: other micro-batches would round otherwise, and samples must change no weight.

use anyhow::{Result, ensure};
use cuda::GpuSettings;
use fsdp::Purpose;
use model::{Generation, Request};

use super::{Fit, TokenBounds, Workload};
use crate::distributed::capacity::size;

/// A token is there as text, and in an answer also as its id.
const JOURNAL_BYTES_PER_TOKEN: usize = 12;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SampleBatches {
    /// Each rank continues up to this many texts at once.
    pub(crate) texts: usize,
    /// The most tokens that a text can reach, with its prompt.
    pub(crate) max_length: usize,
    /// The samples of one step take about this much as JSON.
    pub(crate) journal_bytes: usize,
}

impl Workload<'_> {
    /// Adds to the workspace of `fit` what the samples need beyond a step's.
    pub(crate) fn fit_samples(&self, fit: &mut Fit, requests: &[Request]) -> Result<SampleBatches> {
        let max_length = requests.iter().map(|request| request.max_length(self.decoder)).fold(1, usize::max);
        let wanted = requests.len().div_ceil(self.ranks).min(Generation::MAX_TEXTS);
        let per_text = self.decoder.bytes_to_generate(self.compute, max_length);
        let (usage, step_peak) = self.usage_and_peak(fit.choices)?;
        let free = self.capacity.usable_bytes().saturating_sub(usage.total() - step_peak);
        // The dry run is only for a text that may fit.
        let pass =
            if per_text <= free { self.generation_pass_bytes(fit, requests, wanted, max_length)? } else { 0 };
        let texts = (free.saturating_sub(pass) / per_text).min(wanted);
        ensure!(
            texts > 0,
            "a sample of up to {max_length} tokens needs {}, and a rank has {} free between steps; lower \
             --sample_max_new_tokens, or shorten the prompts of --sample_prompts",
            size(per_text.saturating_add(pass)),
            size(free)
        );
        fit.usage.workspace += (pass + texts * per_text).saturating_sub(step_peak);
        let tokens: usize = requests.iter().map(|request| request.max_length(self.decoder)).sum();
        Ok(SampleBatches { texts, max_length, journal_bytes: tokens * JOURNAL_BYTES_PER_TOKEN })
    }

    /// Bounds what one pass takes besides the caches, by a forward pass over at least one whole text, with its RoPE tables.
    fn generation_pass_bytes(
        &self,
        fit: &Fit,
        requests: &[Request],
        texts: usize,
        max_length: usize,
    ) -> Result<usize> {
        let prompts: usize = requests.iter().map(|request| request.prompt.len()).sum();
        let tokens = (prompts.min(Generation::PREFILL_TOKENS) + texts).max(max_length);
        let bounds = TokenBounds {
            longest: max_length,
            longest_document: max_length,
            per_step: tokens,
            uniform: false,
            shares: false,
        };
        let generating = Self { eval: Some(bounds), ..*self };
        let rank = generating
            .dry_rank_with(fit.choices, GpuSettings { disable_cudnn: true, ..GpuSettings::default() })?;
        Ok(rank.table_bytes() + rank.measure(bounds, tokens, Purpose::Evaluation, false)?.peak)
    }
}
