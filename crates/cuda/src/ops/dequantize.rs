//! GEMMs with a quantised weight. A kernel decodes some outputs' weights into a buffer, and the usual GEMM reads that.

use anyhow::Result;
use kernels::{ExpertGroup, GroupedMatmul, Matmul, Storage, Tensor};
use quant::{Format, Scaling};

use super::{grouped_matmul, matmul};
use crate::launch::{Argument, Grid, group_len, launch};
use crate::queue::Queue;

/// About this many weights are decoded at once for each multiprocessor, which is enough to keep it busy.
const ELEMENTS_PER_MULTIPROCESSOR: usize = 1 << 20;
/// Parts of a GEMM start at multiples of this many outputs, which keeps them aligned.
const OUTPUT_MULTIPLE: usize = 128;

/// The parts split the outputs and never the sum, so each result is rounded once.
pub(super) fn gemm(queue: &dyn Queue, op: Matmul, format: Format) -> Result<()> {
    let (_, n, k) = op.dimensions();
    let at_once = n.div_ceil(parts(queue, n * k)).next_multiple_of(OUTPUT_MULTIPLE);
    for start in (0..n).step_by(at_once) {
        let outputs = start..n.min(start + at_once);
        let ((rows, cols), first, stride) =
            if op.transpose_b { ((outputs.len(), k), start * k, k) } else { ((k, outputs.len()), start, n) };
        let b = &queue.allocate(rows, cols, op.a.dtype())?;
        decode(queue, (op.b, format), (first, stride), b)?;
        let [bias, addend] =
            [op.bias, op.addend].map(|whole| whole.map(|whole| whole.col_range(outputs.clone())));
        let (bias, addend, out) = (bias.as_ref(), addend.as_ref(), &op.out.col_range(outputs));
        matmul::gemm(queue, Matmul { b, b_format: None, bias, addend, out, ..op }.into())?;
    }
    Ok(())
}

pub(super) fn grouped_gemm(queue: &dyn Queue, op: GroupedMatmul, format: Format) -> Result<()> {
    let (experts, n, k) = (op.group.experts(), op.out.cols(), op.x.cols());
    let (rows, cols) = if op.transpose { (n, k) } else { (k, n) };
    let at_once = experts.div_ceil(parts(queue, experts * n * k));
    for start in (0..experts).step_by(at_once) {
        let own = start..experts.min(start + at_once);
        let weights = &queue.allocate(own.len() * rows, cols, op.x.dtype())?;
        decode(queue, (op.weights, format), (start * n * k, cols), weights)?;
        let group = &ExpertGroup {
            starts: op.group.starts.col_range(own.start..own.end + 1),
            even_rows: op.group.even_rows * own.len() / experts,
        };
        let bias = op.bias.map(|bias| bias.row_range(own));
        grouped_matmul::matmul(
            queue,
            GroupedMatmul { group, weights, format: None, bias: bias.as_ref(), ..op },
        )?;
    }
    Ok(())
}

fn parts(queue: &dyn Queue, elements: usize) -> usize {
    elements.div_ceil(ELEMENTS_PER_MULTIPROCESSOR * queue.architecture().multiprocessors)
}

/// Fills `out` from a matrix of `stride` columns, starting at its element `first`.
fn decode(
    queue: &dyn Queue,
    (stored, format): (&Tensor, Format),
    (first, stride): (usize, usize),
    out: &Tensor,
) -> Result<()> {
    let (rows, cols) = out.shape();
    // A power of two divides all of these if it divides their bitwise or.
    let n = group_len(cols | stride | first | format.block_len(), &[Some(out)]);
    let stored = Argument::moving(stored, Storage::Quantized(format).stored_len(out.len()));
    launch!(
        queue,
        dequantize {
            n,
            format.codebook as usize,
            format.codebook.bits(),
            format.scaling == Scaling::Nested,
            format.scaling == Scaling::Exponent,
            format.block_len(),
            format.super_block_len(),
            format.super_block_bytes(),
            out
        }[Grid::of_threads(out.len() / n)](stored, first, stride, out, rows, cols)
    )
}
