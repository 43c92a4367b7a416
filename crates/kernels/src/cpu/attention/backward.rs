//! Attention's backward pass. With P the softmax and m the dropout factors:
//!
//! ```text
//! dS = P · (m · dO Vᵀ - dO·O) · scale      dQ = dS K      dKᵀ = Qᵀ dS      dVᵀ = dOᵀ (P · m)
//! ```
//!
//! P and dS are made a tile at a time and written straight into the layouts that the three GEMMs read.
//! The key and value gradients are summed transposed, so that neither P nor dS has to be.

use std::ops::Range;

use anyhow::Result;

use super::{AttentionKernel, Task, mask_keys, score_scratch};
use crate::Dtype;
use crate::cpu::elementwise::{RawDropout, copy_rows};
use crate::cpu::head_tasks::chunks;
use crate::cpu::matmul::{Gemm, Operand, Output, TILE_ROWS, whole_tile};
use crate::cpu::raw_row::{RawRow, mask_factors};
use crate::cpu::simd::{Vector, prefetch, vectorised};
use crate::dropout::Mask;
use crate::host::RawMatrix;

/// The number of queries whose part of dK and dV is added at once, which is the depth of those two GEMMs.
const BLOCK: usize = 32 * TILE_ROWS;

/// One tile's height of queries, against the panels of `keys`.
struct Strip {
    /// The row of the first query.
    first_token: usize,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    /// The left operands with their right panels: Q with K, and dO with V.
    operands: [(RawMatrix, RawMatrix); 2],
    out: RawMatrix,
    d_out: RawMatrix,
    /// dS, with a column per key of `keys`.
    d_s_rows: RawMatrix,
    /// P · m and dS as right operands, from the strip's depth on.
    panels: [RawMatrix; 2],
}

/// The values that all tiles of one query share.
#[derive(Clone, Default)]
struct Query {
    visible: Range<usize>,
    lse: f32,
    /// The dot product dO·O.
    delta: f32,
    mask: Option<Mask>,
}

impl AttentionKernel {
    pub(super) fn backward(
        &self,
        task: &Task,
        d_out: RawMatrix,
        [d_q, d_k, d_v]: [RawMatrix; 3],
    ) -> Result<()> {
        let (gemm, len, [q, k, v]) = (self.gemm, task.keys.len(), self.qkv);
        let (k, v) = (self.kv_head(k, task), self.kv_head(v, task));
        let keys_by_dim = gemm.pack_right(Operand::rows_of(k))?;
        let values_by_dim = gemm.pack_right(Operand::rows_of(v))?;
        let keys_by_token = gemm.pack_right(Operand::columns_of(k))?;
        let d_s_rows = score_scratch(TILE_ROWS, len, gemm.dtype())?;
        let panels = [gemm.panels(len, BLOCK)?, gemm.panels(len, BLOCK)?];
        let sums =
            [score_scratch(self.head_dim, len, Dtype::F32)?, score_scratch(self.head_dim, len, Dtype::F32)?];
        let sums = sums.each_ref().map(RawMatrix::of);
        sums.iter().for_each(|sum| (0..sum.rows).for_each(|row| sum.raw_row(row).fill_zero()));

        for head in self.query_heads(task) {
            let [q, out, d_out, d_q] = [q, self.out, d_out, d_q].map(|matrix| self.head(matrix, task, head));
            let transposed =
                [gemm.pack_left(Operand::columns_of(d_out))?, gemm.pack_left(Operand::columns_of(q))?];
            let q_rows = gemm.pack_left(Operand::rows_of(q))?;
            let d_out_rows = gemm.pack_left(Operand::rows_of(d_out))?;
            for block in chunks(task.positions(), BLOCK) {
                let first_key = self.first_panel_key(block.start);
                for queries in chunks(block.clone(), TILE_ROWS) {
                    let rows = task.among_queries(queries.clone());
                    let own = |matrix: RawMatrix| matrix.with_rows(rows.clone());
                    let strip = Strip {
                        first_token: task.queries.start + rows.start,
                        head,
                        queries: queries.clone(),
                        keys: first_key..queries.end,
                        operands: [
                            (own(q_rows.matrix), keys_by_dim.view()),
                            (own(d_out_rows.matrix), values_by_dim.view()),
                        ],
                        out: own(out),
                        d_out: own(d_out),
                        d_s_rows: RawMatrix::of(&d_s_rows),
                        panels: panels
                            .each_ref()
                            .map(|panels| panels.starting_at(0, queries.start - block.start)),
                    };
                    vectorised!(self.isa, V => if V::HAS_BF16_DOT && gemm.dtype() == Dtype::Bf16 {
                        self.score_gradients::<V, true>(&strip);
                    } else {
                        self.score_gradients::<V, false>(&strip);
                    });
                    let d_s = strip.d_s_rows.part(0..queries.len(), 0..strip.keys.len());
                    gemm.multiply(
                        d_s,
                        keys_by_token.starting_at(0, first_key),
                        None,
                        Output::unscaled(own(d_q)),
                    );
                }
                for key in (first_key..block.end).step_by(gemm.panel_width) {
                    // Strips that end before the panel have not written it.
                    let skipped = key.saturating_sub(block.start) / TILE_ROWS * TILE_ROWS;
                    for ((left, right), sum) in transposed.iter().zip(&panels).zip(sums) {
                        let left =
                            left.matrix.with_cols(task.among_queries(block.start + skipped..block.end));
                        let sum = sum.with_cols(key..key + gemm.panel_width);
                        gemm.multiply(
                            left,
                            right.starting_at(key, skipped),
                            Some(sum),
                            Output::unscaled(sum),
                        );
                    }
                }
            }
        }
        for (sum, to) in sums.into_iter().zip([d_v, d_k]) {
            let by_token =
                Gemm::new(self.isa, Dtype::F32).pack_left(Operand::columns_of(sum.with_cols(0..len)))?;
            copy_rows(self.isa, by_token.matrix, self.kv_head(to, task));
        }
        Ok(())
    }

