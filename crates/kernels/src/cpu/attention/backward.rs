//! Attention's backward pass. With P the softmax and m the dropout factors:
//!
//! ```text
//! dS = P · (m · dO Vᵀ - dO·O) · scale      dQ = dS K      dKᵀ = Qᵀ dS      dVᵀ = dOᵀ (P · m)
//! ```
//!
//! P and dS are made a tile at a time and written straight into the layouts that the three GEMMs read.
//! The key and value gradients are summed transposed, so that neither P nor dS has to be. Keys go by in blocks, so that
//! those sums stay in L2, and dQ is summed over the blocks in fp32.

use std::ops::Range;

use anyhow::Result;

use super::tasks::{Gradients, Task};
use super::{AttentionKernel, key_blocks, mask_keys, score_scratch};
use crate::cpu::elementwise::{RawDropout, copy_rows};
use crate::cpu::matmul::{Gemm, Operand, Output, Panels, TILE_ROWS, whole_tile};
use crate::cpu::raw_row::{RawRow, mask_factors};
use crate::cpu::simd::{Vector, prefetch, vectorised};
use crate::cpu::threads::{chunks, scratch};
use crate::dropout::Mask;
use crate::host::{RawMatrix, bytes_of};
use crate::{Dtype, Tensor};

/// The number of queries whose part of dK and dV is added at once, which is the depth of those two GEMMs.
const QUERY_BLOCK: usize = 32 * TILE_ROWS;

/// A block of keys, and the room to differentiate a block of queries against it.
struct KeyBlock {
    keys: Range<usize>,
    /// K and V as the right operands of Q and dO.
    by_dim: [Panels; 2],
    /// K as the right operand of dS, if the task writes dQ.
    by_token: Option<Panels>,
    /// dVᵀ and dKᵀ, if the task writes them.
    sums: Option<[Tensor; 2]>,
    d_s_rows: Tensor,
    /// P · m and dS.
    panels: [Panels; 2],
}

