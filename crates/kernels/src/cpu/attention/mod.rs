//! Causal attention over unpadded sequences, tiled as in FlashAttention.
//!
//! A task is one KV head of one sequence, or a part of that, packed once for all the query heads that share it (GQA).
//! Queries go by in strips, each scored against only the keys that it can see, so the full score matrix is never held.
//! The backward pass recomputes the scores, and recovers the softmax from its log-sum-exp.

mod backward;
mod forward;
mod tasks;

use std::ops::Range;

use anyhow::Result;

use super::Cpu;
use super::elementwise::RawDropout;
use super::matmul::{Gemm, PANEL_MULTIPLE};
use super::simd::{Isa, MAX_LANES, Vector};
use super::threads::scratch;
use crate::host::RawMatrix;
use crate::{Attention, AttentionBackward, Dtype, Tensor};

/// Keys are taken this many at a time, so that they stay in L2. Blocks start at multiples of this in the sequence,
/// so a sum over keys has the same order in any task.
const KEY_BLOCK: usize = 4 * PANEL_MULTIPLE;

/// The operands and settings that all tasks share.
struct AttentionKernel {
    isa: Isa,
    gemm: Gemm,
    head_dim: usize,
    /// The number of query heads for each KV head.
    group: usize,
    scale: f32,
    /// The soft cap of the scores before they are scaled.
    cap: Option<f32>,
    window: usize,
    dropout: Option<RawDropout>,
    qkv: [RawMatrix; 3],
    out: RawMatrix,
    lse: RawMatrix,
}

pub(super) fn forward(cpu: &Cpu, op: Attention) -> Result<()> {
    let kernel = AttentionKernel::new(cpu.isa, op);
    let tasks = kernel.forward_tasks(op.params, cpu.threads.count());
    cpu.threads.parallel_for(tasks.len(), &|index| kernel.forward(&tasks[index]))
}

pub(super) fn backward(cpu: &Cpu, op: AttentionBackward) -> Result<()> {
    let kernel = AttentionKernel::new(cpu.isa, op.forward);
    let tasks = kernel.backward_tasks(op.forward.params, cpu.threads.count());
    let (d_out, d_qkv) = (RawMatrix::of(op.d_out), RawMatrix::of_qkv(op.d_qkv));
    cpu.threads.parallel_for(tasks.len(), &|index| kernel.backward(&tasks[index], d_out, d_qkv))
}

/// Cuts `keys` at each multiple of [`KEY_BLOCK`].
fn key_blocks(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let blocks = keys.start / KEY_BLOCK..keys.end.div_ceil(KEY_BLOCK);
    blocks.map(move |block| keys.start.max(block * KEY_BLOCK)..keys.end.min((block + 1) * KEY_BLOCK))
}

/// Allocates scores for `rows` queries against whole panels of `len` keys. Its rows do not compete for cache sets.
fn score_scratch(rows: usize, len: usize, dtype: Dtype) -> Result<Tensor> {
    scratch(rows, len.next_multiple_of(PANEL_MULTIPLE) + 2 * MAX_LANES, dtype)
}

impl AttentionKernel {
    fn new(isa: Isa, Attention { params, qkv, out, lse }: Attention) -> Self {
        Self {
            isa,
            gemm: Gemm::new(isa, qkv.q.dtype()),
            head_dim: params.head_dim,
            group: params.heads / params.kv_heads,
            scale: params.scale,
            cap: params.softcap.map(|cap| cap / params.scale),
            window: params.window.unwrap_or(usize::MAX),
            dropout: params.dropout.map(RawDropout::of),
            qkv: RawMatrix::of_qkv(qkv),
            out: RawMatrix::of(out),
            lse: RawMatrix::of(lse),
        }
    }

    /// Returns the columns of one query head or KV head.
    #[inline(always)]
    fn head(&self, matrix: RawMatrix, head: usize) -> RawMatrix {
        matrix.with_cols(head * self.head_dim..(head + 1) * self.head_dim)
    }

    /// Returns the keys that `query` sees.
    #[inline(always)]
    fn visible(&self, query: usize) -> Range<usize> {
        (query + 1).saturating_sub(self.window)..query + 1
    }

    /// Returns the start of the panel that holds the first key that `query` sees.
    fn first_panel_key(&self, query: usize) -> usize {
        self.visible(query).start / PANEL_MULTIPLE * PANEL_MULTIPLE
    }
}

/// Keeps `value` in the lanes whose keys, counted from `first_key`, are `visible`, and puts `hidden` in the others.
#[inline(always)]
fn mask_keys<V: Vector>(value: V, first_key: usize, visible: &Range<usize>, hidden: V) -> V {
    let (keys, start, end) = (V::iota(first_key), visible.start as i32 as f32, visible.end as i32 as f32);
    V::splat(start).select_gt(keys, hidden, V::splat(end).select_gt(keys, value, hidden))
}
