//! The gradient of a table with a row for each token, reduced a piece at a time, so that no rank holds it whole.
//!
//! A table's shards are whole rows. A piece is the same rows of every shard, so each piece is an ordinary
//! reduce-scatter. One is in flight while the next is written.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use comm::Pending;
use kernels::{Dtype, Gradient};

use crate::layout::FlatParam;
use crate::sharded::ShardedParams;

/// A piece has about this many elements, within the bounds below.
const PIECE_ELEMENTS: usize = 1 << 22;
/// Each piece costs a collective's latency.
const MAX_PIECES: usize = 16;
/// Each shard's rows of a piece are written by a GEMM of their own, which should not be thin.
const MIN_ROWS: usize = 64;

/// Writes the gradient of some of a table's rows. The tensor is flat.
type WriteRows<'a> = &'a mut dyn FnMut(Range<usize>, Gradient) -> Result<()>;

pub struct TableGradients<'a> {
    params: &'a ShardedParams,
    /// Whether an earlier micro-batch has written the gradients.
    accumulate: bool,
    /// The tables that this pass has written, by parameter index.
    written: RefCell<BTreeSet<usize>>,
}

impl ShardedParams {
    /// A head writes its gradient once for each chunk of logits, and each time costs a reduction. That is too slow
    /// between GPUs, which in bf16 hold a head's gradient whole, at half the size.
    pub(crate) fn is_reduced_in_pieces(&self, flat: &FlatParam) -> bool {
        let is_fp32 = self.mesh.shards.gradient_dtype() == Dtype::F32;
        flat.trainable && self.layout.shards > 1 && flat.table.is_some_and(|table| !table.is_head || is_fp32)
    }
}

impl<'a> TableGradients<'a> {
    pub(crate) fn new(params: &'a ShardedParams, accumulate: bool) -> Self {
        Self { params, accumulate, written: RefCell::default() }
    }

    pub fn is_over_network(&self) -> bool {
        self.params.mesh.shards.is_over_network()
    }

    /// Returns the largest `count` of the ranks that reduce together. The host waits for them.
    pub fn largest(&self, count: usize) -> Result<usize> {
        let counts = self.params.mesh.shards.all_gather_u64(&[count as u64])?.concat();
        Ok(counts.into_iter().fold(0, u64::max) as usize)
    }

    /// Adds to the gradient of a trainable table that the pass gives none. `write` is called for each of its rows once.
    /// All ranks call this equally often, and at least once in a pass.
    pub fn add(&self, parameter: usize, write: WriteRows) -> Result<()> {
        let ShardedParams { layout, mesh, shards, .. } = self.params;
        let index = layout.flats.iter().position(|flat| flat.slots[0].parameter == parameter);
        let index = index.expect("a table is a flat parameter of its own");
        let (flat, training) = (&layout.flats[index], shards[index].training.as_ref());
        let (table, training) =
            flat.table.zip(training).expect("only a trainable table is reduced in pieces");
        let is_first = self.written.borrow_mut().insert(parameter);
        let cols = table.cols;
        let (rows, shard_rows) = (flat.slots[0].range.len() / cols, flat.shard_len / cols);
        let pieces = (rows * cols / PIECE_ELEMENTS).clamp(2, MAX_PIECES);
        let piece_rows = shard_rows.div_ceil(pieces).max(MIN_ROWS).next_multiple_of(table.aligned_rows());

        let mut in_flight = Pending::ready(());
        for first in (0..shard_rows).step_by(piece_rows) {
            let count = piece_rows.min(shard_rows - first);
            let unreduced = mesh.shards.allocate_unsharded_grad(layout.shards * count * cols)?;
            for shard in 0..layout.shards {
                let start = shard * shard_rows + first;
                // The last shards end in padding.
                let own = start..rows.min(start + count);
                if !own.is_empty() {
                    let tensor =
                        unreduced.col_range(shard * count * cols..(shard * count + own.len()) * cols);
                    write(own, Gradient { tensor, accumulate: false })?;
                }
            }
            let tensor = training.gradient.col_range(first * cols..(first + count) * cols);
            let shard = Gradient { tensor, accumulate: self.accumulate || !is_first };
            let started = mesh.shards.reduce_scatter(unreduced, shard)?;
            std::mem::replace(&mut in_flight, started).wait()?;
        }
        in_flight.wait()
    }
}
