//! The gradient of a table with a row for each token or position. Under FSDP it exists only some rows at a time.

use std::ops::Range;

use anyhow::Result;
use kernels::{Gradient, RowGroups, ScatterAddRows, Tensor};

use crate::context::Context;
use crate::params::ParamRef;

/// Whether the table trains and no rank holds its whole gradient.
pub(super) fn is_in_pieces(cx: Context, table: ParamRef) -> bool {
    table.trainable && cx.gradient(table).is_none()
}

/// Calls `write` on ranges of rows that cover a trainable table, each with its gradient as a matrix. `is_written` says
/// that this micro-batch has done so once already.
pub(super) fn write_gradient(
    cx: Context,
    table: ParamRef,
    is_written: bool,
    write: impl Fn(Range<usize>, Gradient) -> Result<()>,
) -> Result<()> {
    if !is_in_pieces(cx, table) {
        let Some(Gradient { tensor, accumulate }) = cx.gradient(table) else { return Ok(()) };
        return write(0..table.rows, Gradient { tensor, accumulate: accumulate || is_written });
    }
    cx.sharded_tables().add_gradient(table.index, &mut |rows, flat| {
        let tensor = flat.tensor.reshape(rows.len(), table.cols);
        write(rows, Gradient { tensor, ..flat })
    })
}

/// Adds each row of `d_rows` to the gradient of the table's row that it was looked up in.
pub(super) fn lookup_backward(
    cx: Context,
    table: ParamRef,
    groups: &RowGroups,
    d_rows: &Tensor,
    is_written: bool,
) -> Result<()> {
    write_gradient(cx, table, is_written, |rows, gradient| {
        let table = &cx.zero_unless_accumulating(gradient)?;
        cx.device().run(ScatterAddRows { x: d_rows, groups: &groups.within(rows), table })
    })
}
