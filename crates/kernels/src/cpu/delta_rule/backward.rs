//! The delta rule's backward pass: each value head runs forward again for its states, and then back.

use std::ops::Range;

use anyhow::Result;

use super::chunk::Chunk;
use super::matrices::{Scratch, transposed};
use super::tasks::Task;
use super::{CHUNK, DeltaKernel};
use crate::cpu::threads::chunks;
use crate::host::RawMatrix;
use crate::{DeltaHeads, DeltaRuleBackward};

pub(super) struct Gradients {
    d_out: RawMatrix,
    d_qkv: [RawMatrix; 3],
    d_log_decay: RawMatrix,
    d_log_beta: RawMatrix,
}

impl Gradients {
    pub(super) fn of(DeltaRuleBackward { d_out, d_qkv, d_gates, .. }: DeltaRuleBackward) -> Self {
        Self {
            d_out: RawMatrix::of(d_out),
            d_qkv: RawMatrix::of_qkv(d_qkv),
            d_log_decay: RawMatrix::of(&d_gates.log_decay),
            d_log_beta: RawMatrix::of(&d_gates.log_beta),
        }
    }
}

/// A chunk with what the forward pass made of it.
struct Recomputed<'a> {
    tokens: Range<usize>,
    chunk: Chunk<'a>,
    /// The state before the chunk.
    state: RawMatrix,
    u: RawMatrix,
}

impl DeltaKernel {
    /// Takes a root, or all children of one parent. The parent's slot comes in with its final state, and leaves with that
    /// state's gradient.
    pub(super) fn backward(&self, siblings: &[Task], gradients: &Gradients) -> Result<()> {
        let first = &siblings[0];
        let zeros = |_| Scratch::zeros(self.heads.key_dim, self.heads.value_dim);
        let stored = self.value_heads(first).filter_map(|head| self.stored(first.slots.initial, head));
        let stored = Vec::from_iter(stored);
        let sums = stored.iter().map(zeros).collect::<Result<Vec<_>>>()?;
        siblings.iter().try_for_each(|task| self.sequence_backward(task, &sums, gradients))?;
        sums.iter().zip(stored).for_each(|(sum, stored)| self.math.copy(**sum, stored));
        Ok(())
    }

    /// Adds the gradient of each value head's initial state to `d_initial`, which is empty for a root.
    fn sequence_backward(&self, task: &Task, d_initial: &[Scratch], gradients: &Gradients) -> Result<()> {
        let (math, DeltaHeads { key_dim, value_dim, .. }) = (self.math, self.heads);
        let in_task =
            |tokens: &Range<usize>| tokens.start - task.tokens.start..tokens.end - task.tokens.start;
        let task_chunks = || chunks(task.tokens.clone(), CHUNK);
        let states = Scratch::new((task_chunks().len() + 1) * key_dim, value_dim)?;
        let state_before = |index: usize| states.with_rows(index * key_dim..(index + 1) * key_dim);
        let writes = Scratch::new(task.tokens.len(), value_dim)?;
        // The value heads of a key head all add to the gradients of its keys and queries.
        let [d_k, d_q] =
            [Scratch::zeros(task.tokens.len(), key_dim)?, Scratch::zeros(task.tokens.len(), key_dim)?];

        for head in self.value_heads(task) {
            self.load(task.slots.initial, head, state_before(0));
            for (index, tokens) in task_chunks().enumerate() {
                let chunk = Chunk::new(self, tokens.clone(), head)?;
                let u = chunk.writes(*math.product(chunk.keys(), state_before(index))?)?;
                math.copy(*u, writes.with_rows(in_task(&tokens)));
                chunk.advance(state_before(index), *u, state_before(index + 1))?;
            }
            let d_state = Scratch::new(key_dim, value_dim)?;
            self.load(task.slots.last, head, *d_state);
            for (index, tokens) in task_chunks().enumerate().rev() {
                let (rows, chunk) = (in_task(&tokens), Chunk::new(self, tokens.clone(), head)?);
                let forward = Recomputed {
                    tokens,
                    chunk,
                    state: state_before(index),
                    u: writes.with_rows(rows.clone()),
                };
                let d_keys_and_queries = self.chunk_backward(&forward, head, *d_state, gradients)?;
                let (d_keys, d_queries) = forward.chunk.halves(*d_keys_and_queries);
                math.add_scaled_rows(d_keys, &[1.0], d_k.with_rows(rows.clone()));
                math.add_scaled_rows(d_queries, &[1.0], d_q.with_rows(rows));
            }
            if let Some(sum) = d_initial.get(head % self.heads.group()) {
                math.add_scaled_rows(*d_state, &[1.0], **sum);
            }
        }
        for (sum, to) in [d_q, d_k].iter().zip(gradients.d_qkv) {
            math.copy(**sum, to.part(task.tokens.clone(), self.key_columns(task.key_head)));
        }
        Ok(())
    }

