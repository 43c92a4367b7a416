//! Attention for what cuDNN does not take, such as fp32, soft caps or heads of 512: cuBLASLt's GEMMs over tiles of scores.
//!
//! Each GEMM is a batch over the KV heads. For that the queries are regrouped as [KV head, token, query head of that KV
//! head], which also lets a GEMM sum the gradients of the heads that share a key.

use std::ops::Range;

use anyhow::Result;
use kernels::{Attention, AttentionParams, Dtype, Matmul, Qkv, Tensor};

use super::attention::key_bounds;
use super::matmul;
use crate::attention::{KEY_ALIGNMENT, for_each_tile};
use crate::cublas::{Batch, Gemm};
use crate::launch::{Argument, Grid, WARP, group_len, launch};
use crate::queue::Queue;

pub(super) fn forward(queue: &dyn Queue, Attention { params, qkv, out, lse }: Attention) -> Result<()> {
    let q = regrouped(queue, params, &qkv.q)?;
    let grouped_out = grouped_destination(queue, params, out)?;
    Tile::for_each(queue, params, |tile| {
        let scores = tile.dot_products(&q, &qkv.k, params.scale)?;
        let probabilities = &queue.allocate_like(&scores, out.dtype())?;
        launch!(
            queue,
            tile_softmax { out, params.softcap.is_some() }[tile.grid()](
                tile.argument(),
                params.dropout,
                params.softcap,
                &scores,
                probabilities,
                tile.part_of(lse)
            )
        )?;
        tile.sum_over_keys(probabilities, &qkv.v, 1.0, &grouped_out)
    })?;
    ungroup(queue, params, &grouped_out, out)
}

pub(super) fn backward(queue: &dyn Queue, op: Attention, d_out: &Tensor, d_qkv: &Qkv) -> Result<()> {
    let Attention { params, qkv, lse, .. } = op;
    let (q, d_out) = (regrouped(queue, params, &qkv.q)?, regrouped(queue, params, d_out)?);
    let d_q = grouped_destination(queue, params, &d_qkv.q)?;
    // Several tiles add to a key's gradients, so those are summed in fp32.
    let zeros = || queue.zeros(qkv.k.rows(), qkv.k.cols(), Dtype::F32);
    let (d_k, d_v) = (zeros()?, zeros()?);
    Tile::for_each(queue, params, |tile| {
        let scores = &tile.dot_products(&q, &qkv.k, params.scale)?;
        let d_probabilities = &tile.dot_products(&d_out, &qkv.v, 1.0)?;
        let probabilities = &queue.allocate_like(scores, q.dtype())?;
        let d_scores = &queue.allocate_like(scores, q.dtype())?;
        launch!(
            queue,
            tile_softmax_backward { d_scores, params.softcap.is_some() }[tile.grid()](
                tile.argument(),
                params.dropout,
                params.softcap,
                scores,
                d_probabilities,
                tile.part_of(lse),
                probabilities,
                d_scores
            )
        )?;
        tile.add_over_queries(probabilities, &d_out, 1.0, &d_v)?;
        tile.add_over_queries(d_scores, &q, params.scale, &d_k)?;
        tile.sum_over_keys(d_scores, &qkv.k, params.scale, &d_q)
    })?;
    queue.copy(&d_k, &d_qkv.k)?;
    queue.copy(&d_v, &d_qkv.v)?;
    ungroup(queue, params, &d_q, &d_qkv.q)
}

/// Returns `x`, [tokens, heads · head_dim], as [KV heads · tokens · group, head_dim].
fn regrouped(queue: &dyn Queue, params: AttentionParams, x: &Tensor) -> Result<Tensor> {
    let grouped = grouped_destination(queue, params, x)?;
    swap_axes(queue, x, &grouped, (x.rows(), params.kv_heads)).map(|()| grouped)
}

/// Returns where the regrouped form of `x` goes. With one KV head, that is `x` itself.
fn grouped_destination(queue: &dyn Queue, params: AttentionParams, x: &Tensor) -> Result<Tensor> {
    let grouped = if params.kv_heads == 1 { x.clone() } else { queue.allocate_like(x, x.dtype())? };
    Ok(grouped.reshape(x.rows() * params.heads, params.head_dim))
}

fn ungroup(queue: &dyn Queue, params: AttentionParams, grouped: &Tensor, out: &Tensor) -> Result<()> {
    swap_axes(queue, grouped, out, (params.kv_heads, out.rows()))
}

