//! The gated delta rule: two launches forward and four back, whatever the sequences' number and lengths.

use anyhow::Result;
use kernels::{DeltaHeads, DeltaParams, DeltaRule, DeltaRuleBackward, Dtype, Qkv, Tensor};

use crate::launch::{Argument, BLOCK, Grid, Work, group_len, launch};
use crate::queue::Queue;

/// Tiles are made of squares of this side.
const SIDE: usize = 16;
/// A block of a scan takes this many columns of the values.
const COLUMNS: usize = 32;
/// The floats in a token's `Factors`.
const FACTORS: usize = 4;

pub(super) fn forward(queue: &dyn Queue, DeltaRule { params, out, state }: DeltaRule) -> Result<()> {
    Prepared::new(queue, params, &[out])?.scan(out, None, state)
}

pub(super) fn backward(queue: &dyn Queue, op: DeltaRuleBackward) -> Result<()> {
    let DeltaRuleBackward { params, d_out, d_qkv, .. } = op;
    let DeltaHeads { value_heads, key_dim, value_dim, .. } = params.heads;
    let prepared = Prepared::new(queue, params, &[d_out, &d_qkv.q, &d_qkv.k, &d_qkv.v])?;
    // However the tokens are split into sequences, no more states lie between chunks than this.
    let boundaries = d_out.rows().div_ceil(prepared.chunk);
    let allocate_states = || queue.allocate(boundaries * value_heads * key_dim, value_dim, d_out.dtype());
    let (states, d_states) = (allocate_states()?, allocate_states()?);
    let (u, d_r) = (queue.allocate_like(d_out, d_out.dtype())?, queue.allocate_like(d_out, d_out.dtype())?);
    prepared.scan(&u, Some(&states), None)?;
    prepared.scan_backward(d_out, [&d_r, &d_qkv.v], &d_states)?;
    prepared.gradients(op, [&u, &d_r], [&states, &d_states])
}

/// The shapes of the launches, and what `delta_prepare` has written.
struct Prepared<'a> {
    queue: &'a dyn Queue,
    params: DeltaParams<'a>,
    /// The length of a group.
    n: usize,
    chunk: usize,
    /// The key's size, rounded up to whole squares.
    key: usize,
    /// The kernels' `Chunk`s, a row for each.
    chunks: Tensor,
    factors: Tensor,
    inverses: Tensor,
    scores: Tensor,
}

impl<'a> Prepared<'a> {
    /// `others` are the operands beside the queries, keys and values that move in groups.
    fn new(queue: &'a dyn Queue, params: DeltaParams<'a>, others: &[&Tensor]) -> Result<Self> {
        let DeltaParams { sequences, heads, scale, qkv: Qkv { q, k, v }, gates } = params;
        let operands: Vec<_> = [q, k, v].into_iter().chain(others.iter().copied()).map(Some).collect();
        let n = group_len(heads.key_dim, &operands).min(group_len(heads.value_dim, &operands));
        let (chunk, key) =
            (if q.dtype() == Dtype::Bf16 { 64 } else { 32 }, heads.key_dim.next_multiple_of(SIDE));
        let chunks = sequences.derived(&[chunk], || {
            let mut table = Vec::new();
            for tokens in sequences.ranges() {
                for start in tokens.clone().step_by(chunk) {
                    let end = tokens.end.min(start + chunk);
                    table.extend([start as u32, (end - start) as u32]);
                    table.extend([start == tokens.start, end == tokens.end].map(u32::from));
                }
            }
            Ok(queue.indices(&table)?.reshape(table.len() / 4, 4))
        })?;
        let by_head = |cols: usize, dtype| queue.allocate(q.rows(), heads.value_heads * cols, dtype);
        let (factors, inverses, scores) =
            (by_head(FACTORS, Dtype::F32)?, by_head(chunk, q.dtype())?, by_head(chunk, q.dtype())?);
        let prepared = Self { queue, params, n, chunk, key, chunks, factors, inverses, scores };

        let shared_bytes =
            2 * prepared.tile(chunk, key) + 2 * prepared.tile(chunk, chunk) + fp32_tile(chunk, chunk);
        let grid = prepared.grid_of_chunks(shared_bytes, 2 * chunk * key, 1 + heads.group());
        let Self { chunks, factors, inverses, scores, .. } = &prepared;
        launch!(
            queue,
            delta_prepare { n, q, key }[grid](
                chunks,
                prepared.heads(),
                scale,
                q,
                k,
                &gates.log_decay,
                &gates.log_beta,
                factors,
                inverses,
                scores
            )
        )?;
        Ok(prepared)
    }

    /// Given `states`, it writes those and U for the backward pass, and otherwise O.
    fn scan(&self, out: &Tensor, states: Option<&Tensor>, kept: Option<&Tensor>) -> Result<()> {
        let Self {
            n, chunk, key, params: DeltaParams { sequences, scale, qkv: Qkv { q, k, v }, .. }, ..
        } = *self;
        let for_output = states.is_none();
        let grid = self.grid_of_scan(if for_output { 3 * key + 2 * chunk } else { 2 * key + chunk });
        launch!(
            self.queue,
            delta_scan{n, q, key, !for_output}[grid](
                sequences.starts_on_device(), self.heads(), scale, for_output.then_some(q), k, v, &self.factors,
                &self.inverses, for_output.then_some(&self.scores), out, states.map(|states| self.used(states)),
                kept.map(Argument::updated)
            )
        )
    }

