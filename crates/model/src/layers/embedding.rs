//! Tokens to the residual stream: dropout(project_in(table[token]) + positions[position]).

use anyhow::Result;
use kernels::{DropoutAdd, Dtype, GatherRows, ScatterAddRows, Tensor};

use super::Destination;
use super::linear::{self, Linear, LinearSpec};
use super::lora_embedding::LoraEmbedding;
use super::trainable_tokens::TrainableRows;
use crate::context::{Context, DropoutSite};
use crate::params::{ParamRef, Role, Scope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct EmbeddingSpec {
    pub(crate) module: &'static str,
    pub(crate) vocab_size: usize,
    /// If this differs from `hidden_size`, a linear layer lies after the embedding and another before the head.
    pub(crate) embedding_size: usize,
    /// Whether the head's weight is this table.
    pub(crate) tied: bool,
    pub(crate) padding_token: Option<u32>,
    pub(crate) positions: Option<LearnedPositions>,
    pub(crate) dropout: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LearnedPositions {
    pub(crate) module: &'static str,
    pub(crate) max_positions: usize,
    /// The table's row for position 0.
    pub(crate) offset: usize,
}

pub(crate) struct Embedding {
    pub(crate) tokens: ParamRef,
    adapter: Option<LoraEmbedding>,
    pub(super) trainable_rows: Option<TrainableRows>,
    pub(super) tied: bool,
    project_in: Option<Linear>,
    /// The table of learned positions, with its row for position 0.
    positions: Option<(ParamRef, usize)>,
    pub(super) hidden_size: usize,
    dropout: DropoutSite,
}

pub(crate) struct Saved {
    lora_hidden: Option<Tensor>,
    project_in: Option<linear::Saved>,
}

impl Embedding {
    pub(crate) fn declare(mut scope: Scope, spec: &EmbeddingSpec, hidden_size: usize) -> Self {
        let EmbeddingSpec { vocab_size, embedding_size, tied, .. } = *spec;
        let mut module = scope.within(spec.module);
        let tokens = module.parameter("weight", Role::Embedding, &[vocab_size, embedding_size]);
        let adapter = LoraEmbedding::declare(&mut module, tokens);
        let trainable_rows = TrainableRows::declare(&mut module, tokens);
        let positions = spec.positions.map(|LearnedPositions { module, max_positions, offset }| {
            let shape = [max_positions + offset, hidden_size];
            (scope.within(module).parameter("weight", Role::Embedding, &shape), offset)
        });
        let project_in = (embedding_size != hidden_size).then(|| {
            Linear::declare(&mut scope, LinearSpec::new("project_in", false), embedding_size, hidden_size)
        });
        let dropout = DropoutSite::new(spec.dropout, &scope.prefix);
        Self { tokens, adapter, trainable_rows, tied, project_in, positions, hidden_size, dropout }
    }

    /// Returns fp32 [tokens, hidden_size].
    pub(crate) fn forward(&self, cx: Context) -> Result<(Tensor, Saved)> {
        let (x, saved) = match &self.project_in {
            None => {
                let (x, lora_hidden) = self.lookup(cx, Dtype::F32)?;
                (x, Saved { lora_hidden, project_in: None })
            }
            Some(project_in) => {
                let x = cx.device().allocate(cx.batch.tokens.rows.len(), self.hidden_size, Dtype::F32)?;
                let (embedded, lora_hidden) = self.lookup(cx, cx.compute())?;
                let saved = project_in.forward_into(cx, &embedded, Destination::replacing(&x))?;
                (x, Saved { lora_hidden, project_in: Some(saved) })
            }
        };
        if let Some((table, offset)) = self.positions {
            let table = cx.weight(table)?.row_range(offset..table.rows);
            let indices = &cx.batch.positions.rows;
            cx.device().run(GatherRows { table: &table, indices, addend: Some(&x), out: &x })?;
        }
        self.dropout_in_place(cx, &x)?;
        Ok((x, saved))
    }

    pub(crate) fn backward_needs_weights(&self) -> bool {
        self.project_in.is_some() || self.adapter.is_some()
    }

    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_x: Tensor) -> Result<()> {
        self.dropout_in_place(cx, &d_x)?;
        if let Some((table, offset)) = self.positions
            && let Some(d_table) = cx.gradient(table)
        {
            let d_table = cx.zero_unless_accumulating(d_table)?.row_range(offset..table.rows);
            cx.device().run(ScatterAddRows {
                x: &d_x,
                groups: &cx.batch.positions.groups,
                table: &d_table,
            })?;
        }
        let d_embedded = match self.project_in.as_ref().zip(saved.project_in) {
            None => d_x,
            Some((project_in, saved)) => {
                project_in.backward(cx, saved, &cx.device().cast(&d_x, cx.compute())?)?
            }
        };
        if let Some(d_table) = cx.gradient(self.tokens) {
            // A tied head has written every row already.
            let d_table = if self.tied { d_table.tensor } else { cx.zero_unless_accumulating(d_table)? };
            cx.device().run(ScatterAddRows {
                x: &d_embedded,
                groups: &cx.batch.tokens.groups,
                table: &d_table,
            })?;
        }
        if let Some(trainable_rows) = &self.trainable_rows {
            trainable_rows.lookup_backward(cx, &d_embedded, self.tied)?;
        }
        if let Some((adapter, lora_hidden)) = self.adapter.as_ref().zip(saved.lora_hidden) {
            adapter.backward(cx, &lora_hidden, &d_embedded)?;
        }
        Ok(())
    }

    /// Returns the tokens' embeddings, and the adapter's `lora_hidden`.
    fn lookup(&self, cx: Context, dtype: Dtype) -> Result<(Tensor, Option<Tensor>)> {
        let indices = &cx.batch.tokens.rows;
        let embedded = cx.device().allocate(indices.len(), self.tokens.cols, dtype)?;
        cx.device().run(GatherRows {
            table: &cx.weight(self.tokens)?,
            indices,
            addend: None,
            out: &embedded,
        })?;
        if let Some(trainable_rows) = &self.trainable_rows {
            trainable_rows.lookup(cx, &embedded)?;
        }
        let lora_hidden = self.adapter.as_ref().map(|adapter| adapter.forward(cx, &embedded)).transpose()?;
        Ok((embedded, lora_hidden))
    }

    /// Dropout is its own backward pass.
    fn dropout_in_place(&self, cx: Context, x: &Tensor) -> Result<()> {
        match cx.dropout(self.dropout) {
            Some(dropout) => cx.device().run(DropoutAdd { x, dropout: Some(dropout), addend: None, out: x }),
            None => Ok(()),
        }
    }
}
