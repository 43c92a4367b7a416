//! Rows of the embedding or the head that train while the rest of it is frozen: PEFT's trainable tokens.
//!
//! They replace the table's own rows, which are loaded as zeros. Each use of the table is therefore the frozen
//! table's result plus that of these rows, and no copy of the table is made.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use kernels::{Matmul, RowGroups, Tensor};

use crate::params::{ParamRef, Scope};
use crate::{Context, lora};

#[derive(Clone)]
pub(crate) struct TokenRows {
    /// [ids, width]
    rows: ParamRef,
    /// Each token's row.
    row_of: HashMap<u32, u32>,
    /// Stretches of rows whose tokens are consecutive, each with those tokens.
    runs: Vec<(Range<usize>, Range<usize>)>,
}

impl TokenRows {
    /// `None` if no row of `table` is to train.
    pub(crate) fn declare(scope: &mut Scope, table: ParamRef) -> Option<Self> {
        let ids = scope.trainable_tokens_of(table)?;
        let rows = scope.adapter_matrix("token_adapter.trainable_tokens_delta", ids.len(), table.cols);
        let (mut runs, mut row) = (Vec::new(), 0);
        for run in ids.chunk_by(|id, next| id + 1 == *next) {
            runs.push((row..row + run.len(), run[0] as usize..run[0] as usize + run.len()));
            row += run.len();
        }
        let row_of = ids.iter().copied().zip(0..).collect();
        scope.registry.token_rows.push(lora::TokenRows { table: table.index, rows: rows.index, ids });
        Some(Self { rows, row_of, runs })
    }

    /// The number of rows, which stands for a token that has none.
    fn no_row(&self) -> u32 {
        self.rows.rows as u32
    }

    fn rows_of(&self, tokens: impl Iterator<Item = Option<u32>>) -> Vec<u32> {
        tokens
            .map(|token| token.and_then(|id| self.row_of.get(&id).copied()).unwrap_or(self.no_row()))
            .collect()
    }

    /// Adds each token's row, if it has one, to `found`, [tokens, width].
    pub(crate) fn look_up(&self, cx: Context, found: &Tensor) -> Result<()> {
        let (device, ParamRef { rows, cols, .. }) = (cx.device(), self.rows);
        let with_zero_row = device.allocate(rows + 1, cols, cx.compute())?;
        device.copy(&cx.weight(self.rows), &with_zero_row.row_range(0..rows))?;
        device.zero(&with_zero_row.row_range(rows..rows + 1))?;
        let lookup = device.indices(&self.rows_of(cx.batch.token_ids.iter().copied().map(Some)))?;
        device.run(kernels::GatherRows {
            table: &with_zero_row,
            indices: &lookup,
            addend: Some(found),
            out: found,
        })
    }

    /// A `tied` head has written the gradient already.
    pub(crate) fn look_up_backward(&self, cx: Context, d_found: &Tensor, tied: bool) -> Result<()> {
        let d_rows = cx.gradient(self.rows).expect("token rows always train");
        let d_rows = if tied { d_rows.tensor } else { cx.ready_to_add(d_rows)? };
        let lookup = self.rows_of(cx.batch.tokens_with_gradient());
        let groups = RowGroups::new(cx.device(), &lookup, Some(self.no_row()))?;
        cx.device().run(kernels::ScatterAddRows { x: d_found, groups: &groups, table: &d_rows })
    }

    /// Writes these tokens' columns of `logits`: hidden · rowsᵀ.
    pub(crate) fn write_logits(&self, cx: Context, hidden: &Tensor, logits: &Tensor) -> Result<()> {
        for (rows, tokens) in &self.runs {
            let rows = cx.weight(self.rows).row_range(rows.clone());
            let out = logits.col_range(tokens.clone());
            let product = Matmul { transpose_b: true, ..Matmul::new(hidden, &rows, &out) };
            cx.device().run(product)?;
        }
        Ok(())
    }

    /// d_hidden += d_logits · rows and d_rows = d_logitsᵀ hidden, over these tokens' columns. `again` says that this
    /// micro-batch has already written d_rows once.
    pub(crate) fn logits_backward(
        &self,
        cx: Context,
        [hidden, d_hidden]: [&Tensor; 2],
        d_logits: &Tensor,
        again: bool,
    ) -> Result<()> {
        let whole = cx.gradient(self.rows).expect("token rows always train");
        for (run, tokens) in &self.runs {
            let d_logits = d_logits.col_range(tokens.clone());
            let (rows, d_rows) =
                (cx.weight(self.rows).row_range(run.clone()), whole.tensor.row_range(run.clone()));
            cx.device().run(Matmul { addend: Some(d_hidden), ..Matmul::new(&d_logits, &rows, d_hidden) })?;
            let addend = (whole.accumulate || again).then_some(&d_rows);
            cx.device().run(Matmul {
                transpose_a: true,
                addend,
                ..Matmul::new(&d_logits, hidden, &d_rows)
            })?;
        }
        Ok(())
    }
}
