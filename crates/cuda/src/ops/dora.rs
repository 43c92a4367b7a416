//! DoRA's factors, and scaling columns by them.

use anyhow::Result;
use kernels::{DoraFactors, ScaleColumns};

use crate::launch::{Grid, group_len, launch};
use crate::queue::Queue;

pub(super) fn factors(queue: &dyn Queue, op: DoraFactors) -> Result<()> {
    let DoraFactors { base_norms, b, products, magnitudes, out } = op;
    let (outputs, rank) = b.shape();
    launch!(
        queue,
        dora_factors { b }[Grid::of_threads(outputs)](
            base_norms, b, products, magnitudes, out, outputs, rank
        )
    )
}

pub(super) fn scale_columns(queue: &dyn Queue, op: ScaleColumns) -> Result<()> {
    let ScaleColumns { x, factors, times, bias, addend, out } = op;
    let (rows, cols) = out.shape();
    let n = group_len(cols, &[Some(x), Some(factors), times, bias, addend, Some(out)]);
    let grid = Grid::of_threads(out.len() / n);
    launch!(
        queue,
        scale_columns { n, x, times, bias, addend, out }[grid](
            x, factors, times, bias, addend, out, rows, cols
        )
    )
}
