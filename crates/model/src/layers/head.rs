//! The final norm, the LM head and the cross-entropy.
//!
//! Only tokens that have a target enter. Their logits exist one chunk at a time: each chunk is scored, turned into
//! its own gradient and sent back through the LM head before the next is made.

use anyhow::Result;
use kernels::{CrossEntropy, Dtype, Gradient, Matmul, Scale, SoftCap, TARGET_STATS, Tensor, TokenLoss};

use super::Destination;
use super::embedding::Embedding;
use super::linear::{self, Linear, LinearSpec};
use super::norm::{self, Norm, NormSpec};
use super::table;
use super::trainable_tokens::TrainableRows;
use crate::context::Context;
use crate::params::{ParamRef, Role, Scope};
use crate::provider::UnitWeights;
use crate::stream::Stream;

pub(crate) const HEAD_MODULE: &str = "lm_head";
/// The name of the LM head's weight, which a tied model does not store.
pub const HEAD_WEIGHT: &str = "lm_head.weight";

/// Every chunk passes over the LM head's weight and its gradient once more, so chunks should not be small.
const CHUNK_LOGITS: usize = 1 << 26;
/// The stride of the logits is an odd multiple of this. At one such as GPT-2's 50,257, a GPU's GEMMs are several times
/// slower, and at one such as Gemma's 262,144, all rows compete for the same sets of a CPU's caches.
const LOGIT_ALIGNMENT: usize = 64;
/// Each chunk rounds a bf16 gradient once more. Up to this many, that is less than what summing it over ranks adds.
const MAX_BF16_CHUNKS: usize = 8;
/// Where the weight's gradient is reduced after every chunk, a chunk has room for this many targets.
const MIN_REDUCED_TARGETS: usize = 512;

/// logits = softcap(scale · lm_head(norm(x))). What is absent does nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct HeadSpec {
    pub(crate) norm: Option<NormSpec>,
    pub(crate) scale: Option<f32>,
    /// With this cap c, each logit x becomes c · tanh(x / c).
    pub(crate) softcap: Option<f32>,
}

impl HeadSpec {
    pub(crate) fn new(norm: NormSpec) -> Self {
        Self { norm: Some(norm), ..Self::default() }
    }
}

pub(crate) struct Head {
    /// Whether its input has all rows. Otherwise the last block has left only the targets'.
    selects_targets: bool,
    norm: Option<Norm>,
    scale: Option<f32>,
    softcap: Option<f32>,
    project_out: Option<Linear>,
    lm_head: Linear,
    pub(crate) weight: ParamRef,
    trainable_rows: Option<TrainableRows>,
    /// The most logits that exist at once.
    pub(crate) chunk_logits: usize,
    pub(crate) loss: TokenLoss,
}

struct Saved {
    norm: Option<norm::Saved>,
    project_out: Option<linear::Saved>,
}

/// What a chunk of logits needs for its backward pass. Both tensors cover all the targets.
#[derive(Clone, Copy)]
struct Backward<'a> {
    /// Each target's weight in the loss, fp32 [1, targets].
    target_weights: &'a Tensor,
    /// The gradient of the LM head's input goes here.
    d_hidden: &'a Tensor,
}

impl Head {
    pub(crate) fn declare(
        mut scope: Scope,
        base_module: &str,
        HeadSpec { norm, scale, softcap }: HeadSpec,
        embedding: &Embedding,
        selects_targets: bool,
    ) -> Self {
        let (vocab_size, embedding_size) = (embedding.tokens.rows, embedding.tokens.cols);
        let hidden_size = embedding.hidden_size;
        let mut base = scope.within(base_module);
        let norm = norm.map(|norm| Norm::declare(&mut base, norm, hidden_size));
        let project_out = (embedding_size != hidden_size).then(|| {
            let spec = LinearSpec::new("project_out", false);
            Linear::declare(&mut base, spec, hidden_size, embedding_size)
        });
        let mut module = scope.within(HEAD_MODULE);
        let (weight, trainable_rows) = if embedding.tied {
            (embedding.tokens, embedding.trainable_rows.clone())
        } else {
            let weight = module.parameter("weight", Role::Head, &[vocab_size, embedding_size]);
            (weight, TrainableRows::declare(&mut module, weight))
        };
        let lm_head = Linear::with_weight(&mut module, weight);
        Self {
            selects_targets,
            norm,
            scale,
            softcap,
            project_out,
            lm_head,
            weight,
            trainable_rows,
            chunk_logits: CHUNK_LOGITS,
            loss: TokenLoss::Nll,
        }
    }

