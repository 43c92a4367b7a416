//! The gated delta rule: two launches forward and four back, whatever the sequences' number and lengths. In a tree,
//! each scan is launched once for each depth.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use kernels::{DeltaParams, DeltaRule, DeltaRuleBackward, Depth, Dtype, NO_SLOT, Qkv, Slots, Tensor};

use crate::launch::{Argument, BLOCK, Grid, Work, group_len, launch};
use crate::queue::Queue;

/// Tiles are made of squares of this side.
const SIDE: usize = 16;
/// A block of a scan takes this many columns of the values.
const COLUMNS: usize = 32;
/// The floats in a token's `Factors`.
const FACTORS: usize = 4;

pub(super) fn forward(queue: &dyn Queue, DeltaRule { params, out }: DeltaRule) -> Result<()> {
    let prepared = Prepared::new(queue, params, &[out])?;
    params.depths().into_iter().try_for_each(|depth| prepared.scan(depth, out, None))
}

pub(super) fn backward(queue: &dyn Queue, op: DeltaRuleBackward) -> Result<()> {
    let DeltaRuleBackward { params, d_out, d_qkv, .. } = op;
    let prepared = Prepared::new(queue, params, &[d_out, &d_qkv.q, &d_qkv.k, &d_qkv.v])?;
    let boundaries = boundaries(params, prepared.chunk);
    let (rows, cols) =
        params.heads.states_shape(boundaries + params.carried.map_or(0, |carried| carried.slots.count()));
    let allocate_states = || queue.allocate(rows, cols, d_out.dtype());
    let (states, d_states) = (allocate_states()?, allocate_states()?);
    let (u, d_r) = (queue.allocate_like(d_out, d_out.dtype())?, queue.allocate_like(d_out, d_out.dtype())?);
    params.depths().into_iter().try_for_each(|depth| prepared.scan(depth, &u, Some(&states)))?;
    let scan_backward = |depth| prepared.scan_backward(depth, d_out, [&d_r, &d_qkv.v], &d_states);
    if let Some(carried) = params.carried {
        // `delta_gradients` finds the parents' states and their gradients after those between chunks.
        let first = params.heads.states_shape(boundaries).0;
        let append_to =
            |to: &Tensor| queue.copy(&carried.states.row_range(0..rows - first), &to.row_range(first..rows));
        append_to(&states)?;
        carried.slots.depths().iter().rev().cloned().try_for_each(scan_backward)?;
        append_to(&d_states)?;
    } else {
        let count = params.sequences.count();
        scan_backward(Depth { sequences: 0..count, sibling_groups: 0..count })?;
    }
    prepared.gradients(op, [&u, &d_r], [&states, &d_states])
}

/// However the tokens are split into sequences, no more states lie between chunks than this.
fn boundaries(params: DeltaParams, chunk: usize) -> usize {
    params.sequences.tokens().div_ceil(chunk)
}

