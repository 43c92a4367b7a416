//! The forward pass for one query in each sequence, as in generation.
//!
//! Reading the keys and values is all of its cost, so it needs no tensor cores. It takes two launches for any batch and
//! compiles nothing for a length. Splitting the keys, as Flash-Decoding does, gives a small batch many blocks.

use anyhow::Result;
use kernels::{Attention, AttentionParams, Dtype, KeyRanges, Qkv};

use crate::launch::{Argument, Grid, group_len, launch};
use crate::queue::Queue;

/// A block takes this many keys, with a thread for each.
const SPLIT: usize = 128;

pub(super) fn forward(queue: &dyn Queue, op: Attention, keys: &KeyRanges) -> Result<()> {
    let Attention { params, qkv: Qkv { q, k, v }, out, lse } = op;
    let AttentionParams { heads, kv_heads, head_dim, scale, softcap, window, .. } = params;
    let window = window.unwrap_or(usize::MAX).min(k.rows());
    let visible = || keys.ranges().iter().map(|range| range.len().min(window));
    let (rows, splits) = (lse.len(), visible().max().unwrap_or(0).div_ceil(SPLIT));
    let split_out = &queue.allocate(rows * splits, head_dim, Dtype::F32)?;
    let split_lse = &queue.allocate(rows, splits, Dtype::F32)?;

    let n = group_len(head_dim, &[Some(q), Some(k)]);
    let grid = Grid { blocks: [rows, splits, 1], ..Grid::of_blocks(rows, SPLIT) };
    let [k, v] = [k, v].map(|cache| Argument::moving(cache, visible().sum::<usize>() * cache.cols()));
    launch!(
        queue,
        attend_to_split { n, q, softcap.is_some() }[grid](
            q,
            k,
            v,
            keys.on_device(),
            window,
            heads,
            kv_heads,
            head_dim,
            scale,
            softcap,
            split_out,
            split_lse
        )
    )?;
    launch!(
        queue,
        merge_splits { out }[Grid::of_threads(out.len())](
            split_out, split_lse, rows, splits, head_dim, out, lse
        )
    )
}