    /// Returns [targets, vocab_size] on the host, all at once.
    pub(crate) fn logits(&self, cx: Context, x: &Tensor) -> Result<Vec<f32>> {
        let (hidden, _) = self.forward_to_lm_head(cx, x)?;
        let logits = cx.device().allocate(hidden.rows(), self.lm_head.out_features(), Dtype::F32)?;
        self.lm_head.forward_into(cx, &hidden, Destination::replacing(&logits))?;
        if let Some(trainable_rows) = &self.trainable_rows {
            trainable_rows.write_logits(cx, &hidden, &logits)?;
        }
        if let Some(cap) = self.softcap {
            cx.device().run(SoftCap { x: &logits, cap })?;
        }
        cx.device().read(&cx.batch.targets.by_document(cx.device(), logits)?)
    }

    /// Returns fp32 [targets, [`TARGET_STATS`]], in the order of the batch's sequences.
    pub(crate) fn score(&self, cx: Context, x: &Tensor) -> Result<Tensor> {
        let (hidden, _) = self.forward_to_lm_head(cx, x)?;
        let stats = self.chunked_cross_entropy(cx, &hidden, self.chunks(hidden.rows(), 1), None)?;
        cx.batch.targets.by_document(cx.device(), stats)
    }

    /// Returns the same, and `d_x` of the targets' losses summed with `target_weights`.
    pub(crate) fn score_and_backward(
        &self,
        cx: Context,
        x: &Tensor,
        target_weights: &[f32],
    ) -> Result<(Tensor, Stream)> {
        let device = cx.device();
        let (hidden, saved) = self.forward_to_lm_head(cx, x)?;
        let d_hidden = device.allocate_like(&hidden, cx.compute())?;
        let weights = device.allocate(1, hidden.rows(), Dtype::F32)?;
        device.write(&cx.batch.targets.sum_weights(target_weights), &weights)?;
        let backward = Backward { target_weights: &weights, d_hidden: &d_hidden };
        let stats = self.in_chunks(cx, hidden.rows(), |cx, chunks| {
            self.chunked_cross_entropy(cx, &hidden, chunks, Some(backward))
        })?;

        let d_normed = match self.project_out.as_ref().zip(saved.project_out) {
            Some((project_out, saved)) => project_out.backward(cx, saved, &d_hidden)?,
            None => d_hidden,
        };
        if let Some(scale) = self.scale {
            device.run(Scale::in_place(&d_normed, scale))?;
        }
        let d_stream = self.backward_to_stream(cx, saved.norm, d_normed)?;
        Ok((cx.batch.targets.by_document(device, stats)?, d_stream))
    }

    /// Returns the gradient of the residual stream, given that of its normalised target rows.
    fn backward_to_stream(
        &self,
        cx: Context,
        saved: Option<norm::Saved>,
        d_normed: Tensor,
    ) -> Result<Stream> {
        let device = cx.device();
        let mut d_x = Stream::new(device.allocate_like(&d_normed, Dtype::F32)?);
        match self.norm.as_ref().zip(saved) {
            Some((norm, saved)) => {
                d_x.compute_copy = (cx.compute() != Dtype::F32).then(|| d_normed.clone());
                let d_hidden = Destination::replacing(&d_x.hidden);
                norm.backward_with_copy(cx, saved, &d_normed, d_hidden, d_x.compute_copy.as_ref())?;
            }
            None => device.copy(&d_normed, &d_x.hidden)?,
        }
        if self.selects_targets {
            cx.batch.targets.select_backward(device, &mut d_x)?;
        }
        Ok(d_x)
    }

    /// Returns the LM head's input for the tokens that have a target.
    fn forward_to_lm_head(&self, cx: Context, x: &Tensor) -> Result<(Tensor, Saved)> {
        let selected =
            if self.selects_targets { cx.batch.targets.select(cx.device(), x)? } else { x.clone() };
        let (mut normed, norm) = norm::forward_or_cast(self.norm.as_ref(), cx, &selected, cx.compute())?;
        // The input is far smaller than the logits, so it takes their scale.
        if let Some(scale) = self.scale {
            let scaled = cx.device().allocate_like(&normed, cx.compute())?;
            cx.device().run(Scale { out: &scaled, ..Scale::in_place(&normed, scale) })?;
            normed = scaled;
        }
        let Some(project_out) = &self.project_out else {
            return Ok((normed, Saved { norm, project_out: None }));
        };
        let (hidden, saved) = project_out.forward(cx, &normed)?;
        Ok((hidden, Saved { norm, project_out: Some(saved) }))
    }

    /// Counts the chunks, if each has room for at least `min_targets`.
    fn chunks(&self, targets: usize, min_targets: usize) -> usize {
        targets.div_ceil((self.chunk_logits / self.lm_head.out_features()).max(min_targets))
    }

