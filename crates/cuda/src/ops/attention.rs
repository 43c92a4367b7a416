//! Attention runs on cuDNN's fused kernels where they apply, and otherwise in tiles on cuBLASLt.

use std::ops::Range;

use anyhow::{Result, ensure};
use kernels::{Attention, AttentionParams, Dtype, Qkv, Tensor};

use super::tiled_attention;
use crate::attention::{AttentionShape, CudnnCall, Role, Shapes};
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
    match queue.cudnn_version().map(|version| plan_calls(queue, op, version)) {
        Some(Ok(calls)) => {
            return calls.into_iter().try_for_each(|call| run_cudnn(queue, op, gradients, call));
        }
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

/// An error is the reason why cuDNN cannot run this attention.
fn plan_calls(queue: &dyn Queue, op: Attention, version: usize) -> Result<Vec<Call>> {
    ensure!(op.out.dtype() == Dtype::Bf16, "it needs --bf16");
    let shapes =
        Shapes::new(op.params, queue.expected_sequences(), queue.architecture().capability, version)?;
    let lengths: Vec<_> = op.params.sequences.ranges().map(|sequence| sequence.len()).collect();
    let calls = shapes.calls(&lengths);
    calls.iter().try_for_each(|&(_, shape)| queue.plan_attention(shape))?;
    Ok(calls)
}

fn run_cudnn(queue: &dyn Queue, op: Attention, gradients: Gradients, (chosen, shape): Call) -> Result<()> {
    let Attention { params, qkv, out, lse } = op;
    let AttentionShape { slots, length, heads, padded, .. } = shape;
    let (sequences, backward, filled) = (params.sequences, gradients.is_some(), chosen.len());
    let starts = &sequences.starts_on_device().col_range(chosen.start..chosen.end + 1);
    let described = describe_slots(queue, params, starts, slots)?;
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
    copy_lse(backward)?;
    queue.run_attention(CudnnCall {
        shape,
        backward,
        starts: &sequences.starts()[chosen.start..=chosen.end],
        scratch_tokens: if padded { slots * length } else { sequences.tokens() + TILE },
        given: &given,
    })?;
    copy_lse(!backward)
}

/// What `describe_slots` returns.
const DESCRIBED: [Role; 6] =
    [Role::Lengths, Role::QOffsets, Role::KvOffsets, Role::LseOffsets, Role::Seed, Role::RngOffset];

/// Returns the tables that tell cuDNN of the sequences that `starts` bounds. Both passes of all like layers share them.
fn describe_slots(
    queue: &dyn Queue,
    params: AttentionParams,
    starts: &Tensor,
    slots: usize,
) -> Result<[Tensor; 6]> {
    let AttentionParams { sequences, heads, kv_heads, head_dim, dropout, .. } = params;
    let filled = starts.len() - 1;
    let (site, keys) =
        dropout.map_or((0, 0), |dropout| (dropout.site as usize, dropout.token_keys.address()));
    // Each table is a row with room for slots + 1 numbers of 64 bits, and starts on 16 bytes.
    let split = |tables: &Tensor| std::array::from_fn(|row| tables.row_range(row..row + 1));
    let tables = sequences.derived(
        &[starts.address(), filled, slots, heads, kv_heads, head_dim, site, keys],
        || {
            let tables =
                queue.allocate(DESCRIBED.len(), (2 * (slots + 1)).next_multiple_of(4), Dtype::U32)?;
            let [lengths, q_offsets, kv_offsets, lse_offsets, seed, rng_offset] = &split(&tables);
            launch!(
                queue,
                describe_slots[Grid::of_threads(slots + 1)](
                    starts,
                    filled,
                    slots,
                    heads,
                    kv_heads,
                    head_dim,
                    dropout,
                    lengths,
                    q_offsets,
                    kv_offsets,
                    lse_offsets,
                    seed,
                    rng_offset,
                )
            )?;
            Ok(tables)
        },
    )?;
    Ok(split(&tables))
}
