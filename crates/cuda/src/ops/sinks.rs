//! Attention sinks, applied to the output of cuDNN's attention or of the fallback.

use anyhow::Result;
use kernels::{AttentionSinks, AttentionSinksBackward, Dtype};

use super::sums;
use crate::launch::{Argument, Grid, group_len, launch};
use crate::queue::Queue;

/// This many threads take one head of one token.
const HEAD_LANES: usize = 8;

pub(super) fn forward(queue: &dyn Queue, op: AttentionSinks) -> Result<()> {
    let (AttentionSinks { sinks, out, lse }, head_dim) = (op, op.head_dim());
    let (n, grid) = (group_len(head_dim, &[Some(out)]), Grid::of_threads(lse.len() * HEAD_LANES));
    launch!(
        queue,
        attention_sinks { n, out }[grid](
            sinks,
            Argument::updated(out),
            Argument::updated(lse),
            lse.len(),
            sinks.len(),
            head_dim
        )
    )
}

pub(super) fn backward(queue: &dyn Queue, op: AttentionSinksBackward) -> Result<()> {
    let (AttentionSinks { sinks, out, lse }, head_dim) = (op.forward, op.forward.head_dim());
    let (n, grid) =
        (group_len(head_dim, &[Some(out), Some(op.d_out)]), Grid::of_threads(lse.len() * HEAD_LANES));
    let terms = &queue.allocate_like(lse, Dtype::F32)?;
    launch!(
        queue,
        attention_sinks_backward { n, out }[grid](
            sinks,
            out,
            lse,
            op.d_out,
            terms,
            lse.len(),
            sinks.len(),
            head_dim
        )
    )?;
    sums::sum_rows(queue, terms, op.d_sinks)
}
