//! GEMMs go to cuBLASLt, and what it refuses to a plain kernel.

use anyhow::Result;
use kernels::{Matmul, Tensor, Transpose};

use crate::cublas::Gemm;
use crate::launch::{Argument, BLOCK, Grid, WARP, launch};
use crate::queue::Queue;

/// cuBLASLt's heuristic has been seen to pick kernels that fault on a bias with less alignment than this.
const BIAS_ALIGNMENT: usize = 16;

pub(super) fn gemm(queue: &dyn Queue, Gemm { op, batch }: Gemm) -> Result<()> {
    let out = op.out;
    let bias = op.bias.map(|bias| fusable_bias(queue, bias, out)).transpose()?;
    let op = Matmul { bias: bias.as_ref(), ..op };
    if queue.gemm(Gemm { op, batch })? {
        return Ok(());
    }
    // If cuBLASLt refuses only the bias, the plain kernel adds it afterwards, as a GEMM of depth 0.
    if bias.is_some() && queue.gemm(Gemm { op: Matmul { bias: None, ..op }, batch })? {
        return naive(queue, Gemm { op: Matmul { addend: Some(out), ..op }, batch }, 0);
    }
    queue.warn("cuBLASLt refuses some of this model's matmuls, so a slow fallback kernel does them".into());
    naive(queue, Gemm { op, batch }, op.dimensions().2)
}

/// Returns the bias as cuBLASLt takes it: aligned, and of the output's dtype.
fn fusable_bias(queue: &dyn Queue, bias: &Tensor, out: &Tensor) -> Result<Tensor> {
    if bias.dtype() == out.dtype() && bias.address().is_multiple_of(BIAS_ALIGNMENT) {
        return Ok(bias.clone());
    }
    let copy = queue.allocate_like(bias, out.dtype())?;
    queue.copy(bias, &copy).map(|()| copy)
}

fn naive(queue: &dyn Queue, Gemm { op, batch }: Gemm, depth: usize) -> Result<()> {
    let Matmul { a, b, scale, bias, addend, out, .. } = op;
    let matrices = |tensor: &Tensor, transposed: bool, batch_step: usize| {
        let (row_step, col_step) = if transposed { (1, tensor.stride()) } else { (tensor.stride(), 1) };
        let fields = Argument::of_fields(&[tensor.address(), row_step, col_step, batch_step]);
        Argument { bytes_moved: batch.count * tensor.bytes(), ..fields }
    };
    let (m, n) = out.shape();
    let mut grid = Grid::of_threads(m * n);
    grid.blocks[1] = batch.count;
    launch!(
        queue,
        naive_matmul { a, bias, addend, out }[grid](
            matrices(a, op.transpose_a, batch.a_step),
            matrices(b, op.transpose_b, batch.b_step),
            scale,
            bias,
            addend.map(|addend| matrices(addend, false, batch.out_step)),
            matrices(out, false, batch.out_step),
            m,
            n,
            depth,
        )
    )
}

pub(super) fn transpose(queue: &dyn Queue, Transpose { x, out }: Transpose) -> Result<()> {
    let (rows, cols) = x.shape();
    let grid = Grid::of_blocks(rows.div_ceil(WARP) * cols.div_ceil(WARP), BLOCK);
    launch!(queue, transpose { x, out }[grid](x, out, rows, cols))
}
