//! All-reduce on the CPU, as rounds of a reduce-scatter and an all-gather. Every sum is made once, in rank order, so
//! all ranks get the same bits.

use std::cell::RefCell;

use anyhow::Result;
use kernels::{Backend, Dtype, Gradient, Tensor};

use crate::Collectives;

/// The number of elements that each rank sums in one round, with fixed buffers.
const FIXED_PART: usize = 1 << 18;
/// The number of elements that all ranks together sum in one round, with temporary buffers.
const TEMPORARY_ROUND: usize = 1 << 22;

/// Returns a length that fills a whole round of either form.
pub(super) fn longest_round(group: &dyn Collectives) -> usize {
    TEMPORARY_ROUND.max(group.size() * FIXED_PART)
}

/// Suits shared memory, where a buffer is never freed. `shard` keeps this rank's buffer of sums between calls.
///
/// No rank overwrites its sums too soon. It first waits for the next round's reduce-scatter, which the others post
/// only after they have read this round's all-gather.
pub(super) fn with_fixed_buffers(
    group: &dyn Collectives,
    device: &dyn Backend,
    shard: &RefCell<Option<Tensor>>,
    tensor: &Tensor,
) -> Result<()> {
    let sums = shard.take().map_or_else(|| group.allocate_shard(FIXED_PART, Dtype::F32), Ok)?;
    let round = group.size() * FIXED_PART;
    for piece in pieces(tensor, round) {
        let unreduced = group.allocate_unsharded_grad(round)?;
        device.copy(&piece, &unreduced.col_range(0..piece.len()))?;
        // In the last round, the parts shrink to what holds the piece.
        let part = piece.len().div_ceil(group.size());
        group
            .reduce_scatter(unreduced, Gradient { tensor: sums.col_range(0..part), accumulate: false })?
            .wait()?;
        let all_sums = group.all_gather(&sums)?.wait()?;
        for (rank, to) in pieces(&piece, part).enumerate() {
            let from = rank * FIXED_PART;
            device.copy(&all_sums.col_range(from..from + to.len()), &to)?;
        }
    }
    shard.replace(Some(sums));
    Ok(())
}

/// Suits MPI, where buffers come from the device and go back to it.
pub(super) fn with_temporary_buffers(
    group: &dyn Collectives,
    device: &dyn Backend,
    tensor: &Tensor,
) -> Result<()> {
    for piece in pieces(tensor, TEMPORARY_ROUND) {
        let part = piece.len().div_ceil(group.size());
        let padded = group.allocate_unsharded_grad(group.size() * part)?;
        let sums = group.allocate_shard(part, Dtype::F32)?;
        device.copy(&piece, &padded.col_range(0..piece.len()))?;
        group.reduce_scatter(padded, Gradient { tensor: sums.clone(), accumulate: false })?.wait()?;
        device.copy(&group.all_gather(&sums)?.wait()?.col_range(0..piece.len()), &piece)?;
    }
    Ok(())
}

/// Splits a vector into pieces of `len` elements, of which the last may be shorter.
fn pieces(vector: &Tensor, len: usize) -> impl Iterator<Item = Tensor> {
    (0..vector.len()).step_by(len).map(move |start| vector.col_range(start..vector.len().min(start + len)))
}
