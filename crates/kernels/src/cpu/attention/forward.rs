//! Attention's forward pass, O = dropout(softmax(scale · Q Kᵀ)) V, a strip of queries at a time.

use std::ops::Range;

use anyhow::Result;

use super::tasks::Task;
use super::{AttentionKernel, key_blocks, mask_keys, score_scratch};
use crate::Dtype;
use crate::cpu::elementwise::RawDropout;
use crate::cpu::matmul::{Operand, Output, Panels, TILE_ROWS};
use crate::cpu::raw_row::mask_factors;
use crate::cpu::simd::{MAX_LANES, Vector, prefetch, vectorised};
use crate::cpu::threads::{chunks, scratch};
use crate::host::RawMatrix;

/// The rows that are scored at once. They are few, so that little above the diagonal is computed and the scores stay
/// in L1.
const STRIP: usize = 2 * TILE_ROWS;

/// One head of one query. A strip holds all heads of the group in turn, so a single query shares a tile among them.
struct Row {
    token: usize,
    head: usize,
    position: usize,
    /// The largest scaled score, and the softmax's denominator without it.
    shift: f32,
    total: f32,
}

/// A strip's matrices have a row per [`Row`], and a column per key from `first_key` to a vector's end.
struct Strip {
    first_key: usize,
    scores: RawMatrix,
    /// The softmax's numerators.
    weights: RawMatrix,
}

impl AttentionKernel {
    pub(super) fn forward(&self, task: &Task) -> Result<()> {
        let (gemm, len, [_, k, v]) = (self.gemm, task.keys.len(), self.qkv);
        let pack_keys = |keys: &Range<usize>| {
            gemm.pack_right(Operand::rows_of(task.key_rows(self.head(k, task.key_head), keys)))
        };
        let pack_values = |keys: &Range<usize>| {
            gemm.pack_right(Operand::columns_of(task.key_rows(self.head(v, task.key_head), keys)))
        };
        let row_count = task.queries.len() * self.group;
        // A single strip, as in decoding, packs each block when it needs it, and so finds it in the cache.
        let all_keys = (row_count > STRIP).then(|| pack_keys(&task.keys)).transpose()?;
        let all_values = (row_count > STRIP).then(|| pack_values(&task.keys)).transpose()?;
        let scores = score_scratch(STRIP, len, Dtype::F32)?;
        // Weights in fp32 replace their scores.
        let weights = if gemm.dtype() == Dtype::F32 {
            scores.clone()
        } else {
            score_scratch(STRIP, len, gemm.dtype())?
        };
        let (q, sums) =
            (gemm.left_scratch(STRIP, self.head_dim)?, scratch(STRIP, self.head_dim, Dtype::F32)?);

        for indices in chunks(0..row_count, STRIP) {
            let mut rows: Vec<Row> = indices.map(|index| self.row(task, index)).collect();
            let keys = self.first_panel_key(rows[0].position)..rows[rows.len() - 1].position + 1;
            let [q, sums] = [&q, &sums].map(|buffer| RawMatrix::of(buffer).with_rows(0..rows.len()));
            let [scores, weights] = [&scores, &weights].map(|buffer| {
                RawMatrix::of(buffer).part(0..rows.len(), 0..keys.len().next_multiple_of(MAX_LANES))
            });
            let strip = Strip { first_key: keys.start, scores, weights };

            vectorised!(self.isa, V => self.gather_queries::<V>(&rows, q));
            for block in key_blocks(keys.clone()) {
                let packed: Panels;
                let panels = match &all_keys {
                    Some(all) => all.starting_at(block.start - task.keys.start, 0),
                    None => {
                        packed = pack_keys(&block)?;
                        packed.view()
                    }
                };
                let cols = block.start - keys.start..(block.end - keys.start).next_multiple_of(MAX_LANES);
                gemm.multiply(
                    q.with_cols(0..self.head_dim),
                    panels,
                    None,
                    Output::unscaled(scores.with_cols(cols)),
                );
            }
            vectorised!(self.isa, V => if weights.dtype == Dtype::Bf16 {
                self.exponentiate::<V, true>(&strip, &mut rows);
            } else {
                self.exponentiate::<V, false>(&strip, &mut rows);
            });
            for block in key_blocks(keys.clone()) {
                let packed: Panels;
                let panels = match &all_values {
                    Some(all) => all.starting_at(0, block.start - task.keys.start),
                    None => {
                        packed = pack_values(&block)?;
                        packed.view()
                    }
                };
                let weights = weights.with_cols(block.start - keys.start..block.end - keys.start);
                gemm.multiply(
                    weights,
                    panels,
                    (block.start > keys.start).then_some(sums),
                    Output::unscaled(sums),
                );
            }
            vectorised!(self.isa, V => self.write_outputs::<V>(&rows, sums));
        }
        Ok(())
    }

