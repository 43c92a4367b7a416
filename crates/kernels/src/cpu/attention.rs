//! Causal attention over unpadded sequences.
//!
//! A task is one key and value head of one sequence, packed once for all the query heads that share it. Queries
//! go by in strips, each scored against only the keys that it can see, so nothing of length² is ever held.
//! The backward pass scores again and recovers the softmax from its log-sum-exp.

use std::ops::Range;

use anyhow::Result;

use super::Cpu;
use super::elementwise::{Masks, combine_rows};
use super::line::{Line, mask_factors};
use super::matmul::{Engine, Operand, Output, PANEL_MULTIPLE};
use super::simd::{Isa, MAX_LANES, Vector, vectorised};
use super::threads::scratch;
use crate::host::Grid;
use crate::{Attention, Dtype, Qkv, Tensor};

/// Queries scored at once: few, so that little above the diagonal is computed and the scores stay in L1.
const STRIP: usize = 12;
/// Queries whose part of the key and value gradients is added at once: the depth of those two products.
const BLOCK: usize = 96;

/// What all tasks share.
struct Setup {
    isa: Isa,
    engine: Engine,
    head_dim: usize,
    /// Query heads per key and value head.
    group: usize,
    scale: f32,
    window: usize,
    masks: Option<Masks>,
    qkv: [Grid; 3],
    out: Grid,
    stats: Grid,
}

#[derive(Clone)]
struct Task {
    tokens: Range<usize>,
    kv_head: usize,
}

fn grids(qkv: &Qkv) -> [Grid; 3] {
    [&qkv.q, &qkv.k, &qkv.v].map(Grid::of)
}

pub(super) fn forward(
    cpu: &Cpu,
    attention: Attention,
    qkv: &Qkv,
    out: &Tensor,
    stats: &Tensor,
) -> Result<()> {
    let (setup, tasks) = plan(cpu, attention, qkv, out, stats);
    cpu.threads.try_each(tasks.len(), &|index| setup.forward(&tasks[index]))
}

pub(super) fn backward(
    cpu: &Cpu,
    attention: Attention,
    qkv: &Qkv,
    (out, stats): (&Tensor, &Tensor),
    d_out: &Tensor,
    d_qkv: &Qkv,
) -> Result<()> {
    let ((setup, tasks), d_out, d_qkv) =
        (plan(cpu, attention, qkv, out, stats), Grid::of(d_out), grids(d_qkv));
    cpu.threads.try_each(tasks.len(), &|index| setup.backward(&tasks[index], d_out, d_qkv))
}

/// Tasks come longest first, so that threads finish together.
fn plan(cpu: &Cpu, attention: Attention, qkv: &Qkv, out: &Tensor, stats: &Tensor) -> (Setup, Vec<Task>) {
    let heads_of = |tokens: Range<usize>| {
        (0..attention.kv_heads).map(move |kv_head| Task { tokens: tokens.clone(), kv_head })
    };
    let mut tasks: Vec<Task> = attention.sequences.ranges().flat_map(heads_of).collect();
    tasks.sort_by_key(|task| std::cmp::Reverse(task.tokens.len()));
    let setup = Setup {
        isa: cpu.isa,
        engine: Engine::new(cpu.isa, qkv.q.dtype()),
        head_dim: attention.head_dim,
        group: attention.heads / attention.kv_heads,
        scale: attention.scale,
        window: attention.window.unwrap_or(usize::MAX),
        masks: attention.dropout.map(Masks::of),
        qkv: grids(qkv),
        out: Grid::of(out),
        stats: Grid::of(stats),
    };
    (setup, tasks)
}

fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Scratch for `rows` queries against every key, with rows that do not compete for cache sets.
fn score_scratch(rows: usize, len: usize, dtype: Dtype) -> Result<Tensor> {
    scratch(rows, (len.div_ceil(2 * MAX_LANES) | 1) * 2 * MAX_LANES, dtype)
}

/// One strip of one head. Its matrices have a row per query and a column per key of `keys`.
struct Strip<'a> {
    task: &'a Task,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    scores: Grid,
    probabilities: Grid,
}

impl Setup {
    fn head(&self, grid: Grid, task: &Task, head: usize) -> Grid {
        grid.part(task.tokens.clone(), head * self.head_dim..(head + 1) * self.head_dim)
    }

    fn query_heads(&self, task: &Task) -> Range<usize> {
        task.kv_head * self.group..(task.kv_head + 1) * self.group
    }

    /// The keys that `queries` see, widened to a panel's start and a vector's end.
    fn keys_of(&self, queries: &Range<usize>) -> Range<usize> {
        let first = (queries.start + 1).saturating_sub(self.window);
        first - first % PANEL_MULTIPLE..queries.end.next_multiple_of(MAX_LANES)
    }

