//! Attention runs on cuDNN's fused kernels where they apply, and otherwise on our fallback kernels.

mod descriptor;
mod fused;
mod graph;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use cudarc::cudnn::sys::cudnnHandle_t;
use kernels::{Attention, AttentionParams, Backend, Dtype, Qkv, Tensor};

pub(crate) use descriptor::Target;
pub use fused::AttentionShape;
pub(crate) use fused::Plans;
use graph::Role;

use crate::Gpu;
use crate::api::{Cudnn, Loaded, out_param};
use crate::launch::{Argument, GROUP, WARP, launch};
use crate::stream::Stream;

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

/// Bounds the bytes of scratch that attention takes beside its operands. `width` is heads · head_dim.
pub fn attention_scratch_bytes(tokens: usize, longest: usize, width: usize) -> usize {
    // The backward pass sums three gradients in four bytes an element, for each token or each padded position.
    let positions = (tokens + TILE).max(MAX_PADDED_POSITIONS).max(longest.next_power_of_two());
    12 * width * positions
}

pub(crate) struct CudnnAttention {
    cudnn: &'static Loaded<Cudnn>,
    /// The handle is never destroyed, since that would wait for the GPU.
    handle: cudnnHandle_t,
    /// The plans made so far. An entry is `None` where cuDNN refuses the shape.
    plans: RefCell<Vec<(AttentionShape, Option<Rc<Plans>>)>>,
}

impl CudnnAttention {
    pub(crate) fn new(cudnn: &'static Loaded<Cudnn>, stream: Stream) -> Result<Self> {
        // SAFETY: the first call writes the handle that the second is given.
        let handle = unsafe {
            let handle = out_param(|handle| cudnn.api.cudnnCreate(handle))?;
            cudnn.api.cudnnSetStream(handle, stream.raw.cast()).map(|()| handle)?
        };
        Ok(Self { cudnn, handle, plans: RefCell::default() })
    }
}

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

impl Gpu {
    /// Runs the backward pass if there are `gradients`, and else the forward pass.
    pub(crate) fn attention(&self, op: Attention, gradients: Gradients) -> Result<()> {
        let Some(cudnn_attention) = &self.cudnn_attention else {
            return self.fallback_attention(op, gradients);
        };
        let calls = AttentionShape::of(op.params, self.info.capability)
            .calls(op.params.sequences.count(), cudnn_attention.cudnn.version >= EMPTY_SLOTS_SINCE);
        let planned = |(sequences, shape)| {
            Some((sequences, shape, self.plans(cudnn_attention, shape, op.out.dtype())?))
        };
        match calls.map(planned).collect::<Option<Vec<_>>>() {
            Some(calls) => calls
                .into_iter()
                .try_for_each(|call| self.run_cudnn(op, gradients, cudnn_attention.handle, call)),
            None => self.fallback_attention(op, gradients),
        }
    }

    fn plans(
        &self,
        CudnnAttention { cudnn, handle, plans }: &CudnnAttention,
        shape: AttentionShape,
        dtype: Dtype,
    ) -> Option<Rc<Plans>> {
        let refused = |reason: &str| {
            self.warn(format!("attention runs on a slow fallback kernel, not cuDNN's: {reason}"))
        };
        if dtype != Dtype::Bf16 {
            refused("it needs --bf16");
            return None;
        }
        let mut plans = plans.borrow_mut();
        let index = plans.iter().position(|(known, _)| *known == shape).unwrap_or_else(|| {
            let supported = shape.ensure_supported(self.info.capability, cudnn.version);
            let new = supported.and_then(|()| Plans::new(&cudnn.api, Target::Handle(*handle), shape));
            plans.push((shape, new.inspect_err(|error| refused(&format!("{error:#}"))).ok().map(Rc::new)));
            plans.len() - 1
        });
        plans[index].1.clone()
    }

    fn run_cudnn(
        &self,
        op: Attention,
        gradients: Gradients,
        handle: cudnnHandle_t,
        (chosen, shape, plans): (Range<usize>, AttentionShape, Rc<Plans>),
    ) -> Result<()> {
        let Attention { params: attention, qkv, out, lse } = op;
        let AttentionShape { slots, length, heads, kv_heads, head_dim, padded, .. } = shape;
        let sequences = attention.sequences;
        let bytes = |bytes: usize| self.allocate(1, bytes.div_ceil(4), Dtype::U32);
        let (lengths, seed, rng_offset) = (&bytes(4 * slots)?, &bytes(8)?, &bytes(8)?);
        let offsets = || bytes(8 * (slots + 1));
        let (q_offsets, kv_offsets, lse_offsets) = (&offsets()?, &offsets()?, &offsets()?);
        let padded_lse = padded.then(|| self.allocate(slots * heads, length, Dtype::F32)).transpose()?;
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
        let (graph, backward) =
            if gradients.is_some() { (&plans.backward, true) } else { (&plans.forward, false) };
        let scratch_tokens = if padded { slots * length } else { sequences.tokens() + TILE };
        let filled = chosen.len();
        let starts = &sequences.starts_on_device().col_range(chosen.start..chosen.end + 1);
        let copy_lse = |wanted: bool| {
            let Some(padded) = padded_lse.as_ref().filter(|_| wanted) else { return Ok(()) };
            launch!(self, copy_lse[padded.len()](starts, filled, slots, heads, length, lse, padded, backward))
        };
        launch!(
            self,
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
        graph.run(handle, &given, scratch_tokens, bytes)?;
        copy_lse(!backward)
    }

    fn fallback_attention(&self, op: Attention, gradients: Gradients) -> Result<()> {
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
            return launch!(self, attention_forward[by_query](shape, dropout, q, k, v, out, lse));
        };
        let delta = &self.allocate_like(lse, Dtype::F32)?;
        launch!(
            self,
            attention_backward_queries[by_query](shape, dropout, q, k, v, out, lse, d_out, delta, &d_qkv.q)
        )?;
        launch!(
            self,
            attention_backward_keys[by_key](shape, dropout, q, k, v, lse, d_out, delta, &d_qkv.k, &d_qkv.v)
        )
    }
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
