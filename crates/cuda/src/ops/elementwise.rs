//! Copies, dropout, row lookups and RoPE.

use anyhow::Result;
use kernels::{DropoutAdd, GatherRows, Rope, RowGroups, ScatterAddRows, Zero};

use crate::launch::{Argument, Grid, group_len, launch};
use crate::queue::Queue;

pub(super) fn zero(queue: &dyn Queue, Zero { out }: Zero) -> Result<()> {
    if out.is_contiguous() {
        return queue.memset(out);
    }
    let n = group_len(out.cols(), &[Some(out)]);
    launch!(queue, zero_columns { n, out }[Grid::of_threads(out.len() / n)](out, out.rows(), out.cols()))
}

pub(super) fn dropout_add(
    queue: &dyn Queue,
    DropoutAdd { x, dropout, addend, out }: DropoutAdd,
) -> Result<()> {
    let (rows, cols) = out.shape();
    let n = group_len(cols, &[Some(x), addend, Some(out)]);
    let grid = Grid::of_threads(out.len() / n);
    launch!(queue, dropout_add { n, x, addend, out }[grid](x, dropout, addend, out, rows, cols))
}

pub(super) fn gather_rows(
    queue: &dyn Queue,
    GatherRows { table, indices, addend, out }: GatherRows,
) -> Result<()> {
    let (rows, cols) = out.shape();
    let n = group_len(cols, &[Some(table), addend, Some(out)]);
    let grid = Grid::of_threads(out.len() / n);
    launch!(
        queue,
        gather_rows { n, table, addend, out }[grid](
            Argument::moving(table, out.len()),
            indices,
            addend,
            out,
            rows,
            cols
        )
    )
}

pub(super) fn scatter_add_rows(queue: &dyn Queue, op: ScatterAddRows) -> Result<()> {
    let ScatterAddRows { x, groups: RowGroups { rows, starts, members }, table } = op;
    let (count, cols) = (rows.len(), x.cols());
    let n = group_len(cols, &[Some(x), Some(table)]);
    let grid = Grid::of_threads(count * cols / n);
    launch!(
        queue,
        scatter_add_rows { n, x, table }[grid](
            x,
            rows,
            starts,
            members,
            Argument::moving(table, 2 * count * cols),
            count,
            cols
        )
    )
}

pub(super) fn rope(queue: &dyn Queue, Rope { x, table, positions, backward, out }: Rope) -> Result<()> {
    let (heads, half) = (x.cols() / table.cols(), table.cols() / 2);
    let direction = if backward { -1.0 } else { 1.0 };
    let n = group_len(half, &[Some(x), Some(out)]);
    // The table is read in groups of the same length.
    let n = if group_len(half, &[Some(table)]) > 1 { n } else { 1 };
    let grid = Grid::of_threads(x.len() / 2 / n);
    // Sequences share the table's rows, so at most this many come from memory.
    let angles = table.rows().min(x.rows()) * table.cols();
    launch!(
        queue,
        rope { n, x }[grid](
            x,
            Argument::moving(table, angles),
            positions,
            out,
            direction,
            x.rows(),
            heads,
            half
        )
    )
}
