//! Sums over rows and over whole vectors. Long ones take two launches, the second over the first's partial sums.

use anyhow::Result;
use kernels::{Dtype, Gradient, GroupedSumRows, SumSquares, Tensor};

use super::grouped_matmul::rows_of;
use crate::launch::{BLOCK, Grid, group_len, launch};
use crate::queue::Queue;

/// A block of `sum_strips` is this many groups wide.
const COLUMN_LANES: usize = 8;
/// Up to this many rows are summed in one launch.
const MAX_DIRECT_ROWS: usize = 1024;
/// More rows are first summed in strips of this many, which gives every multiprocessor work.
const STRIP: usize = 256;
/// This many blocks fill any GPU, and one block can still add up their sums.
const MAX_SUM_BLOCKS: usize = 1024;

pub(super) fn sum_rows(queue: &dyn Queue, x: &Tensor, out: &Gradient) -> Result<()> {
    let (rows, cols) = x.shape();
    let n = group_len(cols, &[Some(x)]);
    let sum = |strip: usize, addend: Option<&Tensor>, out: &Tensor| {
        let grid = Grid::of_blocks(out.rows() * cols.div_ceil(COLUMN_LANES * n), BLOCK);
        launch!(queue, sum_strips { n, x, addend, out }[grid](x, addend, out, rows, cols, strip))
    };
    if rows <= MAX_DIRECT_ROWS {
        return sum(rows, out.addend(), &out.tensor);
    }
    let partials = queue.allocate(rows.div_ceil(STRIP), cols, Dtype::F32)?;
    sum(STRIP, None, &partials)?;
    sum_rows(queue, &partials, out)
}

pub(super) fn sum_groups(queue: &dyn Queue, GroupedSumRows { group, x, out }: GroupedSumRows) -> Result<()> {
    let (cols, addend, out) = (x.cols(), out.addend(), &out.tensor);
    let n = group_len(cols, &[Some(x)]);
    let mut grid = Grid::of_blocks(cols.div_ceil(COLUMN_LANES * n), BLOCK);
    grid.blocks[1] = group.experts();
    launch!(
        queue,
        sum_groups { n, x, addend, out }[grid](&group.starts, rows_of(group, x, 1), addend, out, cols)
    )
}

pub(super) fn sum_squares(queue: &dyn Queue, SumSquares { x, out }: SumSquares) -> Result<()> {
    /// Each thread should have at least this many elements.
    const PER_THREAD: usize = 32;
    let blocks = x.len().div_ceil(BLOCK * PER_THREAD).min(MAX_SUM_BLOCKS);
    let n = group_len(x.len(), &[Some(x)]);
    let sum = |out| launch!(queue, sum_blocks{n, true}[Grid::of_blocks(blocks, BLOCK)](x, out, x.len()));
    if blocks == 1 {
        return sum(out);
    }
    let partials = &queue.allocate(1, blocks, Dtype::F32)?;
    sum(partials)?;
    launch!(queue, sum_blocks{1_usize, false}[Grid::of_blocks(1, BLOCK)](partials, out, blocks))
}