fn swap_axes(queue: &dyn Queue, x: &Tensor, out: &Tensor, (outer, inner): (usize, usize)) -> Result<()> {
    if x.address() == out.address() {
        return Ok(());
    }
    let cols = x.len() / (outer * inner);
    let n = group_len(cols, &[Some(x), Some(out)]);
    launch!(queue, swap_axes { n, x }[Grid::of_threads(x.len() / n)](x, out, outer, inner, cols))
}

/// The scores of these queries and keys, [KV heads · queries · group, keys rounded up].
struct Tile<'a> {
    queue: &'a dyn Queue,
    params: AttentionParams<'a>,
    queries: Range<usize>,
    keys: Range<usize>,
}

/// The first matrix of a batch over the KV heads, with the elements from it to the next.
type Matrices = (Tensor, usize);

impl<'a> Tile<'a> {
    fn for_each(
        queue: &'a dyn Queue,
        params: AttentionParams<'a>,
        work: impl Fn(Self) -> Result<()>,
    ) -> Result<()> {
        for_each_tile(queue, params, |(queries, keys)| work(Self { queue, params, queries, keys }))
    }

    /// Returns scale · by_query · by_keyᵀ in fp32.
    fn dot_products(&self, by_query: &Tensor, by_key: &Tensor, scale: f32) -> Result<Tensor> {
        let scores =
            self.queue.allocate(self.queries.len() * self.params.heads, self.stride(), Dtype::F32)?;
        let operands = [self.of_queries(by_query), self.of_keys(by_key), self.of_scores(&scores)];
        self.gemm(&operands, |op| Matmul { transpose_b: true, scale, ..op }).map(|()| scores)
    }

    /// out = scale · weights · by_key
    fn sum_over_keys(&self, weights: &Tensor, by_key: &Tensor, scale: f32, out: &Tensor) -> Result<()> {
        let operands = [self.of_scores(weights), self.of_keys(by_key), self.of_queries(out)];
        self.gemm(&operands, |op| Matmul { scale, ..op })
    }

    /// sums += scale · weightsᵀ · by_query
    fn add_over_queries(&self, weights: &Tensor, by_query: &Tensor, scale: f32, sums: &Tensor) -> Result<()> {
        let operands = [self.of_scores(weights), self.of_queries(by_query), self.of_keys(sums)];
        self.gemm(&operands, |op| Matmul { transpose_a: true, scale, addend: Some(op.out), ..op })
    }

    fn gemm(&self, operands: &[Matrices; 3], adjust: impl Fn(Matmul) -> Matmul) -> Result<()> {
        let &[(ref a, a_step), (ref b, b_step), (ref out, out_step)] = operands;
        let batch = Batch { count: self.params.kv_heads, a_step, b_step, out_step };
        matmul::gemm(self.queue, Gemm { op: adjust(Matmul::new(a, b, out)), batch })
    }

    fn of_queries(&self, grouped: &Tensor) -> Matrices {
        let group = self.params.heads / self.params.kv_heads;
        let rows = self.queries.start * group..self.queries.end * group;
        (grouped.row_range(rows), grouped.len() / self.params.kv_heads)
    }

    fn of_keys(&self, by_key: &Tensor) -> Matrices {
        (by_key.row_range(self.keys.clone()).col_range(0..self.params.head_dim), self.params.head_dim)
    }

    fn of_scores(&self, scores: &Tensor) -> Matrices {
        let rows = scores.rows() / self.params.kv_heads;
        (scores.row_range(0..rows).col_range(0..self.keys.len()), rows * scores.cols())
    }

    fn stride(&self) -> usize {
        self.keys.len().next_multiple_of(KEY_ALIGNMENT)
    }

    fn grid(&self) -> Grid {
        Grid::of_threads(self.queries.len() * self.params.heads * WARP)
    }

    fn part_of(&self, lse: &Tensor) -> Argument {
        Argument::moving(lse, self.queries.len() * self.params.heads)
    }

    /// Makes the kernels' `Tile`, whose pointers are two fields each here.
    fn argument(&self) -> Argument {
        let AttentionParams { sequences, heads, kv_heads, window, .. } = self.params;
        let starts = sequences.starts_on_device().address();
        let (key_bounds, bounds_stride) = key_bounds(self.params, 0..sequences.count());
        let window = window.unwrap_or(usize::MAX).min(self.keys.end);
        let (queries, first_key) = (&self.queries, self.keys.start);
        let fields = [
            starts,
            starts >> 32,
            key_bounds.address(),
            key_bounds.address() >> 32,
            bounds_stride,
            sequences.count(),
            queries.start,
            queries.len(),
            first_key,
            self.stride(),
            heads,
            kv_heads,
            window,
        ];
        Argument::of_fields(&fields.map(|field| field as u32))
    }
}
