//! Cross-entropy.

use anyhow::Result;
use kernels::{CrossEntropy, TokenLoss};

use crate::launch::{Argument, Grid, MAX_BLOCK, WARP, group_len, launch};
use crate::queue::Queue;

/// The kernel's reductions take less static shared memory than this.
const STATIC_SHARED_BYTES: usize = 1 << 10;
/// A thread should have at least this many groups of a row.
const GROUPS_PER_THREAD: usize = 4;

pub(super) fn cross_entropy(queue: &dyn Queue, op: CrossEntropy) -> Result<()> {
    let CrossEntropy { logits, softcap, loss, targets, weights, stats } = op;
    let ((rows, cols), element_bytes) = (logits.shape(), logits.dtype().bytes());
    // Only the rows' starts must be aligned, since the kernel takes a last part of a group singly.
    let n = group_len(0, &[Some(logits)]);
    let room = (queue.architecture().shared_bytes() - STATIC_SHARED_BYTES) / element_bytes;
    let cached = if weights.is_some() && n > 1 { cols.min(room) / n * n } else { 0 };
    let threads = cols.div_ceil(n * GROUPS_PER_THREAD).next_multiple_of(WARP).min(MAX_BLOCK);
    let grid = Grid { shared_bytes: cached * element_bytes, ..Grid::of_blocks(rows, threads) };
    let moved = if weights.is_some() { 3 * cols - cached } else { cols };
    launch!(
        queue,
        cross_entropy { n, logits, softcap.is_some(), loss.smoothing() > 0.0 }[grid](
            Argument::moving(logits, rows * moved),
            targets,
            weights,
            stats,
            cols,
            cached,
            softcap,
            loss.smoothing(),
            loss == TokenLoss::Dft
        )
    )
}