    /// Prepares the strip's queries. Rows past the strip's last see no key.
    #[inline(always)]
    fn queries<V: Vector>(&self, strip: &Strip) -> [Query; TILE_ROWS] {
        let mut queries: [Query; TILE_ROWS] = Default::default();
        for (row, position) in strip.queries.clone().enumerate() {
            let (out, d_out, mut delta) = (strip.out.raw_row(row), strip.d_out.raw_row(row), V::zero());
            for col in out.columns::<V>() {
                // Nothing else reads the output, so the next strip's rows are not in the cache yet.
                prefetch(strip.out.pointer(row + TILE_ROWS, col));
                delta = out.load::<V>(col).mul_add(d_out.load(col), delta);
            }
            let token = strip.first_token + row;
            queries[row] = Query {
                visible: self.visible(position),
                lse: self.lse.row(token)[strip.head],
                delta: delta.sum(),
                mask: RawDropout::mask(self.dropout, token, strip.head),
            };
        }
        queries
    }

    #[inline(always)]
    fn score_gradients<V: Vector, const PAIRS: bool>(&self, strip: &Strip) {
        let (queries, width) = (self.queries::<V>(strip), V::LANES * V::TILE_VECTORS);
        let [(q, keys), (d_out, values)] = strip.operands;
        let visible_to_all = queries[TILE_ROWS - 1].visible.start
            ..queries[0].visible.end.min(queries[TILE_ROWS - 1].visible.end);
        for key in strip.keys.clone().step_by(width) {
            let (panel, col) = (key / width, key - strip.keys.start);
            let products =
                [whole_tile::<V, PAIRS>(q, keys, panel), whole_tile::<V, PAIRS>(d_out, values, panel)];
            let [p_panel, d_s_panel] =
                [strip.panels[0].raw_row(panel).typed(false), strip.panels[1].raw_row(panel).typed(false)];
            let unmasked = self.dropout.is_none()
                && self.cap.is_none()
                && visible_to_all.start <= key
                && key + width <= visible_to_all.end;
            for row in (0..TILE_ROWS).step_by(2) {
                let tile_rows = TileRows {
                    d_s: [
                        strip.d_s_rows.raw_row(row).typed(PAIRS).part(col..col + width),
                        strip.d_s_rows.raw_row(row + 1).typed(PAIRS).part(col..col + width),
                    ],
                    panels: if PAIRS {
                        [
                            p_panel.part(row / 2 * width..(row / 2 + 1) * width),
                            d_s_panel.part(row / 2 * width..(row / 2 + 1) * width),
                        ]
                    } else {
                        [
                            p_panel.part(row * width..(row + 2) * width),
                            d_s_panel.part(row * width..(row + 2) * width),
                        ]
                    },
                };
                if unmasked {
                    self.two_rows::<V, PAIRS, true>(&queries, &products, row, key, tile_rows);
                } else {
                    self.two_rows::<V, PAIRS, false>(&queries, &products, row, key, tile_rows);
                }
            }
        }
    }

    /// Finishes two rows of the tile at `key`, from `row`. An `UNMASKED` tile has no dropout or cap, and hides no key.
    #[inline(always)]
    fn two_rows<V: Vector, const PAIRS: bool, const UNMASKED: bool>(
        &self,
        queries: &[Query; TILE_ROWS],
        [scores, d_p]: &[[[V; 4]; TILE_ROWS]; 2],
        row: usize,
        key: usize,
        to: TileRows,
    ) {
        let (scale, width) = (V::splat(self.scale), V::LANES * V::TILE_VECTORS);
        for vector in 0..V::TILE_VECTORS {
            let (col, mut kept, mut d_s) = (vector * V::LANES, [V::zero(); 2], [V::zero(); 2]);
            for i in 0..2 {
                let (query, mut d_p) = (&queries[row + i], d_p[row + i][vector]);
                let (mut score, mut slope) = (scores[row + i][vector], scale);
                if !UNMASKED && let Some(cap) = self.cap {
                    let tanh = (score * V::splat(1.0 / cap)).tanh();
                    (score, slope) = (tanh * V::splat(cap), scale * (V::splat(1.0) - tanh * tanh));
                }
                let p = score.mul_add(scale, V::splat(-query.lse)).exp();
                kept[i] = p;
                if !UNMASKED && let Some(mask) = query.mask {
                    let factors = mask_factors::<V>(mask, key + col);
                    (kept[i], d_p) = (p * factors, d_p * factors);
                }
                d_s[i] = p * slope * (d_p - V::splat(query.delta));
                if !UNMASKED {
                    kept[i] = mask_keys(kept[i], key + col, &query.visible, V::zero());
                    d_s[i] = mask_keys(d_s[i], key + col, &query.visible, V::zero());
                }
                to.d_s[i].store(col, d_s[i]);
            }
            for (panel, [first, second]) in [(to.panels[0], kept), (to.panels[1], d_s)] {
                if PAIRS {
                    panel.store(col, first.round_and_pair(second));
                } else {
                    panel.store(col, first);
                    panel.store(width + col, second);
                }
            }
        }
    }
}

/// The destinations of two rows of a tile: dS as rows, and their words in the panels of P · m and of dS.
#[derive(Clone, Copy)]
struct TileRows {
    d_s: [RawRow; 2],
    panels: [RawRow; 2],
}