    fn forward(&self, task: &Task) -> Result<()> {
        let (engine, len, [q, k, v]) = (self.engine, task.tokens.len(), self.qkv);
        let padded = len.next_multiple_of(MAX_LANES);
        let keys_by_dim = engine.right(Operand::rows_of(self.head(k, task, task.kv_head)))?;
        let values = engine.right(Operand::columns_of(self.head(v, task, task.kv_head)))?;
        let buffers =
            [score_scratch(STRIP, padded, Dtype::F32)?, score_scratch(STRIP, padded, engine.dtype())?];
        for head in self.query_heads(task) {
            let (q, out) =
                (engine.left(Operand::rows_of(self.head(q, task, head)))?, self.head(self.out, task, head));
            for queries in pieces(0..len, STRIP) {
                let keys = self.keys_of(&queries);
                let [scores, probabilities] =
                    buffers.each_ref().map(|b| Grid::of(b).part(0..queries.len(), 0..keys.len()));
                let (q, out) = (q.grid.with_rows(queries.clone()), out.with_rows(queries.clone()));
                engine.multiply(q, keys_by_dim.lines_from(keys.start), None, Output::plain(scores));
                let (first_key, real_keys) = (keys.start, queries.end - keys.start);
                let strip = Strip { task, head, queries, keys, scores, probabilities };
                vectorised!(self.isa, V => self.softmax::<V>(&strip));
                engine.multiply(
                    probabilities.with_cols(0..real_keys),
                    values.depth_from(first_key),
                    None,
                    Output::plain(out),
                );
            }
        }
        Ok(())
    }

    fn backward(&self, task: &Task, d_out: Grid, [d_q, d_k, d_v]: [Grid; 3]) -> Result<()> {
        let (engine, len, [q, k, v]) = (self.engine, task.tokens.len(), self.qkv);
        let padded = len.next_multiple_of(MAX_LANES);
        let (k, v) = (self.head(k, task, task.kv_head), self.head(v, task, task.kv_head));
        let (keys_by_dim, values_by_dim) =
            (engine.right(Operand::rows_of(k))?, engine.right(Operand::rows_of(v))?);
        let keys_by_token = engine.right(Operand::columns_of(k))?;
        let pair = |rows, dtype| {
            anyhow::Ok([score_scratch(rows, padded, dtype)?, score_scratch(rows, padded, dtype)?])
        };
        let (per_strip, per_block) = (pair(STRIP, Dtype::F32)?, pair(BLOCK, engine.dtype())?);
        // Transposed, [head_dim, keys], so that the probabilities need no transposing.
        let sums = pair(self.head_dim, Dtype::F32)?;
        let [d_k_sum, d_v_sum] = sums.each_ref().map(Grid::of);
        (0..self.head_dim)
            .for_each(|row| [d_k_sum, d_v_sum].iter().for_each(|sum| sum.line(row).fill_zero()));

        for head in self.query_heads(task) {
            let [q, out, d_out, d_q] = [q, self.out, d_out, d_q].map(|grid| self.head(grid, task, head));
            let (q_rows, d_out_rows) =
                (engine.left(Operand::rows_of(q))?, engine.left(Operand::rows_of(d_out))?);
            let (q_columns, d_out_columns) =
                (engine.left(Operand::columns_of(q))?, engine.left(Operand::columns_of(d_out))?);
            for block in pieces(0..len, BLOCK) {
                let block_keys = self.keys_of(&block);
                let [block_p, block_d_s] =
                    per_block.each_ref().map(|b| Grid::of(b).part(0..block.len(), 0..block_keys.len()));
                for queries in pieces(block.clone(), STRIP) {
                    let keys = block_keys.start..self.keys_of(&queries).end;
                    let [scores, d_p] =
                        per_strip.each_ref().map(|b| Grid::of(b).part(0..queries.len(), 0..keys.len()));
                    let rows = queries.start - block.start..queries.end - block.start;
                    let [probabilities, d_s] = [block_p, block_d_s].map(|grid| grid.with_rows(rows.clone()));
                    let [q, d_out_left, out, d_out, d_q] = [q_rows.grid, d_out_rows.grid, out, d_out, d_q]
                        .map(|grid| grid.with_rows(queries.clone()));
                    engine.multiply(q, keys_by_dim.lines_from(keys.start), None, Output::plain(scores));
                    engine.multiply(
                        d_out_left,
                        values_by_dim.lines_from(keys.start),
                        None,
                        Output::plain(d_p),
                    );
                    let (first_key, real_keys) = (keys.start, queries.end - keys.start);
                    let strip = Strip { task, head, queries, keys, scores, probabilities };
                    vectorised!(self.isa, V => self.softmax_backward::<V>(&strip, out, d_out, d_p, d_s));
                    engine.multiply(
                        d_s.with_cols(0..real_keys),
                        keys_by_token.depth_from(first_key),
                        None,
                        Output::plain(d_q),
                    );
                }
                // dVᵀ += dOᵀ P and dKᵀ += Qᵀ dS
                for (left, right, sum) in
                    [(&d_out_columns, block_p, d_v_sum), (&q_columns, block_d_s, d_k_sum)]
                {
                    let (right, sum) =
                        (engine.right(Operand::columns_of(right))?, sum.with_cols(block_keys.clone()));
                    engine.multiply(
                        left.grid.with_cols(block.clone()),
                        right.view(),
                        Some(sum),
                        Output::plain(sum),
                    );
                }
            }
        }
        for (sum, to) in [(d_k_sum, d_k), (d_v_sum, d_v)] {
            let by_token =
                Engine::new(self.isa, Dtype::F32).left(Operand::columns_of(sum.with_cols(0..len)))?;
            combine_rows(self.isa, by_token.grid, self.head(to, task, task.kv_head));
        }
        Ok(())
    }

