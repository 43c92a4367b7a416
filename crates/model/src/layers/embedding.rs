//! Tokens to the residual stream: dropout(project(table[token]) + positions[position]).

use anyhow::Result;
use kernels::{Dtype, Tensor};

use super::linear::{self, Destination, Linear};
use super::lora_embedding::LoraEmbedding;
use super::trainable_tokens::TokenRows;
use crate::context::DropoutSite;
use crate::params::{ParamRef, Role, Scope};
use crate::spec::Positions;
use crate::{Context, ModelSpec};

pub struct Embedding {
    pub(crate) tokens: ParamRef,
    adapter: Option<LoraEmbedding>,
    pub(crate) token_rows: Option<TokenRows>,
    tied: bool,
    projection: Option<Linear>,
    /// The learned table, and the row of position 0.
    positions: Option<(ParamRef, usize)>,
    hidden_size: usize,
    dropout: DropoutSite,
}

/// What the adapter and the projection keep, if there are any.
pub struct Saved {
    lora_hidden: Option<Tensor>,
    projection: Option<linear::Saved>,
}

impl Embedding {
    pub(crate) fn declare(mut scope: Scope, model: &ModelSpec) -> Self {
        let ModelSpec { names, vocab_size, hidden_size, embedding_size, tied, .. } = *model;
        let mut module = scope.within(names.tokens);
        let tokens = module.matrix(Role::Table, vocab_size, embedding_size);
        let adapter = LoraEmbedding::declare(&mut module, tokens);
        let token_rows = TokenRows::declare(&mut module, tokens);
        let positions = match model.positions {
            Positions::Learned { count, offset } => {
                Some((scope.within(names.positions).matrix(Role::Table, count + offset, hidden_size), offset))
            }
            Positions::Rope(_) => None,
        };
        let projection = (embedding_size != hidden_size)
            .then(|| Linear::declare(scope.within("project_in"), embedding_size, hidden_size, false, false));
        Self {
            tokens,
            adapter,
            token_rows,
            tied,
            projection,
            positions,
            hidden_size,
            dropout: DropoutSite::new(model.dropout.embedding, &scope.prefix),
        }
    }

    /// Also returns what the adapter keeps.
    fn look_up(&self, cx: Context, dtype: Dtype) -> Result<(Tensor, Option<Tensor>)> {
        let found = cx.device().allocate(cx.batch.tokens.rows.len(), self.tokens.cols, dtype)?;
        cx.device().run(kernels::GatherRows {
            table: &cx.weight(self.tokens),
            indices: &cx.batch.tokens.rows,
            addend: None,
            out: &found,
        })?;
        if let Some(token_rows) = &self.token_rows {
            token_rows.look_up(cx, &found)?;
        }
        let lora_hidden = self.adapter.as_ref().map(|adapter| adapter.forward(cx, &found)).transpose()?;
        Ok((found, lora_hidden))
    }

    pub fn forward(&self, cx: Context) -> Result<(Tensor, Saved)> {
        let (x, saved) = match &self.projection {
            None => {
                let (x, lora_hidden) = self.look_up(cx, Dtype::F32)?;
                (x, Saved { lora_hidden, projection: None })
            }
            Some(projection) => {
                let x = cx.device().allocate(cx.batch.tokens.rows.len(), self.hidden_size, Dtype::F32)?;
                let (found, lora_hidden) = self.look_up(cx, cx.compute())?;
                let saved = projection.forward_into(cx, &found, Destination::replacing(&x))?;
                (x, Saved { lora_hidden, projection: Some(saved) })
            }
        };
        if let Some((table, offset)) = self.positions {
            cx.device().run(kernels::GatherRows {
                table: &cx.weight(table).row_range(offset..table.rows),
                indices: &cx.batch.positions.rows,
                addend: Some(&x),
                out: &x,
            })?;
        }
        if let Some(dropout) = cx.dropout(self.dropout) {
            cx.device().run(kernels::DropoutAdd { x: &x, dropout: Some(dropout), addend: None, out: &x })?;
        }
        Ok((x, saved))
    }

    pub fn backward(&self, cx: Context, saved: Saved, d_x: Tensor) -> Result<()> {
        if let Some(dropout) = cx.dropout(self.dropout) {
            cx.device().run(kernels::DropoutAdd {
                x: &d_x,
                dropout: Some(dropout),
                addend: None,
                out: &d_x,
            })?;
        }
        if let Some((table, offset)) = self.positions
            && let Some(d_table) = cx.gradient(table)
        {
            let d_table = cx.ready_to_add(d_table)?.row_range(offset..table.rows);
            cx.device().run(kernels::ScatterAddRows {
                x: &d_x,
                groups: &cx.batch.positions.groups,
                table: &d_table,
            })?;
        }
        let d_found = match self.projection.as_ref().zip(saved.projection) {
            None => d_x,
            Some((projection, saved)) => {
                projection.backward(cx, saved, &cx.device().cast(&d_x, cx.compute())?)?
            }
        };
        if let Some(d_table) = cx.gradient(self.tokens) {
            // A tied head has written every row already.
            let d_table = if self.tied { d_table.tensor } else { cx.ready_to_add(d_table)? };
            cx.device().run(kernels::ScatterAddRows {
                x: &d_found,
                groups: &cx.batch.tokens.groups,
                table: &d_table,
            })?;
        }
        if let Some(token_rows) = &self.token_rows {
            token_rows.look_up_backward(cx, &d_found, self.tied)?;
        }
        if let Some((adapter, lora_hidden)) = self.adapter.as_ref().zip(saved.lora_hidden) {
            adapter.backward(cx, &lora_hidden, &d_found)?;
        }
        Ok(())
    }
}
