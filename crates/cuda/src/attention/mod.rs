//! Attention runs on cuDNN's fused kernels where they apply, and otherwise on our fallback kernels.

mod descriptor;
mod fused;
mod graph;
mod plans;

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use kernels::{Attention, AttentionParams, Dtype, Qkv, Tensor};

pub(crate) use descriptor::Target;
pub use fused::AttentionShape;
pub(crate) use fused::Plans;
use graph::Role;
pub(crate) use plans::{CudnnAttention, CudnnCall};

use crate::launch::{Argument, GROUP, WARP, launch};
use crate::queue::Queue;

/// A plan takes about a second to compile, so counts and lengths are rounded up to powers of two, from these.
const MIN_SLOTS: usize = 4;
const MIN_LENGTH: usize = 128;
/// Where scratch is padded, one call takes no more slots than make this many positions.
const MAX_PADDED_POSITIONS: usize = 1 << 14;
/// Scratch has room for a last tile of this many tokens that overhangs the batch.
const TILE: usize = 128;
/// The first version of cuDNN that NVIDIA supports with empty slots.
const EMPTY_SLOTS_SINCE: usize = 92500;
/// The largest `head_dim` that the fallback kernels take.
pub const MAX_HEAD_DIM: usize = WARP * GROUP;

impl AttentionShape {
    /// This is the rule of cuDNN's front end. The kernels of sm_8x and sm_12x, and heads that 16 does not divide, go
    /// wrong with a packed log-sum-exp, though cuDNN plans them without complaint.
    pub fn needs_padding(capability: usize, head_dim: usize) -> bool {
        !(90..120).contains(&capability) || !head_dim.is_multiple_of(16)
    }

    fn of(attention: AttentionParams, capability: usize) -> Self {
        let AttentionParams { sequences, heads, kv_heads, head_dim, scale, window, dropout } = attention;
        let longest = sequences.ranges().map(|sequence| sequence.len()).max().unwrap_or(0);
        let length = longest.next_power_of_two().max(MIN_LENGTH);
        let padded = Self::needs_padding(capability, head_dim);
        let slots = (sequences.starts().len() - 1).next_power_of_two().max(MIN_SLOTS);
        let slots = if padded { slots.min(MAX_PADDED_POSITIONS.div_ceil(length)) } else { slots };
        let window = window.filter(|&window| window < length);
        let dropout = dropout.map(|dropout| dropout.rate);
        Self { slots, length, heads, kv_heads, head_dim, scale, window, dropout, padded }
    }

    /// Splits `count` sequences into calls. Unless slots `may_be_empty`, the last few go into calls with fewer slots.
    fn calls(self, count: usize, may_be_empty: bool) -> impl Iterator<Item = (Range<usize>, Self)> {
        let mut first = 0;
        std::iter::from_fn(move || {
            let left = (count - first).checked_ilog2()?;
            let slots = if may_be_empty { self.slots } else { self.slots.min(1 << left) };
            let sequences = first..count.min(first + slots);
            first = sequences.end;
            Some((sequences, Self { slots, ..self }))
        })
    }

    /// Checks the limits that cuDNN's front end enforces and its planner may not.
    fn ensure_supported(self, capability: usize, version: usize) -> Result<()> {
        let (head_dim, max_head_dim) = (self.head_dim, if capability / 10 == 9 { 256 } else { 128 });
        ensure!(
            head_dim.is_multiple_of(8) && head_dim <= max_head_dim,
            "it takes no heads of size {head_dim}"
        );
        if !(90..120).contains(&capability) && version < 91801 {
            bail!("packed rows on sm_{capability} need cuDNN 9.18.1 or later");
        }
        Ok(())
    }
}

/// `d_out` and `d_qkv`, which only the backward pass has.
type Gradients<'a> = Option<(&'a Tensor, &'a Qkv)>;

/// Runs the backward pass if there are `gradients`, and else the forward pass.
pub(crate) fn attention(queue: &dyn Queue, op: Attention, gradients: Gradients) -> Result<()> {
    let Some(version) = queue.cudnn_version() else { return fallback_attention(queue, op, gradients) };
    match plan_calls(queue, op, version) {
        Ok(calls) => calls.into_iter().try_for_each(|call| run_cudnn(queue, op, gradients, call)),
        Err(reason) => {
            queue.warn(format!("attention runs on a slow fallback kernel, not cuDNN's: {reason:#}"));
            fallback_attention(queue, op, gradients)
        }
    }
}

/// Returns the sequences and the shape of each call of cuDNN, or the reason why it cannot run them.
fn plan_calls(
    queue: &dyn Queue,
    op: Attention,
    version: usize,
) -> Result<Vec<(Range<usize>, AttentionShape)>> {
    ensure!(op.out.dtype() == Dtype::Bf16, "it needs --bf16");
    let capability = queue.architecture().capability;
    let shape = AttentionShape::of(op.params, capability);
    shape.ensure_supported(capability, version)?;
    let calls: Vec<_> = shape.calls(op.params.sequences.count(), version >= EMPTY_SLOTS_SINCE).collect();
    calls.iter().try_for_each(|&(_, shape)| queue.plan_attention(shape))?;
    Ok(calls)
}