    fn row(&self, task: &Task, index: usize) -> Row {
        let (position, head) =
            (task.queries.start + index / self.group, task.key_head * self.group + index % self.group);
        Row { token: task.token(position), head, position, shift: 0.0, total: 0.0 }
    }

    /// Copies each row's query to `to`, followed by zeros up to a vector's end.
    #[inline(always)]
    fn gather_queries<V: Vector>(&self, rows: &[Row], to: RawMatrix) {
        let tokens_ahead = rows.len().div_ceil(self.group);
        for (index, row) in rows.iter().enumerate() {
            let (q, out) = (self.head(self.qkv[0], row.head), self.head(self.out, row.head));
            let (from, to) = (q.raw_row(row.token), to.raw_row(index));
            for col in from.columns::<V>() {
                // Rows lie too far apart for the hardware prefetcher.
                prefetch(q.pointer(row.token + tokens_ahead, col));
                prefetch(out.pointer(row.token, col));
                to.store(col, from.load::<V>(col));
            }
        }
    }

    /// Writes the strip's weights, and each row's shift and total.
    #[inline(always)]
    fn exponentiate<V: Vector, const BF16: bool>(&self, strip: &Strip, rows: &mut [Row]) {
        // Each pass covers all rows, because their reductions are independent and so overlap.
        let lowest = V::splat(f32::NEG_INFINITY);
        for (index, row) in rows.iter_mut().enumerate() {
            let (scores, visible) = (strip.scores.raw_row(index).typed(false), self.visible(row.position));
            if let Some(cap) = self.cap {
                for col in scores.columns::<V>() {
                    scores.store(col, (scores.load::<V>(col) * V::splat(1.0 / cap)).tanh() * V::splat(cap));
                }
            }
            let (start, end) = (visible.start - strip.first_key, visible.end - strip.first_key);
            for col in
                (0..start).step_by(V::LANES).chain((end - end % V::LANES..scores.len()).step_by(V::LANES))
            {
                scores.store(col, mask_keys(scores.load(col), col, &(start..end), lowest));
            }
            let mut largest = lowest;
            for scores in strip.scores.row::<f32>(index).chunks_exact(V::LANES) {
                largest = largest.max(V::from_slice(scores));
            }
            row.shift = largest.largest() * self.scale;
        }
        for (index, row) in rows.iter_mut().enumerate() {
            let (scale, shift, mut sum) = (V::splat(self.scale), V::splat(-row.shift), V::zero());
            let (scores, weights) =
                (strip.scores.raw_row(index).typed(false), strip.weights.raw_row(index).typed(BF16));
            let mask = RawDropout::mask(self.dropout, row.token, row.head);
            for vector in 0..scores.len() / V::LANES {
                let col = vector * V::LANES;
                let weight = scores.load::<V>(col).mul_add(scale, shift).exp();
                sum = sum + weight;
                let kept = if let Some(mask) = mask {
                    weight * mask_factors(mask, strip.first_key + col)
                } else {
                    weight
                };
                weights.store(col, kept);
            }
            row.total = sum.sum();
        }
    }

    /// Divides each row's sums by its total, and writes them and the log-sum-exp.
    #[inline(always)]
    fn write_outputs<V: Vector>(&self, rows: &[Row], sums: RawMatrix) {
        for (index, row) in rows.iter().enumerate() {
            let (sums, out) =
                (sums.raw_row(index).typed(false), self.head(self.out, row.head).raw_row(row.token));
            for col in out.columns::<V>() {
                out.store(col, sums.load::<V>(col) * V::splat(1.0 / row.total));
            }
            // Other threads write the other heads of this row.
            self.lse.with_cols(row.head..row.head + 1).row_mut::<f32>(row.token)[0] =
                row.shift + row.total.ln();
        }
    }
}