    /// Returns dK above dQ, and writes the other gradients. `d_state` comes in as dS' and leaves as dS.
    fn chunk_backward(
        &self,
        Recomputed { tokens, chunk, state, u }: &Recomputed,
        head: usize,
        d_state: RawMatrix,
        gradients: &Gradients,
    ) -> Result<Scratch> {
        let (math, len) = (self.math, chunk.len);
        let of_head = |matrix: RawMatrix| matrix.part(tokens.clone(), self.value_columns(head));
        let stacked = Scratch::new(2 * len, self.heads.value_dim)?;
        let (d_r, d_out) = chunk.halves(*stacked);
        math.copy(of_head(gradients.d_out), d_out);
        let d_u = math.product(chunk.keys(), d_state)?;
        math.scale_rows(*d_u, chunk.to_end(), *d_u);
        let written = math.row_dots(*d_u, *u);
        math.add_product(transposed(*chunk.scores), d_out, *d_u)?;
        math.copy(*math.product(transposed(*chunk.inverse), *d_u)?, d_r);
        math.scale_rows(d_r, &chunk.beta, of_head(gradients.d_qkv[2]));

        let d_products = math.product(*stacked, transposed(*u))?;
        for (row, token) in tokens.clone().enumerate() {
            gradients.d_log_beta.with_cols(head..head + 1).row_mut::<f32>(token)[0] =
                d_products.row(row)[row];
        }
        let within = self.decay_products(chunk, *d_products);

        // From here on, `stacked` is X above Y.
        math.scale_rows(d_r, &chunk.key_decays(), d_r);
        math.scale_rows(d_out, &chunk.query_decays(), d_out);
        let d_keys_and_queries = math.product(*stacked, transposed(*state))?;
        let read = math.row_dots(*d_keys_and_queries, *chunk.keys_and_queries);
        let d_keys = chunk.halves(*d_keys_and_queries).0;
        math.add_product(*d_products, chunk.keys(), *d_keys_and_queries)?;
        math.add_product(transposed(*d_products), *chunk.keys_and_queries, d_keys)?;
        math.scale_rows(*u, chunk.to_end(), *u);
        math.add_product(*u, transposed(d_state), d_keys)?;

        math.scale_rows(d_state, chunk.whole_decay(), d_state);
        let carried: f32 = math.row_dots(d_state, *state).iter().sum();
        math.add_product(transposed(*chunk.keys_and_queries), *stacked, d_state)?;

        // A token's decay acts on the state that is carried past the chunk, on earlier writes that are, on reads of the
        // old state from the token on, and on pairs within the chunk.
        let d_log_decay = gradients.d_log_decay.part(tokens.clone(), head..head + 1);
        let (mut earlier, mut later) = (carried, 0.0);
        for row in 0..len {
            d_log_decay.row_mut(row)[0] = earlier + within[row];
            earlier += written[row];
        }
        for row in (0..len).rev() {
            later += read[row] + read[len + row];
            d_log_decay.row_mut::<f32>(row)[0] += later;
        }
        Ok(d_keys_and_queries)
    }

    /// Turns dR Uᵀ above dO Uᵀ into Gk above Gq. Returns what each token's `log_decay` gains from the pairs of a write
    /// before it and a read from it on.
    fn decay_products(&self, chunk: &Chunk, d_products: RawMatrix) -> Vec<f32> {
        let len = chunk.len;
        // For each write, this is the sum over the reads so far. They go by in reverse.
        let (mut by_write, mut within) = (vec![0.0; len], vec![0.0; len]);
        for row in (0..len).rev() {
            let (g_k, g_q) = (d_products.row_mut::<f32>(row), d_products.row_mut::<f32>(len + row));
            for ((g_k, g_q), decay) in g_k.iter_mut().zip(g_q.iter_mut()).zip(chunk.decays.row::<f32>(row)) {
                *g_k *= -chunk.beta[row] * decay;
                *g_q *= self.scale * decay;
            }
            g_k[row] = 0.0;
            let (keys, queries) = (chunk.products.row::<f32>(row), chunk.products.row::<f32>(len + row));
            for (col, sum) in by_write[..row].iter_mut().enumerate() {
                *sum += g_k[col] * keys[col] + g_q[col] * queries[col];
            }
            within[row] = by_write[..row].iter().sum();
        }
        within
    }
}
