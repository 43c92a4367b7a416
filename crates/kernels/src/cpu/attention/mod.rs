//! Causal attention over unpadded sequences, tiled as in FlashAttention.
//!
//! A task is one KV head of one sequence, packed once for all the query heads that share it (GQA). Queries go by in
//! strips, each scored against only the keys that it can see, so the full score matrix is never held. The backward pass
//! recomputes the scores, and recovers the softmax from its log-sum-exp.

mod backward;
mod forward;

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::Result;

use super::Cpu;
use super::elementwise::RawDropout;
use super::head_tasks::raw_qkv;
use super::matmul::{Gemm, PANEL_MULTIPLE};
use super::simd::{Isa, MAX_LANES, Vector};
use super::threads::scratch;
use crate::host::RawMatrix;
use crate::{Attention, AttentionBackward, Dtype, Tensor};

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

/// One KV head of one sequence, with the rows of its queries and of its keys.
struct Task {
    queries: Range<usize>,
    keys: Range<usize>,
    key_head: usize,
}

impl Task {
    /// Returns the positions of the queries among the keys.
    fn positions(&self) -> Range<usize> {
        self.keys.len() - self.queries.len()..self.keys.len()
    }

    /// Counts some of those positions from the first query.
    fn among_queries(&self, positions: Range<usize>) -> Range<usize> {
        let first = self.positions().start;
        positions.start - first..positions.end - first
    }
}

pub(super) fn forward(cpu: &Cpu, op: Attention) -> Result<()> {
    let (kernel, tasks) = plan(cpu, op);
    cpu.threads.parallel_for(tasks.len(), &|index| kernel.forward(&tasks[index]))
}

pub(super) fn backward(cpu: &Cpu, op: AttentionBackward) -> Result<()> {
    let (kernel, tasks) = plan(cpu, op.forward);
    let d_out = RawMatrix::of(op.d_out);
    let d_qkv = raw_qkv(op.d_qkv);
    cpu.threads.parallel_for(tasks.len(), &|index| kernel.backward(&tasks[index], d_out, d_qkv))
}

fn plan(cpu: &Cpu, Attention { params, qkv, out, lse }: Attention) -> (AttentionKernel, Vec<Task>) {
    let kernel = AttentionKernel {
        isa: cpu.isa,
        gemm: Gemm::new(cpu.isa, qkv.q.dtype()),
        head_dim: params.head_dim,
        group: params.heads / params.kv_heads,
        scale: params.scale,
        cap: params.softcap.map(|cap| cap / params.scale),
        window: params.window.unwrap_or(usize::MAX),
        dropout: params.dropout.map(RawDropout::of),
        qkv: raw_qkv(qkv),
        out: RawMatrix::of(out),
        lse: RawMatrix::of(lse),
    };
    let heads_of = |(queries, keys): (Range<usize>, Range<usize>)| {
        (0..params.kv_heads).map(move |key_head| Task {
            queries: queries.clone(),
            keys: keys.clone(),
            key_head,
        })
    };
    let mut tasks: Vec<Task> = params.ranges().flat_map(heads_of).collect();
    tasks.sort_by_key(|task| Reverse(task.queries.len() * (task.keys.len() + task.positions().start)));
    (kernel, tasks)
}

/// Allocates scores for `rows` queries against whole panels of `len` keys. Its rows do not compete for cache sets.
fn score_scratch(rows: usize, len: usize, dtype: Dtype) -> Result<Tensor> {
    scratch(rows, len.next_multiple_of(PANEL_MULTIPLE) + 2 * MAX_LANES, dtype)
}

impl AttentionKernel {
    fn head(&self, matrix: RawMatrix, task: &Task, head: usize) -> RawMatrix {
        matrix.part(task.queries.clone(), head * self.head_dim..(head + 1) * self.head_dim)
    }

    fn kv_head(&self, matrix: RawMatrix, task: &Task) -> RawMatrix {
        matrix.part(task.keys.clone(), task.key_head * self.head_dim..(task.key_head + 1) * self.head_dim)
    }

    fn query_heads(&self, task: &Task) -> Range<usize> {
        task.key_head * self.group..(task.key_head + 1) * self.group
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
