//! Rows of the embedding or the head that train while the rest of it is frozen: PEFT's trainable tokens.
//!
//! They replace the table's own rows, which are loaded as zeros. Each use of the table is therefore the frozen
//! table's result plus that of these rows, and no copy of the table is made.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use kernels::{GatherRows, Matmul, RowGroups, ScatterAddRows, Tensor};

use crate::context::Context;
use crate::params::adapters::TrainableTokens;
use crate::params::{ParamRef, Role, Scope};

#[derive(Clone)]
pub(super) struct TrainableRows {
    /// The parameter is [ids, embedding_size].
    rows: ParamRef,
    row_of_token: HashMap<u32, u32>,
    runs: Vec<Run>,
}

/// Consecutive rows whose tokens are consecutive too, so that one matmul gives their logits.
#[derive(Clone)]
struct Run {
    rows: Range<usize>,
    tokens: Range<usize>,
}

impl TrainableRows {
    /// Returns `None` if no row of `table` is to train.
    pub(super) fn declare(scope: &mut Scope, table: ParamRef) -> Option<Self> {
        let ids = scope.trainable_tokens_of(table)?;
        let rows =
            scope.parameter("token_adapter.trainable_tokens_delta", Role::Adapter, &[ids.len(), table.cols]);
        let mut runs = Vec::new();
        let mut row = 0;
        for run in ids.chunk_by(|id, next| id + 1 == *next) {
            let token = run[0] as usize;
            runs.push(Run { rows: row..row + run.len(), tokens: token..token + run.len() });
            row += run.len();
        }
        let row_of_token = ids.iter().copied().zip(0..).collect();
        scope.registry.trainable_tokens.push(TrainableTokens { table: table.index, rows: rows.index, ids });
        Some(Self { rows, row_of_token, runs })
    }

    /// Adds each token's row, if it has one, to `embedded`, [tokens, embedding_size].
    pub(super) fn lookup(&self, cx: Context, embedded: &Tensor) -> Result<()> {
        let device = cx.device();
        let ParamRef { rows, cols, .. } = self.rows;
        let with_zero_row = device.allocate(rows + 1, cols, cx.compute())?;
        device.copy(&cx.weight(self.rows)?, &with_zero_row.row_range(0..rows))?;
        device.zero(&with_zero_row.row_range(rows..rows + 1))?;
        let indices = device.indices(&self.rows_of(cx.batch.token_ids.iter().copied().map(Some)))?;
        device.run(GatherRows {
            table: &with_zero_row,
            indices: &indices,
            addend: Some(embedded),
            out: embedded,
        })
    }

    /// A `tied` head has written the gradient already.
    pub(super) fn lookup_backward(&self, cx: Context, d_embedded: &Tensor, tied: bool) -> Result<()> {
        let d_rows = cx.zero_unless_accumulating(cx.adapter_gradient(self.rows, tied))?;
        let indices = self.rows_of(cx.batch.tokens_with_gradient());
        let groups = RowGroups::new(cx.device(), &indices, Some(self.no_row()))?;
        cx.device().run(ScatterAddRows { x: d_embedded, groups: &groups, table: &d_rows })
    }

    /// Writes these tokens' columns of `logits`: hidden · rowsᵀ.
    pub(super) fn write_logits(&self, cx: Context, hidden: &Tensor, logits: &Tensor) -> Result<()> {
        let weight = cx.weight(self.rows)?;
        for run in &self.runs {
            let rows = weight.row_range(run.rows.clone());
            let logits = logits.col_range(run.tokens.clone());
            cx.device().run(Matmul { transpose_b: true, ..Matmul::new(hidden, &rows, &logits) })?;
        }
        Ok(())
    }

    /// d_hidden += d_logits · rows and d_rows = d_logitsᵀ hidden, over these tokens' columns. `accumulate` says that
    /// this micro-batch has already written d_rows once.
    pub(super) fn logits_backward(
        &self,
        cx: Context,
        hidden: &Tensor,
        d_logits: &Tensor,
        d_hidden: &Tensor,
        accumulate: bool,
    ) -> Result<()> {
        let weight = cx.weight(self.rows)?;
        let gradient = cx.adapter_gradient(self.rows, accumulate);
        for run in &self.runs {
            let d_logits = d_logits.col_range(run.tokens.clone());
            let rows = weight.row_range(run.rows.clone());
            cx.device().run(Matmul { addend: Some(d_hidden), ..Matmul::new(&d_logits, &rows, d_hidden) })?;
            let d_rows = gradient.tensor.row_range(run.rows.clone());
            let addend = gradient.accumulate.then_some(&d_rows);
            cx.device().run(Matmul {
                transpose_a: true,
                addend,
                ..Matmul::new(&d_logits, hidden, &d_rows)
            })?;
        }
        Ok(())
    }

    /// The index one past the last row stands for a token that has none.
    fn no_row(&self) -> u32 {
        self.rows.rows as u32
    }

    fn rows_of(&self, tokens: impl Iterator<Item = Option<u32>>) -> Vec<u32> {
        let row_of = |token: Option<u32>| self.row_of_token.get(&token?).copied();
        tokens.map(|token| row_of(token).unwrap_or(self.no_row())).collect()
    }
}
