//! LayerNorm, RMSNorm and the L2 norm.

use anyhow::Result;
use kernels::{Dtype, Gradient, Norm, NormBackward, NormKind, Tensor};

use super::sums;
use crate::launch::{BLOCK, Grid, WARP, group_len, launch};
use crate::queue::Queue;

/// A thread holds this many groups of each operand, where the vector's length allows.
const GROUPS_PER_THREAD: usize = 2;
/// A block of this size may have 128 registers for each thread, which the backward pass of a long vector needs.
const MAX_THREADS: usize = 512;

/// How threads divide the vectors that are normalised.
struct Split {
    /// The length of a group.
    n: usize,
    dim: usize,
    /// The threads that hold one vector.
    threads: usize,
    block: usize,
    vectors: usize,
    per_row: usize,
}

impl Split {
    fn new(x: &Tensor, stats: &Tensor, operands: &[Option<&Tensor>]) -> Self {
        let (vectors, dim) = (stats.rows(), x.len() / stats.rows());
        let n = group_len(dim, operands);
        let (threads, block) = match (dim / n).div_ceil(GROUPS_PER_THREAD) {
            wanted @ ..=WARP => (wanted.next_power_of_two(), BLOCK),
            wanted => {
                let threads = wanted.next_multiple_of(WARP).min(MAX_THREADS);
                (threads, threads)
            }
        };
        Self { n, dim, threads, block, vectors, per_row: x.cols() / dim }
    }

    fn blocks(&self) -> usize {
        (self.vectors * self.threads).div_ceil(self.block)
    }
}

pub(super) fn forward(queue: &dyn Queue, op: Norm) -> Result<()> {
    let Norm { kind, epsilon, x, weight, zero_centered, bias, addend, out, stats } = op;
    let split = Split::new(x, stats, &[Some(x), weight, bias, addend, Some(out)]);
    let Split { n, dim, threads, block, vectors, per_row } = split;
    launch!(
        queue,
        norm_forward{n, dim, threads, code(kind), zero_centered, x, weight, bias, addend, out}
            [Grid::of_blocks(split.blocks(), block)](x, weight, bias, addend, out, stats, epsilon, vectors, per_row)
    )
}

/// Returns the value of the kernels' `enum Kind`.
fn code(kind: NormKind) -> usize {
    match kind {
        NormKind::Layer => 0,
        NormKind::Rms => 1,
        NormKind::L2 => 2,
    }
}

pub(super) fn backward(queue: &dyn Queue, op: NormBackward) -> Result<()> {
    let NormBackward { kind, x, weight, stats, d_out, addend, d_x, d_x_copy, d_weight, d_bias, .. } = op;
    let split = Split::new(x, stats, &[Some(x), weight, Some(d_out), addend, Some(d_x), d_x_copy]);
    let Split { n, dim, threads, block, vectors, per_row } = split;
    // A multiprocessor's registers are 80 for each of 768 threads, which is enough only for the usual RMSNorm. That
    // gets at least two blocks, so that one loads while the other computes.
    let is_light =
        kind != NormKind::Layer && d_out.dtype() == Dtype::Bf16 && dim <= 4 * GROUPS_PER_THREAD * threads;
    let resident = if is_light { (768 / block).max(2) } else { MAX_THREADS / block };
    let all_resident = queue.architecture().multiprocessors * resident;
    let blocks =
        if d_weight.or(d_bias).is_some() { split.blocks().min(all_resident) } else { split.blocks() };
    let partials = |_: &Gradient| queue.allocate(blocks * block / threads, dim, Dtype::F32);
    let (d_weights, d_biases) = (d_weight.map(partials).transpose()?, d_bias.map(partials).transpose()?);
    let (d_weights, d_biases) = (d_weights.as_ref(), d_biases.as_ref());
    launch!(
        queue,
        norm_backward{
            n, dim, threads, resident, code(kind), op.zero_centered, op.from_output,
            x, weight, d_out, addend, d_x, d_x_copy, d_weights, d_biases
        }[Grid::of_blocks(blocks, block)](
            x, weight, stats, d_out, addend, d_x, d_x_copy, d_weights, d_biases, vectors, per_row
        )
    )?;
    let mut sums = d_weights.zip(d_weight).into_iter().chain(d_biases.zip(d_bias));
    sums.try_for_each(|(partials, gradient)| sums::sum_rows(queue, partials, gradient))
}
