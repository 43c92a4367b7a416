//! Copies, dropout, noise, scaling, row lookups and RoPE.

use anyhow::Result;
use kernels::{
    AddNoise, Dropout, DropoutAdd, GatherRows, Rope, RowGroups, Scale, ScatterAddRows, SoftCap, Zero,
};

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

pub(super) fn add_noise(queue: &dyn Queue, AddNoise { x, bounds, site, token_keys }: AddNoise) -> Result<()> {
    let (n, keys) = (group_len(x.cols(), &[Some(x)]), Dropout { rate: 0.0, site, token_keys });
    let grid = Grid::of_threads(x.len() / n);
    launch!(queue, add_noise { n, x }[grid](Argument::updated(x), bounds, keys, x.rows(), x.cols()))
}

pub(super) fn scale(queue: &dyn Queue, Scale { x, factor, scalar, addend, out }: Scale) -> Result<()> {
    let n = group_len(x.cols(), &[Some(x), addend, Some(out)]);
    let grid = Grid::of_threads(x.len() / n);
    launch!(queue, scale { n, x, scalar, addend, out }[grid](x, factor, scalar, addend, out, x.len()))
}

pub(super) fn soft_cap(queue: &dyn Queue, SoftCap { x, cap }: SoftCap) -> Result<()> {
    launch!(queue, soft_cap { x }[Grid::of_threads(x.len())](Argument::updated(x), cap, x.len()))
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
            Argument::moving(table, out.len().min(table.len())),
            indices,
            addend,
            out,
            rows,
            cols
        )
    )
}

pub(super) fn scatter_add_rows(queue: &dyn Queue, op: ScatterAddRows) -> Result<()> {
    let ScatterAddRows { x, groups, table } = op;
    let RowGroups { rows, starts, members, first_row, .. } = groups;
    let (count, cols) = (rows.len(), x.cols());
    let n = group_len(cols, &[Some(x), Some(table)]);
    let grid = Grid::of_threads(count * cols / n);
    let added = groups.lookups();
    launch!(
        queue,
        scatter_add_rows { n, x, table }[grid](
            Argument::moving(x, added * cols),
            rows,
            starts,
            Argument::moving(members, added),
            Argument::moving(table, 2 * count * cols),
            *first_row,
            count,
            cols
        )
    )
}

pub(super) fn rope(queue: &dyn Queue, op: Rope) -> Result<()> {
    let Rope { mut x, head_dim, table, positions, backward, out } = op;
    let (heads, half) = (x.cols() / head_dim, table.cols() / 2);
    // The kernel touches only the elements that turn.
    if table.cols() < head_dim && x.address() != out.address() {
        queue.copy(x, out)?;
        x = out;
    }
    let turned = x.rows() * heads * table.cols();
    let direction = if backward { -1.0 } else { 1.0 };
    let n = [half, head_dim].map(|run| group_len(run, &[Some(x), Some(out)]));
    let n = n[0].min(n[1]);
    // The table is read in groups of the same length.
    let n = if group_len(half, &[Some(table)]) > 1 { n } else { 1 };
    let grid = Grid::of_threads(turned / 2 / n);
    // Sequences share the table's rows, so at most this many come from memory.
    let angles = table.rows().min(x.rows()) * table.cols();
    launch!(
        queue,
        rope { n, x }[grid](
            Argument::moving(x, turned),
            Argument::moving(table, angles),
            positions,
            Argument::moving(out, turned),
            direction,
            x.rows(),
            heads,
            head_dim,
            half
        )
    )
}