fn run_cudnn(
    queue: &dyn Queue,
    op: Attention,
    gradients: Gradients,
    (chosen, shape): (Range<usize>, AttentionShape),
) -> Result<()> {
    let Attention { params: attention, qkv, out, lse } = op;
    let AttentionShape { slots, length, heads, kv_heads, head_dim, padded, .. } = shape;
    let sequences = attention.sequences;
    let bytes = |bytes: usize| queue.allocate(1, bytes.div_ceil(4), Dtype::U32);
    let (lengths, seed, rng_offset) = (&bytes(4 * slots)?, &bytes(8)?, &bytes(8)?);
    let offsets = || bytes(8 * (slots + 1));
    let (q_offsets, kv_offsets, lse_offsets) = (&offsets()?, &offsets()?, &offsets()?);
    let padded_lse = padded.then(|| queue.allocate(slots * heads, length, Dtype::F32)).transpose()?;
    let mut given = vec![
        (Role::Q, &qkv.q),
        (Role::K, &qkv.k),
        (Role::V, &qkv.v),
        (Role::Out, out),
        (Role::Lse, padded_lse.as_ref().unwrap_or(lse)),
        (Role::Lengths, lengths),
        (Role::QOffsets, q_offsets),
        (Role::KvOffsets, kv_offsets),
        (Role::LseOffsets, lse_offsets),
        (Role::Seed, seed),
        (Role::RngOffset, rng_offset),
    ];
    if let Some((d_out, Qkv { q, k, v })) = gradients {
        given.extend([(Role::DOut, d_out), (Role::DQ, q), (Role::DK, k), (Role::DV, v)]);
    }
    let backward = gradients.is_some();
    let scratch_tokens = if padded { slots * length } else { sequences.tokens() + TILE };
    let filled = chosen.len();
    let starts = &sequences.starts_on_device().col_range(chosen.start..chosen.end + 1);
    let copy_lse = |wanted: bool| {
        let Some(padded) = padded_lse.as_ref().filter(|_| wanted) else { return Ok(()) };
        launch!(queue, copy_lse[padded.len()](starts, filled, slots, heads, length, lse, padded, backward))
    };
    launch!(
        queue,
        describe_slots[slots + 1](
            starts,
            filled,
            slots,
            heads,
            kv_heads,
            head_dim,
            attention.dropout,
            lengths,
            q_offsets,
            kv_offsets,
            lse_offsets,
            seed,
            rng_offset,
        )
    )?;
    copy_lse(backward)?;
    let starts = &sequences.starts()[chosen.start..=chosen.end];
    queue.run_attention(CudnnCall { shape, backward, starts, scratch_tokens, given: &given })?;
    copy_lse(!backward)
}

fn fallback_attention(queue: &dyn Queue, op: Attention, gradients: Gradients) -> Result<()> {
    let Attention { params: attention, qkv: Qkv { q, k, v }, out, lse } = op;
    let AttentionParams { sequences, heads, kv_heads, head_dim, scale, window, dropout } = attention;
    let tokens = sequences.tokens();
    ensure!(head_dim <= MAX_HEAD_DIM, "heads wider than {MAX_HEAD_DIM} cannot run on a GPU");
    let (starts, count) = (sequences.starts_on_device().address(), sequences.starts().len() - 1);
    let fields = [
        starts,
        count,
        tokens,
        heads,
        kv_heads,
        head_dim,
        window.unwrap_or(tokens),
        scale.to_bits() as usize,
    ];
    let shape = Argument::of_words(fields.map(|field| field as u64));
    let by_query = tokens * heads * WARP;
    let by_key = tokens * kv_heads * WARP;
    let Some((d_out, d_qkv)) = gradients else {
        return launch!(queue, attention_forward[by_query](shape, dropout, q, k, v, out, lse));
    };
    let delta = &queue.allocate_like(lse, Dtype::F32)?;
    launch!(
        queue,
        attention_backward_queries[by_query](shape, dropout, q, k, v, out, lse, d_out, delta, &d_qkv.q)
    )?;
    launch!(
        queue,
        attention_backward_keys[by_key](shape, dropout, q, k, v, lse, d_out, delta, &d_qkv.k, &d_qkv.v)
    )
}

#[cfg(test)]
mod tests {
    use kernels::{Reference, Sequences, fold_in};

    use super::*;

    #[test]
    fn ragged_batches_fit_a_few_shapes() {
        for capability in [80, 90] {
            let mut shapes = Vec::new();
            for batch in 0..500 {
                let lengths: Vec<_> =
                    (0..=fold_in(batch, 0) % 32).map(|i| 1 + fold_in(batch, i + 1) as usize % 2048).collect();
                let sequences = &Sequences::new(&Reference::default(), lengths.clone()).unwrap();
                let attention = AttentionParams {
                    sequences,
                    heads: 4,
                    kv_heads: 2,
                    head_dim: 64,
                    scale: 1.0,
                    window: None,
                    dropout: None,
                };
                let shape = AttentionShape::of(attention, capability);
                assert!(lengths.iter().all(|&length| length <= shape.length));
                assert!(if shape.padded {
                    shape.slots * shape.length <= MAX_PADDED_POSITIONS
                } else {
                    lengths.len() <= shape.slots
                });
                for may_be_empty in [false, true] {
                    let calls = || shape.calls(lengths.len(), may_be_empty);
                    assert!(calls().flat_map(|call| call.0).eq(0..lengths.len()));
                    assert!(calls().all(|(chosen, call)| if may_be_empty {
                        call == shape
                    } else {
                        chosen.len() == call.slots
                    }));
                }
                if !shapes.contains(&shape) {
                    shapes.push(shape);
                }
            }
            assert!(shapes.len() <= 12, "{} shapes", shapes.len());
        }
    }
}
