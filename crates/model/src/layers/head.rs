//! The residual stream to the loss.
//!
//! Only tokens that have a target enter. Their logits exist one chunk at a time: each is scored, turned into its
//! own gradient and sent back through the vocabulary before the next is made.

use anyhow::Result;
use kernels::{Dtype, TARGET_STATS, Tensor};

use super::Embedding;
use super::linear::{self, Destination, Linear};
use super::norm::{self, Norm};
use super::trainable_tokens::TokenRows;
use crate::params::{Role, Scope};
use crate::{Context, ModelSpec};

/// Every chunk passes over the vocabulary's weights and their gradient once more, so chunks should not be small.
const CHUNK_LOGITS: usize = 1 << 26;

pub struct Head {
    norm: Option<Norm>,
    projection: Option<Linear>,
    vocabulary: Linear,
    token_rows: Option<TokenRows>,
    pub(crate) chunk_logits: usize,
}

struct Saved {
    norm: Option<norm::Saved>,
    projection: Option<linear::Saved>,
}

impl Head {
    pub(crate) fn declare(mut scope: Scope, model: &ModelSpec, embedding: &Embedding) -> Self {
        let ModelSpec { names, vocab_size, hidden_size, embedding_size, norms, .. } = *model;
        let mut base = scope.within(names.base);
        let norm =
            norms.before_head.then(|| Norm::declare(base.within(names.final_norm), norms, hidden_size));
        let projection = (embedding_size != hidden_size).then(|| {
            Linear::declare(base.within("project_out"), hidden_size, embedding_size, false, false)
                .on_predictors()
        });
        let mut module = scope.within("lm_head");
        let (weight, token_rows) = if model.tied {
            (embedding.tokens, embedding.token_rows.clone())
        } else {
            let weight = module.matrix(Role::Head, vocab_size, embedding_size);
            (weight, TokenRows::declare(&mut module, weight))
        };
        let vocabulary = Linear::over(&mut module, weight).on_predictors();
        Self { norm, projection, vocabulary, token_rows, chunk_logits: CHUNK_LOGITS }
    }

    /// Lets chunks grow to so many logits.
    pub fn allow_logits(&mut self, logits: usize) {
        self.chunk_logits = logits.max(CHUNK_LOGITS);
    }

    /// The most targets whose logits exist at once.
    fn chunk_rows(&self) -> usize {
        (self.chunk_logits / self.vocabulary.outputs()).max(1)
    }

    /// fp32 [targets, vocabulary], all at once.
    pub(crate) fn logits(&self, cx: Context, x: &Tensor) -> Result<Tensor> {
        let (hidden, _) = self.forward(cx, x)?;
        let logits = cx.device().allocate(hidden.rows(), self.vocabulary.outputs(), Dtype::F32)?;
        self.vocabulary.forward_into(cx, &hidden, Destination::replacing(&logits))?;
        if let Some(token_rows) = &self.token_rows {
            token_rows.write_logits(cx, &hidden, &logits)?;
        }
        Ok(logits)
    }

    /// [targets, [`TARGET_STATS`]], in the order of the batch's sequences.
    pub fn evaluate(&self, cx: Context, x: &Tensor) -> Result<Tensor> {
        let (hidden, _) = self.forward(cx, x)?;
        self.score(cx, &hidden, None)
    }

    /// The same, and `d_x` of `loss_scale` times the summed loss.
    pub fn train(&self, cx: Context, x: &Tensor, loss_scale: f32) -> Result<(Tensor, Tensor)> {
        let (hidden, saved) = self.forward(cx, x)?;
        let d_hidden = cx.device().allocate(hidden.rows(), self.vocabulary.inputs(), cx.compute())?;
        let stats = self.score(cx, &hidden, Some((loss_scale, &d_hidden)))?;
        let d_normed = match self.projection.as_ref().zip(saved.projection) {
            Some((projection, saved)) => projection.backward(cx, saved, &d_hidden)?,
            None => d_hidden,
        };
        if let Some((norm, saved)) = self.norm.as_ref().zip(saved.norm) {
            norm.backward(cx, saved, &d_normed, Destination::replacing(&d_normed))?;
        }
        let d_x = cx.device().allocate_like(x, Dtype::F32)?;
        cx.device().zero(&d_x)?;
        cx.device().run(kernels::ScatterAddRows {
            x: &d_normed,
            groups: &cx.batch.predictors.groups,
            table: &d_x,
        })?;
        Ok((stats, d_x))
    }

    fn forward(&self, cx: Context, x: &Tensor) -> Result<(Tensor, Saved)> {
        let chosen = cx.device().allocate(cx.batch.targets.len(), x.cols(), Dtype::F32)?;
        cx.device().run(kernels::GatherRows {
            table: x,
            indices: &cx.batch.predictors.rows,
            addend: None,
            out: &chosen,
        })?;
        let (normed, norm) = match &self.norm {
            Some(norm) => {
                norm.forward(cx, &chosen, cx.compute()).map(|(normed, saved)| (normed, Some(saved)))?
            }
            None => (cx.device().cast(&chosen, cx.compute())?, None),
        };
        let Some(projection) = &self.projection else {
            return Ok((normed, Saved { norm, projection: None }));
        };
        let (hidden, saved) = projection.forward(cx, &normed)?;
        Ok((hidden, Saved { norm, projection: Some(saved) }))
    }

    /// `backward` is the loss's scale and where `d_hidden` goes.
    fn score(&self, cx: Context, hidden: &Tensor, backward: Option<(f32, &Tensor)>) -> Result<Tensor> {
        let targets = hidden.rows();
        let stats = cx.device().allocate(targets, TARGET_STATS, Dtype::F32)?;
        let weights = backward.map(|_| cx.device().allocate(1, targets, Dtype::F32)).transpose()?;
        if let Some(((scale, _), weights)) = backward.zip(weights.as_ref()) {
            cx.device().write(&vec![scale; targets], weights)?;
        }
        let even_chunk = targets.div_ceil(targets.div_ceil(self.chunk_rows()));
        for start in (0..targets).step_by(even_chunk) {
            let rows = start..targets.min(start + even_chunk);
            let (hidden, targets) =
                (hidden.row_range(rows.clone()), cx.batch.targets.col_range(rows.clone()));
            let vocabulary = self.vocabulary.for_chunk(cx, rows.clone());
            let (logits, saved) = vocabulary.forward(cx, &hidden)?;
            if let Some(token_rows) = &self.token_rows {
                token_rows.write_logits(cx, &hidden, &logits)?;
            }
            cx.device().run(kernels::CrossEntropy {
                logits: &logits,
                targets: &targets,
                weights: weights.as_ref().map(|weights| weights.col_range(rows.clone())).as_ref(),
                stats: &stats.row_range(rows.clone()),
            })?;
            if let Some((_, d_hidden)) = backward {
                let d_hidden = d_hidden.row_range(rows);
                let pending = vocabulary.backward_input(cx, &logits, Destination::replacing(&d_hidden))?;
                vocabulary.backward_parameters(cx, saved, pending, start > 0)?;
                if let Some(token_rows) = &self.token_rows {
                    token_rows.logits_backward(cx, [&hidden, &d_hidden], &logits, start > 0)?;
                }
            }
        }
        Ok(stats)
    }
}