/// One tile's height of queries, against the panels of `keys`.
struct Strip {
    /// The row of the first query.
    first_token: usize,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    /// The left operands with their right panels, from the first key on: Q with K, and dO with V.
    operands: [(RawMatrix, RawMatrix); 2],
    out: RawMatrix,
    d_out: RawMatrix,
    /// dS, with a column per key of `keys`.
    d_s_rows: RawMatrix,
    /// P · m and dS as right operands, from the strip's depth and the first key on.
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
        let (heads, len) = (task.key_head * self.group..(task.key_head + 1) * self.group, task.queries.len());
        let writes_d_q = task.gradients != Gradients::KeysAndValues;
        let d_q_sums = writes_d_q
            .then(|| scratch(self.group * len, self.head_dim, Dtype::F32).map(zeroed))
            .transpose()?;
        // The sums hold each head's queries in turn.
        let sums_of = |head: usize, queries: &Range<usize>| {
            let first = (head - heads.start) * len + queries.start - task.queries.start;
            d_q_sums.as_ref().map(|sums| RawMatrix::of(sums).with_rows(first..first + queries.len()))
        };
        for keys in key_blocks(task.keys.clone()) {
            let block = self.key_block(task, keys.clone())?;
            for head in heads.clone() {
                for queries in chunks(self.queries_seeing(task, &keys), QUERY_BLOCK) {
                    self.add_gradients(task, &block, head, &queries, d_out, sums_of(head, &queries))?;
                }
            }
            for (sum, to) in block.sums.iter().flatten().zip([d_v, d_k]) {
                let sum = Operand::columns_of(RawMatrix::of(sum).with_cols(0..keys.len()));
                let by_token = Gemm::new(self.isa, Dtype::F32).pack_left(sum)?;
                copy_rows(self.isa, by_token.matrix, task.key_rows(self.head(to, task.key_head), &keys));
            }
        }
        for head in heads.clone() {
            if let Some(sums) = sums_of(head, &task.queries) {
                copy_rows(self.isa, sums, task.query_rows(self.head(d_q, head), &task.queries));
            }
        }
        Ok(())
    }

    fn key_block(&self, task: &Task, keys: Range<usize>) -> Result<KeyBlock> {
        let (gemm, len, [_, k, v]) = (self.gemm, keys.len(), self.qkv);
        let [k, v] = [k, v].map(|matrix| task.key_rows(self.head(matrix, task.key_head), &keys));
        let sum = || score_scratch(self.head_dim, len, Dtype::F32).map(zeroed);
        let panels = || gemm.panels(len, QUERY_BLOCK);
        Ok(KeyBlock {
            keys,
            by_dim: [gemm.pack_right(Operand::rows_of(k))?, gemm.pack_right(Operand::rows_of(v))?],
            by_token: match task.gradients {
                Gradients::KeysAndValues => None,
                _ => Some(gemm.pack_right(Operand::columns_of(k))?),
            },
            sums: if task.gradients == Gradients::Queries { None } else { Some([sum()?, sum()?]) },
            d_s_rows: score_scratch(TILE_ROWS, len, gemm.dtype())?,
            panels: [panels()?, panels()?],
        })
    }

    /// Adds what one head's `queries` and the block's keys give to the block's sums and to `d_q_sums`.
    fn add_gradients(
        &self,
        task: &Task,
        block: &KeyBlock,
        head: usize,
        queries: &Range<usize>,
        d_out: RawMatrix,
        d_q_sums: Option<RawMatrix>,
    ) -> Result<()> {
        let gemm = self.gemm;
        let [q, out, d_out] =
            [self.qkv[0], self.out, d_out].map(|matrix| task.query_rows(self.head(matrix, head), queries));
        let by_row = [gemm.pack_left(Operand::rows_of(q))?, gemm.pack_left(Operand::rows_of(d_out))?];
        let first_key = self.first_panel_key(queries.start).max(block.keys.start);
        let first_line = first_key - block.keys.start;
        for rows in chunks(0..queries.len(), TILE_ROWS) {
            let own = |matrix: RawMatrix| matrix.with_rows(rows.clone());
            let positions = queries.start + rows.start..queries.start + rows.end;
            let strip = Strip {
                first_token: task.token(positions.start),
                head,
                keys: first_key..positions.end.min(block.keys.end),
                queries: positions,
                operands: [0, 1].map(|i| (own(by_row[i].matrix), block.by_dim[i].starting_at(first_line, 0))),
                out: own(out),
                d_out: own(d_out),
                d_s_rows: RawMatrix::of(&block.d_s_rows),
                panels: block.panels.each_ref().map(|panels| panels.starting_at(first_line, rows.start)),
            };
            vectorised!(self.isa, V => if V::HAS_BF16_DOT && gemm.dtype() == Dtype::Bf16 {
                self.score_gradients::<V, true>(&strip);
            } else {
                self.score_gradients::<V, false>(&strip);
            });
            if let (Some(keys), Some(sums)) = (&block.by_token, d_q_sums.map(own)) {
                let d_s = strip.d_s_rows.part(0..rows.len(), 0..strip.keys.len());
                gemm.multiply(d_s, keys.starting_at(0, first_line), Some(sums), Output::unscaled(sums));
            }
        }

        let Some(sums) = &block.sums else { return Ok(()) };
        for ((left, right), sum) in [d_out, q].into_iter().zip(&block.panels).zip(sums) {
            let left = gemm.pack_left(Operand::columns_of(left))?;
            for key in (first_key..queries.end.min(block.keys.end)).step_by(gemm.panel_width) {
                // Strips that end before the panel have not written it.
                let skipped = key.saturating_sub(queries.start) / TILE_ROWS * TILE_ROWS;
                let line = key - block.keys.start;
                let left = left.matrix.with_cols(skipped..queries.len());
                let sum = RawMatrix::of(sum).with_cols(line..line + gemm.panel_width);
                gemm.multiply(left, right.starting_at(line, skipped), Some(sum), Output::unscaled(sum));
            }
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
            let col = key - strip.keys.start;
            let panel = col / width;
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

fn zeroed(tensor: Tensor) -> Tensor {
    bytes_of(&tensor).fill(0);
    tensor
}

/// The destinations of two rows of a tile: dS as rows, and their words in the panels of P · m and of dS.
#[derive(Clone, Copy)]
struct TileRows {
    d_s: [RawRow; 2],
    panels: [RawRow; 2],
}