    /// Row `row` of the strip's scores, with the keys that its query may not see set to negative infinity.
    #[inline(always)]
    fn masked_scores<V: Vector>(&self, strip: &Strip, row: usize) -> Line {
        let (scores, hidden) = (strip.scores.line(row), V::splat(f32::NEG_INFINITY));
        let end = strip.queries.start + row + 1;
        let (first, end) = (end.saturating_sub(self.window) - strip.keys.start, end - strip.keys.start);
        for col in (0..first).step_by(V::LANES) {
            scores
                .store(col, V::splat(first as f32).if_above(V::counting_from(col), hidden, scores.load(col)));
        }
        for col in (end - end % V::LANES..scores.len()).step_by(V::LANES) {
            scores.store(col, V::splat(end as f32).if_above(V::counting_from(col), scores.load(col), hidden));
        }
        scores
    }

    #[inline(always)]
    fn softmax<V: Vector>(&self, strip: &Strip) {
        // A pass at a time over all rows: their reductions are independent, so they overlap.
        let (mut shifts, mut totals) = ([0.0; STRIP], [0.0; STRIP]);
        let rows = strip.queries.len();
        for (row, shift) in shifts[..rows].iter_mut().enumerate() {
            *shift = self.masked_scores::<V>(strip, row).largest::<V>() * self.scale;
        }
        for (row, total) in totals[..rows].iter_mut().enumerate() {
            let (scores, mut sum) = (strip.scores.line(row), V::zero());
            for col in scores.columns::<V>() {
                let weight =
                    scores.load::<V>(col).mul_add(V::splat(self.scale), V::splat(-shifts[row])).exp();
                scores.store(col, weight);
                sum = sum + weight;
            }
            *total = sum.sum();
        }
        for row in 0..rows {
            let token = strip.task.tokens.start + strip.queries.start + row;
            let (weights, probabilities) = (strip.scores.line(row), strip.probabilities.line(row));
            let (mask, share) = (Masks::at(self.masks, token, strip.head), V::splat(1.0 / totals[row]));
            for col in weights.columns::<V>() {
                let factor = if let Some(mask) = mask {
                    share * mask_factors(mask, strip.keys.start + col)
                } else {
                    share
                };
                probabilities.store(col, weights.load::<V>(col) * factor);
            }
            self.stats.row_mut::<f32>(token)[strip.head] = shifts[row] + totals[row].ln();
        }
    }

    /// With mask factors m: writes P·m, and dS = P (dP·m - dO·O) · scale. Both are 0 past the strip's keys.
    #[inline(always)]
    fn softmax_backward<V: Vector>(&self, strip: &Strip, out: Grid, d_out: Grid, d_p: Grid, d_s: Grid) {
        let scale = V::splat(self.scale);
        for row in 0..strip.queries.len() {
            let token = strip.task.tokens.start + strip.queries.start + row;
            let (out, d_out, mut expected) = (out.line(row), d_out.line(row), V::zero());
            for col in out.columns::<V>() {
                expected = out.load::<V>(col).mul_add(d_out.load(col), expected);
            }
            let (expected, shift) =
                (V::splat(expected.sum()), V::splat(-self.stats.row::<f32>(token)[strip.head]));
            let (scores, mask) =
                (self.masked_scores::<V>(strip, row), Masks::at(self.masks, token, strip.head));
            let (probabilities, d_p, d_s) = (strip.probabilities.line(row), d_p.line(row), d_s.line(row));
            for col in scores.columns::<V>() {
                let p = scores.load::<V>(col).mul_add(scale, shift).exp();
                let (mut kept, mut d_p) = (p, d_p.load::<V>(col));
                if let Some(mask) = mask {
                    let factors = mask_factors::<V>(mask, strip.keys.start + col);
                    (kept, d_p) = (kept * factors, d_p * factors);
                }
                probabilities.store(col, kept);
                d_s.store(col, p * scale * (d_p - expected));
            }
            for col in (scores.len()..d_s.len()).step_by(V::LANES) {
                probabilities.store(col, V::zero());
                d_s.store(col, V::zero());
            }
        }
    }
}
