//! GEMMs go to cuBLASLt, and what it refuses to a plain kernel.

use anyhow::Result;
use kernels::Matmul;

use crate::launch::{Argument, launch};
use crate::queue::Queue;

/// One GEMM, or a batch of them with the same shape.
#[derive(Clone, Copy)]
pub(crate) struct Gemm<'a> {
    /// The first of the batch.
    pub(crate) op: Matmul<'a>,
    pub(crate) batch: Batch,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Batch {
    pub(crate) count: usize,
}

impl<'a> From<Matmul<'a>> for Gemm<'a> {
    fn from(op: Matmul<'a>) -> Self {
        Self { op, batch: Batch { count: 1 } }
    }
}

pub(crate) fn matmul(queue: &dyn Queue, op: Matmul) -> Result<()> {
    let (m, n, k) = op.dimensions();
    let out = op.out;
    // cuBLASLt takes a bias of the output's type.
    let bias = op.bias.map(|bias| queue.cast(bias, out.dtype())).transpose()?;
    let mut rest = Matmul { bias: bias.as_ref(), ..op };
    if queue.gemm(rest.into())? {
        return Ok(());
    }
    // If cuBLASLt refuses only the bias, the naive kernel adds it afterwards, as a GEMM of depth 0.
    let mut depth = k;
    if bias.is_some() && queue.gemm(Matmul { bias: None, ..rest }.into())? {
        (rest.addend, depth) = (Some(out), 0);
    } else {
        queue.warn(
            "cuBLASLt refuses some of this model's matmuls, so a slow fallback kernel does them".into(),
        );
    }
    let a = Argument::matrix(Some(rest.a), rest.transpose_a);
    let b = Argument::matrix(Some(rest.b), rest.transpose_b);
    let [addend, out] = [rest.addend, Some(out)].map(|tensor| Argument::matrix(tensor, false));
    launch!(queue, naive_matmul[m * n](a, b, rest.scale, rest.bias, addend, out, m, n, depth))
}
