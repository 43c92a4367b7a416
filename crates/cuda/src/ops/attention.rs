//! Attention runs on cuDNN's fused kernels where they apply, and otherwise in tiles on cuBLASLt. One query for each key
//! range has kernels of its own.

use std::ops::Range;

use anyhow::{Result, ensure};
use kernels::{Attention, AttentionParams, DropoutAdd, Dtype, Qkv, Tensor};

use super::{decode_attention, elementwise, tiled_attention};
use crate::attention::{AttentionShape, CudnnCall, Role, ScratchRows, Shapes, TENSOR_ALIGNMENT};
use crate::launch::{Grid, launch};
use crate::queue::Queue;

/// Scratch has room for a last tile of this many tokens that overhangs the batch.
const TILE: usize = 128;

/// `d_out` and `d_qkv`, which only the backward pass has.
type Gradients<'a> = Option<(&'a Tensor, &'a Qkv)>;
/// The sequences that one call of cuDNN takes, and its shape.
type Call = (Range<usize>, AttentionShape);

/// Runs the backward pass if there are `gradients`, and else the forward pass.
pub(super) fn attention(queue: &dyn Queue, op: Attention, gradients: Gradients) -> Result<()> {
    let AttentionParams { sequences, keys, .. } = op.params;
    if let Some(keys) = keys.filter(|_| gradients.is_none() && sequences.tokens() == sequences.count()) {
        return decode_attention::forward(queue, op, keys);
    }
    match queue.cudnn_version().map(|version| plan_calls(queue, op, version)) {
        Some(Ok(calls)) => return run_calls(queue, op, gradients, &calls),
        Some(Err(reason)) => {
            queue.warn(format!("attention runs on a slower fallback, not on cuDNN: {reason:#}"))
        }
        None => {}
    }
    match gradients {
        None => tiled_attention::forward(queue, op),
        Some((d_out, d_qkv)) => tiled_attention::backward(queue, op, d_out, d_qkv),
    }
}

/// Returns a table with the start and the end of the `chosen` sequences' keys, and the stride from one pair to the next.
pub(super) fn key_bounds(params: AttentionParams, chosen: Range<usize>) -> (Tensor, usize) {
    match params.keys {
        Some(keys) => (keys.on_device().row_range(chosen), 2),
        None => (starts_of(params, chosen), 1),
    }
}

/// Returns the first query of each `chosen` sequence, and then the end of the last.
fn starts_of(params: AttentionParams, chosen: Range<usize>) -> Tensor {
    params.sequences.starts_on_device().col_range(chosen.start..chosen.end + 1)
}

/// An error is the reason why cuDNN cannot run this attention.
fn plan_calls(queue: &dyn Queue, op: Attention, version: usize) -> Result<Vec<Call>> {
    ensure!(op.out.dtype() == Dtype::Bf16, "it needs --bf16");
    let shapes =
        Shapes::new(op.params, queue.expected_sequences(), queue.architecture().capability, version)?;
    let calls = shapes.calls(&Vec::from_iter(op.params.ranges().map(|(_, keys)| keys)));
    calls.iter().try_for_each(|&(_, shape)| queue.plan_attention(shape))?;
    Ok(calls)
}

/// cuDNN needs aligned tensors. A row of the log-sum-exps is 4 · heads bytes, so a range of rows may need a copy.
fn run_calls(queue: &dyn Queue, op: Attention, gradients: Gradients, calls: &[Call]) -> Result<()> {
    let run = |lse: &Tensor| {
        calls.iter().try_for_each(|call| run_cudnn(queue, Attention { lse, ..op }, gradients, call.clone()))
    };
    if op.lse.address().is_multiple_of(TENSOR_ALIGNMENT) {
        return run(op.lse);
    }
    let aligned = queue.allocate(op.lse.rows(), op.lse.cols(), Dtype::F32)?;
    let copy = |x, out| elementwise::dropout_add(queue, DropoutAdd { x, dropout: None, addend: None, out });
    if gradients.is_some() {
        copy(op.lse, &aligned)?;
        return run(&aligned);
    }
    run(&aligned)?;
    copy(&aligned, op.lse)
}