    fn scan_backward(&self, d_out: &Tensor, [d_r, d_v]: [&Tensor; 2], d_states: &Tensor) -> Result<()> {
        let Self {
            n, chunk, key, params: DeltaParams { sequences, scale, qkv: Qkv { q, k, .. }, .. }, ..
        } = *self;
        launch!(
            self.queue,
            delta_scan_backward { n, q, key }[self.grid_of_scan(3 * key + 2 * chunk)](
                sequences.starts_on_device(),
                self.heads(),
                scale,
                q,
                k,
                d_out,
                &self.factors,
                &self.inverses,
                &self.scores,
                d_r,
                d_v,
                self.used(d_states)
            )
        )
    }

    fn gradients(&self, op: DeltaRuleBackward, [u, d_r]: [&Tensor; 2], states: [&Tensor; 2]) -> Result<()> {
        let Self {
            n,
            chunk,
            key,
            params: DeltaParams { heads, scale, qkv: Qkv { q, k, .. }, gates, .. },
            ..
        } = *self;
        let depth = heads.value_dim.next_multiple_of(SIDE).min(2 * chunk);
        let operands = self.tile(chunk, depth) + self.tile(key.max(chunk), depth);
        let pairs = 2 * self.tile(chunk, chunk) + fp32_tile(chunk, chunk);
        let shared_bytes = 2 * self.tile(chunk, key) + fp32_tile(chunk, key / 4) + operands.max(pairs);
        let multiply_adds = heads.group() * ((3 * key + 2 * chunk) * heads.value_dim + 6 * chunk * key);
        let waits = heads.group() * (2 + 5 * heads.value_dim.div_ceil(depth));
        let [states, d_states] = states.map(|states| self.used(states));
        launch!(
            self.queue,
            delta_gradients { n, q, key, depth }[self.grid_of_chunks(shared_bytes, multiply_adds, waits)](
                &self.chunks,
                self.heads(),
                scale,
                q,
                k,
                &gates.log_decay,
                &self.factors,
                u,
                d_r,
                op.d_out,
                states,
                d_states,
                &op.d_qkv.q,
                &op.d_qkv.k,
                &op.d_gates.log_decay,
                &op.d_gates.log_beta
            )
        )
    }

    /// Returns a block for each chunk and key head. It has `multiply_adds` for each token, and `waits` for memory.
    fn grid_of_chunks(&self, shared_bytes: usize, multiply_adds: usize, waits: usize) -> Grid {
        let (chunks, key_heads) = (self.chunks.rows(), self.params.heads.key_heads);
        let rounds = (chunks * key_heads).div_ceil(self.queue.architecture().multiprocessors);
        let work = self.work(chunks * key_heads * self.chunk * multiply_adds, rounds * waits);
        Grid { blocks: [chunks, key_heads, 1], threads: BLOCK, shared_bytes, work }
    }

    /// `multiply_adds` are those for each token and value column. A block waits for memory once in each chunk.
    fn grid_of_scan(&self, multiply_adds: usize) -> Grid {
        let Self { chunk, key, params: DeltaParams { sequences, heads, .. }, .. } = *self;
        let tiles = 2 * self.tile(chunk, key) + 2 * self.tile(chunk, chunk) + self.tile(key, COLUMNS);
        let shared_bytes = tiles + 5 * self.tile(chunk, COLUMNS) + chunk * FACTORS * size_of::<f32>();
        let blocks_per_sequence = heads.value_heads * heads.value_dim.div_ceil(COLUMNS);
        let steps = self.chunks.rows() * blocks_per_sequence;
        let architecture = self.queue.architecture();
        let resident = architecture.multiprocessors * (architecture.shared_bytes() / shared_bytes).min(2);
        let waits = sequences.longest().div_ceil(chunk).max(steps.div_ceil(resident));
        let work = self.work(steps * chunk * COLUMNS * multiply_adds, waits);
        Grid { shared_bytes, work, ..Grid::of_blocks(sequences.count() * blocks_per_sequence, BLOCK) }
    }

    fn work(&self, multiply_adds: usize, waits: usize) -> Work {
        Work::Tiles { flops: 2.0 * multiply_adds as f64, dtype: self.scores.dtype(), waits }
    }

    /// Makes the argument for states, of which only those between two chunks of a sequence are moved.
    fn used(&self, states: &Tensor) -> Argument {
        let DeltaParams { sequences, heads, .. } = self.params;
        Argument::moving(
            states,
            (self.chunks.rows() - sequences.count()) * heads.key_dim * heads.value_size(),
        )
    }

    /// Makes the kernels' `Heads`.
    fn heads(&self) -> Argument {
        let heads = self.params.heads;
        Argument::of_fields(
            &[heads.value_heads, heads.group(), heads.key_dim, heads.value_dim].map(|field| field as u32),
        )
    }

    /// Returns the bytes of a `Tile` of the compute dtype.
    fn tile(&self, rows: usize, cols: usize) -> usize {
        tile_bytes(rows, cols, self.scores.dtype())
    }
}

fn fp32_tile(rows: usize, cols: usize) -> usize {
    tile_bytes(rows, cols, Dtype::F32)
}

fn tile_bytes(rows: usize, cols: usize, dtype: Dtype) -> usize {
    rows * (cols * dtype.bytes() + 16)
}
