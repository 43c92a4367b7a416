//! Grouped GEMMs run on our own kernels. cuBLASLt would need each expert's number of rows on the host.

use anyhow::Result;
use kernels::{Dtype, ExpertGroup, GroupedMatmul, GroupedWeightGradient, Tensor};

use crate::launch::{Argument, Grid, WARP, Work, group_len, launch};
use crate::queue::Queue;

/// These four mirror `grouped_matmul.cu`.
const THREADS: usize = 4 * WARP;
const SIDE: usize = 128;
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;
/// Four stages of two operands, each of `SIDE` padded lines at most.
const SHARED_BYTES: usize = 4 * 2 * SIDE * 80;

/// Makes the argument for a tensor of which the kernel moves a group's rows `times`.
pub(super) fn rows_of(group: &ExpertGroup, tensor: &Tensor, times: usize) -> Argument {
    Argument::moving(tensor, times * group.even_rows * tensor.cols())
}

/// `lines` are the two sides of an expert's matrix.
fn grid(blocks: [usize; 2], group: &ExpertGroup, lines: [usize; 2], dtype: Dtype) -> Grid {
    let work = Work::Grouped { flops: 2.0 * (group.even_rows * lines[0] * lines[1]) as f64, dtype };
    Grid { blocks: [blocks[0], blocks[1], 1], threads: THREADS, shared_bytes: SHARED_BYTES, work }
}

/// Returns how many elements a thread copies at once. No copy may cross the end of a row.
fn copy_len(operands: [&Tensor; 2], out: &Tensor) -> usize {
    let lens = [operands[0], operands[1], out].map(|tensor| group_len(tensor.cols(), &[Some(tensor)]));
    if lens.contains(&1) { 1 } else { lens[0] }
}

pub(super) fn matmul(queue: &dyn Queue, op: GroupedMatmul) -> Result<()> {
    let GroupedMatmul { group, x, weights, transpose, scale, bias, accumulate, out, .. } = op;
    let (experts, n, k) = (group.experts(), out.cols(), x.cols());
    let most_blocks = (x.rows() / SIDE + experts) * n.div_ceil(SIDE);
    let blocks = most_blocks.min(BLOCKS_PER_MULTIPROCESSOR * queue.architecture().multiprocessors);
    let (grid, len) = (grid([blocks, 1], group, [n, k], x.dtype()), copy_len([x, weights], out));
    launch!(
        queue,
        grouped_matmul { len, x, bias, transpose, accumulate }[grid](
            &group.starts,
            experts,
            rows_of(group, x, 1),
            weights,
            scale,
            bias,
            rows_of(group, out, 1 + usize::from(accumulate)),
            n,
            k
        )
    )
}

pub(super) fn weight_gradient(queue: &dyn Queue, op: GroupedWeightGradient) -> Result<()> {
    let GroupedWeightGradient { group, a, b, scale, out } = op;
    let (accumulate, out, m, n) = (out.accumulate, &out.tensor, a.cols(), b.cols());
    let grid = grid([m.div_ceil(SIDE) * n.div_ceil(SIDE), group.experts()], group, [m, n], a.dtype());
    launch!(
        queue,
        grouped_weight_gradient { copy_len([a, b], out), a, out, accumulate }[grid](
            &group.starts,
            rows_of(group, a, 1),
            rows_of(group, b, 1),
            scale,
            if accumulate { Argument::updated(out) } else { out.into() },
            m,
            n
        )
    )
}