/// Returns the kernels' `Chunk`s, a row for each.
fn chunk_table(queue: &dyn Queue, params: DeltaParams, chunk: usize) -> Result<Tensor> {
    let of_carried =
        |slot: Option<usize>| slot.map_or(NO_SLOT as usize, |slot| boundaries(params, chunk) + slot);
    let slots = params.carried.iter().flat_map(|carried| carried.slots.slots());
    let ends = slots.flat_map(|slots| [slots.initial, slots.last]).map(of_carried);
    params.sequences.derived(&Vec::from_iter([chunk].into_iter().chain(ends)), || {
        let mut table = Vec::new();
        for (sequence, tokens) in params.sequences.ranges().enumerate() {
            let Slots { initial, last } = params.slots(sequence);
            for start in tokens.clone().step_by(chunk) {
                let end = tokens.end.min(start + chunk);
                let before = if start == tokens.start { of_carried(initial) } else { start / chunk };
                let after = if end == tokens.end { of_carried(last) } else { end / chunk };
                table.extend([start, end - start, before, after].map(|field| field as u32));
            }
        }
        Ok(queue.indices(&table)?.reshape(table.len() / 4, 4))
    })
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
        let DeltaParams { heads, scale, qkv: Qkv { q, k, v }, gates, .. } = params;
        let operands: Vec<_> = [q, k, v].into_iter().chain(others.iter().copied()).map(Some).collect();
        let n = group_len(heads.key_dim, &operands).min(group_len(heads.value_dim, &operands));
        let (chunk, key) =
            (if q.dtype() == Dtype::Bf16 { 64 } else { 32 }, heads.key_dim.next_multiple_of(SIDE));
        let chunks = chunk_table(queue, params, chunk)?;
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
    fn scan(&self, depth: Range<usize>, out: &Tensor, states: Option<&Tensor>) -> Result<()> {
        let Self { n, chunk, key, params, .. } = *self;
        let DeltaParams { sequences, scale, qkv: Qkv { q, k, v }, carried, .. } = params;
        let for_output = states.is_none();
        let chunks = Vec::from_iter(depth.clone().map(|sequence| self.chunks_in(sequence)));
        let grid = self.grid_of_scan(&chunks, if for_output { 3 * key + 2 * chunk } else { 2 * key + chunk });
        let tokens = sequences.rows(depth.clone()).len();
        let part = |x: &Tensor| Argument::moving(x, tokens * x.cols());
        let slots = carried.map(|carried| carried.slots.on_device().row_range(depth.clone()));
        let between_chunks = chunks.iter().sum::<usize>() - depth.len();
        let [initial, last] = self.slots_in(depth.clone());
        launch!(
            self.queue,
            delta_scan{n, q, key, !for_output}[grid](
                &sequences.starts_on_device().col_range(depth.start..depth.end + 1), slots.as_ref(), self.heads(),
                scale, for_output.then(|| part(q)), part(k), part(v), part(&self.factors), part(&self.inverses),
                for_output.then(|| part(&self.scores)), part(out),
                states.map(|states| self.moving_states(states, between_chunks)),
                carried.map(|carried| self.moving_states(carried.states, initial.len() + last.len()))
            )
        )
    }

    fn scan_backward(
        &self,
        depth: Depth,
        d_out: &Tensor,
        [d_r, d_v]: [&Tensor; 2],
        d_states: &Tensor,
    ) -> Result<()> {
        let Self { n, chunk, key, params, .. } = *self;
        let DeltaParams { sequences, scale, qkv: Qkv { q, k, .. }, carried, .. } = params;
        let Depth { sequences: members, sibling_groups: groups } = depth;
        let chunks_of_group = |group: usize| match carried {
            Some(carried) => carried.slots.siblings()[group].iter().map(|&child| self.chunks_in(child)).sum(),
            None => self.chunks_in(group),
        };
        let chunks = Vec::from_iter(groups.clone().map(chunks_of_group));
        let (count, tokens) = (members.len(), sequences.rows(members.clone()).len());
        let part = |x: &Tensor| Argument::moving(x, tokens * x.cols());
        let tree = carried.and_then(|carried| carried.slots.siblings_on_device());
        let bounds = tree.map(|[_, bounds]| bounds.col_range(groups.start..groups.end + 1));
        // A sum is written, and from the second child on it is also read.
        let [initial, last] = self.slots_in(members);
        let moved = last.len() + initial.values().map(|&children| children.min(2)).sum::<usize>();
        launch!(
            self.queue,
            delta_scan_backward { n, q, key }[self.grid_of_scan(&chunks, 3 * key + 2 * chunk)](
                Argument::moving(sequences.starts_on_device(), count + 1),
                carried.map(|carried| Argument::moving(carried.slots.on_device(), 2 * count)),
                tree.map(|[siblings, _]| Argument::moving(siblings, count)),
                bounds.as_ref(),
                self.heads(),
                scale,
                part(q),
                part(k),
                part(d_out),
                part(&self.factors),
                part(&self.inverses),
                part(&self.scores),
                part(d_r),
                part(d_v),
                self.moving_states(d_states, chunks.iter().sum::<usize>() - count),
                carried.map(|carried| self.moving_states(carried.states, moved))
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
        let count = self.params.sequences.count();
        let [_, parents] = self.slots_in(0..count);
        let [states, d_states] =
            states.map(|states| self.moving_states(states, self.chunks.rows() - count + parents.len()));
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

    /// `chunks` has the number that each sequence, or each group of siblings, goes through. `multiply_adds` are those for
    /// each token and value column. A block waits for memory once in each chunk.
    fn grid_of_scan(&self, chunks: &[usize], multiply_adds: usize) -> Grid {
        let Self { chunk, key, params: DeltaParams { heads, .. }, .. } = *self;
        let tiles = 2 * self.tile(chunk, key) + 2 * self.tile(chunk, chunk) + self.tile(key, COLUMNS);
        let shared_bytes = tiles + 5 * self.tile(chunk, COLUMNS) + chunk * FACTORS * size_of::<f32>();
        let blocks_per_sequence = heads.value_heads * heads.value_dim.div_ceil(COLUMNS);
        let steps = chunks.iter().sum::<usize>() * blocks_per_sequence;
        let architecture = self.queue.architecture();
        let resident = architecture.multiprocessors * (architecture.shared_bytes() / shared_bytes).min(2);
        let waits = chunks.iter().copied().fold(steps.div_ceil(resident), usize::max);
        let work = self.work(steps * chunk * COLUMNS * multiply_adds, waits);
        Grid { shared_bytes, work, ..Grid::of_blocks(chunks.len() * blocks_per_sequence, BLOCK) }
    }

    fn work(&self, multiply_adds: usize, waits: usize) -> Work {
        Work::Tiles { flops: 2.0 * multiply_adds as f64, dtype: self.scores.dtype(), waits }
    }

    fn chunks_in(&self, sequence: usize) -> usize {
        self.params.sequences.rows(sequence..sequence + 1).len().div_ceil(self.chunk)
    }

    /// Returns the initial and the last slots of some sequences, each with the number of those that have it.
    fn slots_in(&self, sequences: Range<usize>) -> [BTreeMap<usize, usize>; 2] {
        let mut counts = [BTreeMap::new(), BTreeMap::new()];
        for Slots { initial, last } in sequences.map(|sequence| self.params.slots(sequence)) {
            for (counts, slot) in counts.iter_mut().zip([initial, last]) {
                if let Some(slot) = slot {
                    *counts.entry(slot).or_default() += 1;
                }
            }
        }
        counts
    }

    /// Makes the argument for a tensor of which this many states are moved.
    fn moving_states(&self, states: &Tensor, count: usize) -> Argument {
        let (rows, cols) = self.params.heads.states_shape(count);
        Argument::moving(states, rows * cols)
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