    /// Calls `backward` with the number of chunks that suits how the weight's gradient is held.
    fn in_chunks<T>(
        &self,
        cx: Context,
        targets: usize,
        backward: impl FnOnce(Context, usize) -> Result<T>,
    ) -> Result<T> {
        if table::is_in_pieces(cx, self.weight) {
            // Over a network, a chunk's logits may have as many elements as the weight.
            let affordable = if cx.sharded_tables().is_over_network() { self.weight.cols } else { 0 };
            let chunks = self.chunks(targets, MIN_REDUCED_TARGETS.max(affordable));
            // Every chunk of any rank is a reduction for all, to which a rank with fewer adds zeros.
            let reductions = cx.sharded_tables().largest(chunks)?;
            let result = backward(cx, chunks)?;
            for _ in chunks..reductions {
                table::write_gradient(cx, self.weight, true, |_, rows| {
                    cx.zero_unless_accumulating(rows).map(drop)
                })?;
            }
            return Ok(result);
        }
        let chunks = self.chunks(targets, 1);
        let is_rounded =
            |gradient: &&Gradient| gradient.tensor.dtype() == Dtype::Bf16 && chunks > MAX_BF16_CHUNKS;
        let Some(rounded) = cx.unit.gradients[self.weight.index].as_ref().filter(is_rounded) else {
            return backward(cx, chunks);
        };
        // Either the chunks are longer, or they add to an fp32 gradient that is rounded once, whichever takes less
        // memory. That gradient is as large as the bf16 logits of twice as many targets as the weight has columns.
        if targets.div_ceil(MAX_BF16_CHUNKS) <= targets.div_ceil(chunks) + 2 * self.weight.cols {
            return backward(cx, MAX_BF16_CHUNKS);
        }
        let sum = cx.device().allocate_like(&rounded.tensor, Dtype::F32)?;
        let mut gradients = cx.unit.gradients.to_vec();
        gradients[self.weight.index] = Some(Gradient { tensor: sum.clone(), accumulate: false });
        let result =
            backward(Context { unit: UnitWeights { gradients: &gradients, ..cx.unit }, ..cx }, chunks)?;
        cx.device().add_to_gradient(&sum, rounded).map(|()| result)
    }

    fn chunked_cross_entropy(
        &self,
        cx: Context,
        hidden: &Tensor,
        chunks: usize,
        backward: Option<Backward>,
    ) -> Result<Tensor> {
        let (num_targets, vocab_size) = (hidden.rows(), self.lm_head.out_features());
        let stats = cx.device().allocate(num_targets, TARGET_STATS, Dtype::F32)?;
        for chunk in 0..chunks {
            // The first chunk is the longest, so that the others fit where it lay.
            let [start, end] = [chunk, chunk + 1].map(|bound| (num_targets * bound).div_ceil(chunks));
            let rows = start..end;
            let hidden = hidden.row_range(rows.clone());
            let keys = cx.dropout_keys.map(|keys| keys.row_range(rows.clone()));
            let (lm_head, cx) = (&self.lm_head, Context { dropout_keys: keys.as_ref(), ..cx });
            let padded = cx.device().allocate(
                rows.len(),
                (vocab_size.div_ceil(LOGIT_ALIGNMENT) | 1) * LOGIT_ALIGNMENT,
                cx.compute(),
            )?;
            let logits = padded.col_range(0..vocab_size);
            let saved = lm_head.forward_into(cx, &hidden, Destination::replacing(&logits))?;
            if let Some(trainable_rows) = &self.trainable_rows {
                trainable_rows.write_logits(cx, &hidden, &logits)?;
            }
            let weights = backward.map(|backward| backward.target_weights.col_range(rows.clone()));
            cx.device().run(CrossEntropy {
                logits: &logits,
                softcap: self.softcap,
                loss: self.loss,
                targets: &cx.batch.targets.tokens.col_range(rows.clone()),
                weights: weights.as_ref(),
                stats: &stats.row_range(rows.clone()),
            })?;
            let Some(backward) = backward else { continue };

            // The cross-entropy has replaced the logits by their gradient.
            let d_logits = &logits;
            let d_hidden = backward.d_hidden.row_range(rows);
            let accumulate = start > 0;
            let pending = lm_head.backward_input(cx, d_logits, Destination::replacing(&d_hidden))?;
            lm_head.backward_parameters(cx, saved, pending, accumulate)?;
            if table::is_in_pieces(cx, self.weight) {
                table::write_gradient(cx, self.weight, accumulate, |tokens, d_weight| {
                    let d_logits = d_logits.col_range(tokens);
                    let product = Matmul::new(&d_logits, &hidden, &d_weight.tensor);
                    cx.device().run(Matmul { transpose_a: true, addend: d_weight.addend(), ..product })
                })?;
            }
            if let Some(trainable_rows) = &self.trainable_rows {
                trainable_rows.logits_backward(cx, &hidden, d_logits, &d_hidden, accumulate)?;
            }
        }
        Ok(stats)
    }
}