fn run_cudnn(queue: &dyn Queue, op: Attention, gradients: Gradients, (chosen, shape): Call) -> Result<()> {
    let Attention { params, qkv, out, lse } = op;
    let AttentionShape { slots, length, heads, padded, .. } = shape;
    let (backward, filled) = (gradients.is_some(), chosen.len());
    let starts = &starts_of(params, chosen.clone());
    let described = describe_slots(queue, params, chosen.clone(), slots)?;
    let padded_lse = padded.then(|| queue.allocate(slots * heads, length, Dtype::F32)).transpose()?;
    let copy_lse = |wanted: bool| {
        let Some(padded) = padded_lse.as_ref().filter(|_| wanted) else { return Ok(()) };
        launch!(
            queue,
            copy_lse[Grid::of_threads(padded.len())](
                starts, filled, slots, heads, length, lse, padded, backward
            )
        )
    };

    let lse = padded_lse.as_ref().unwrap_or(lse);
    let mut given =
        vec![(Role::Q, &qkv.q), (Role::K, &qkv.k), (Role::V, &qkv.v), (Role::Out, out), (Role::Lse, lse)];
    given.extend(DESCRIBED.into_iter().zip(&described));
    if let Some((d_out, Qkv { q, k, v })) = gradients {
        given.extend([(Role::DOut, d_out), (Role::DQ, q), (Role::DK, k), (Role::DV, v)]);
    }
    let scratch_for = |x: &Tensor| if padded { slots * length } else { x.rows() + TILE };
    copy_lse(backward)?;
    queue.run_attention(CudnnCall {
        shape,
        backward,
        ranges: &Vec::from_iter(params.ranges().skip(chosen.start).take(filled)),
        scratch_rows: ScratchRows { queries: scratch_for(&qkv.q), keys: scratch_for(&qkv.k) },
        given: &given,
    })?;
    copy_lse(!backward)
}

/// What `describe_slots` returns.
const DESCRIBED: [Role; 7] = [
    Role::QLengths,
    Role::KvLengths,
    Role::QOffsets,
    Role::KvOffsets,
    Role::LseOffsets,
    Role::Seed,
    Role::RngOffset,
];

/// Returns the tables that tell cuDNN of the `chosen` sequences. Both passes of all like layers share them.
fn describe_slots(
    queue: &dyn Queue,
    params: AttentionParams,
    chosen: Range<usize>,
    slots: usize,
) -> Result<[Tensor; 7]> {
    let AttentionParams { sequences, keys, heads, kv_heads, head_dim, dropout, .. } = params;
    let (site, token_keys) =
        dropout.map_or((0, 0), |dropout| (dropout.site as usize, dropout.token_keys.address()));
    let mut identity = vec![chosen.start, chosen.end, slots, heads, kv_heads, head_dim, site, token_keys];
    // The same sequences may come again with other key ranges, even at the same address.
    let key_ranges = keys.map_or(&[][..], |keys| &keys.ranges()[chosen.clone()]);
    identity.extend(key_ranges.iter().flat_map(|range| [range.start, range.end]));
    // Each table is a row with room for slots + 1 numbers of 64 bits, and starts on 16 bytes.
    let split = |tables: &Tensor| std::array::from_fn(|row| tables.row_range(row..row + 1));
    let tables = sequences.derived(&identity, || {
        let tables = queue.allocate(DESCRIBED.len(), (2 * (slots + 1)).next_multiple_of(4), Dtype::U32)?;
        let [q_lengths, kv_lengths, q_offsets, kv_offsets, lse_offsets, seed, rng_offset] = &split(&tables);
        let (key_bounds, bounds_stride) = key_bounds(params, chosen.clone());
        launch!(
            queue,
            describe_slots[Grid::of_threads(slots + 1)](
                &starts_of(params, chosen.clone()),
                &key_bounds,
                bounds_stride,
                chosen.len(),
                slots,
                heads,
                kv_heads,
                head_dim,
                dropout,
                q_lengths,
                kv_lengths,
                q_offsets,
                kv_offsets,
                lse_offsets,
                seed,
                rng_offset,
            )
        )?;
        Ok(tables)
    })?;
    Ok(split(&tables))
}
