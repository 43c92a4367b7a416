//! Attention's forward pass, O = dropout(softmax(scale · Q Kᵀ)) V, a strip of queries at a time.

use std::ops::Range;

use anyhow::Result;

use super::{AttentionKernel, Task, mask_keys, score_scratch};
use crate::Dtype;
use crate::cpu::elementwise::RawDropout;
use crate::cpu::head_tasks::chunks;
use crate::cpu::matmul::{Operand, Output, TILE_ROWS};
use crate::cpu::raw_row::mask_factors;
use crate::cpu::simd::{MAX_LANES, Vector, vectorised};
use crate::cpu::threads::scratch;
use crate::host::RawMatrix;

/// The number of queries scored at once. It is small, so that little above the diagonal is computed and the scores stay
/// in L1.
const STRIP: usize = 2 * TILE_ROWS;

/// A strip of queries. Its matrices have a row per query, and a column per key from `first_key` to a vector's end.
struct Strip {
    /// The row of the first query.
    first_token: usize,
    head: usize,
    queries: Range<usize>,
    first_key: usize,
    scores: RawMatrix,
    /// The softmax's numerators.
    weights: RawMatrix,
}

impl AttentionKernel {
    pub(super) fn forward(&self, task: &Task) -> Result<()> {
        let (gemm, len, [q, k, v]) = (self.gemm, task.keys.len(), self.qkv);
        let keys_by_dim = gemm.pack_right(Operand::rows_of(self.kv_head(k, task)))?;
        let values = gemm.pack_right(Operand::columns_of(self.kv_head(v, task)))?;
        let buffers = [score_scratch(STRIP, len, Dtype::F32)?, score_scratch(STRIP, len, gemm.dtype())?];
        let sums = scratch(STRIP, self.head_dim, Dtype::F32)?;
        for head in self.query_heads(task) {
            let q = gemm.pack_left(Operand::rows_of(self.head(q, task, head)))?;
            let out = self.head(self.out, task, head);
            for queries in chunks(task.positions(), STRIP) {
                let (rows, first_key) = (0..queries.len(), self.first_panel_key(queries.start));
                let keys = queries.end - first_key;
                let [scores, weights] = buffers
                    .each_ref()
                    .map(|b| RawMatrix::of(b).part(rows.clone(), 0..keys.next_multiple_of(MAX_LANES)));
                let own = task.among_queries(queries.clone());
                let first_token = task.queries.start + own.start;
                let (q, out) = (q.matrix.with_rows(own.clone()), out.with_rows(own));
                let sums = RawMatrix::of(&sums).with_rows(rows);
                let strip = Strip { first_token, head, queries, first_key, scores, weights };

                gemm.multiply(q, keys_by_dim.starting_at(first_key, 0), None, Output::unscaled(scores));
                let totals = vectorised!(self.isa, V => if weights.dtype == Dtype::Bf16 {
                    self.exponentiate::<V, true>(&strip)
                } else {
                    self.exponentiate::<V, false>(&strip)
                });
                gemm.multiply(
                    weights.with_cols(0..keys),
                    values.starting_at(0, first_key),
                    None,
                    Output::unscaled(sums),
                );
                vectorised!(self.isa, V => divide_rows::<V>(sums, &totals, out));
            }
        }
        Ok(())
    }

    /// Writes the strip's weights and log-sum-exps, and returns the softmax's denominators.
    #[inline(always)]
    fn exponentiate<V: Vector, const BF16: bool>(&self, strip: &Strip) -> [f32; STRIP] {
        // Each pass covers all rows, because their reductions are independent and so overlap.
        let (mut shifts, mut totals, lowest) = ([0.0; STRIP], [0.0; STRIP], V::splat(f32::NEG_INFINITY));
        for (row, query) in strip.queries.clone().enumerate() {
            let (scores, visible) = (strip.scores.raw_row(row).typed(false), self.visible(query));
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
            shifts[row] = scores.largest::<V>() * self.scale;
        }
        for row in 0..strip.queries.len() {
            let scores = strip.scores.raw_row(row).typed(false);
            let weights = strip.weights.raw_row(row).typed(BF16);
            let mask = RawDropout::mask(self.dropout, strip.first_token + row, strip.head);
            let mut sum = V::zero();
            for col in scores.columns::<V>() {
                let weight =
                    scores.load::<V>(col).mul_add(V::splat(self.scale), V::splat(-shifts[row])).exp();
                sum = sum + weight;
                let kept = if let Some(mask) = mask {
                    weight * mask_factors(mask, strip.first_key + col)
                } else {
                    weight
                };
                weights.store(col, kept);
            }
            totals[row] = sum.sum();
        }
        // Other threads write the other heads of these rows.
        let lse = self.lse.with_cols(strip.head..strip.head + 1);
        for row in 0..strip.queries.len() {
            lse.row_mut::<f32>(strip.first_token + row)[0] = shifts[row] + totals[row].ln();
        }
        totals
    }
}

#[inline(always)]
fn divide_rows<V: Vector>(sums: RawMatrix, totals: &[f32], out: RawMatrix) {
    for (row, total) in totals[..out.rows].iter().enumerate() {
        let (sums, out) = (sums.raw_row(row), out.raw_row(row));
        for col in out.columns::<V>() {
            out.store(col, sums.load::<V>(col) * V::splat(1.0 / total));
        }
    }
}
