//! The gated delta rule: linear attention whose state is a matrix for each value head. A sequence starts from
//! zero, or from a state that is [carried](Carried) over from another.
//!
//! The definition goes a token at a time. Both back ends take a chunk of tokens at once, as GEMMs. With γ the running
//! sum of `log_decay` in the chunk, D[i, j] = exp(γ[i] - γ[j]) for i ≥ j, and S the state before the chunk:
//!
//! ```text
//! T = (I + β · K Kᵀ below the diagonal)⁻¹ · D        P = scale · Q Kᵀ · D
//! U = T (β · (V - exp(γ) · K S))                     O = scale · exp(γ) · Q S + P U
//! S' = exp(γ[last]) · S + Kᵀ (w · U)                 with w = exp(γ[last] - γ)
//! ```
//!
//! A dot is a product element by element, or of each row by a vector's element. The backward pass computes the states
//! again, and then goes through the chunks in reverse:
//!
//! ```text
//! dR = Tᵀ (Pᵀ dO + w · K dS')      dV = β · dR      d log β = diagonal of dR Uᵀ
//! X = -exp(γ) · dV                 Y = scale · exp(γ) · dO
//! Gk = -β · dR Uᵀ · D below the diagonal             Gq = scale · dO Uᵀ · D
//! dQ = Y Sᵀ + Gq K                 dK = X Sᵀ + (Gk + Gkᵀ) K + Gqᵀ Q + (w · U) dS'ᵀ
//! dS = exp(γ[last]) · dS' + Kᵀ X + Qᵀ Y
//! ```
//!
//! A token's `log_decay` scales all that is written before the token and read from it on. Its gradient sums just those
//! terms, so it stays precise in a head that forgets at once.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, get, get_or, set, sum};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Gates, Qkv, Sequences, Slots, StateSlots, Tensor};

/// A GPU holds a chunk's queries and keys in shared memory, which has room for heads of this size.
pub const MAX_DELTA_KEY_DIM: usize = 128;

/// At each token: S = exp(log_decay) · S, then u = β · (v - Sᵀ k), then S += k uᵀ, and out = scale · Sᵀ q.
#[derive(Clone, Copy)]
pub struct DeltaRule<'a> {
    pub params: DeltaParams<'a>,
    /// The result, with the shape and dtype of the values.
    pub out: &'a Tensor,
}

/// The backward pass of [`DeltaRule`]. Each gradient has the shape and dtype of its tensor.
///
/// Carried states must be those of a [tree](StateSlots::of_tree). The gradient of a parent's final state is the sum over
/// its children. The pass computes the states again, and uses their tensor only as working memory.
#[derive(Clone, Copy)]
pub struct DeltaRuleBackward<'a> {
    pub params: DeltaParams<'a>,
    pub d_out: &'a Tensor,
    pub d_qkv: &'a Qkv,
    pub d_gates: &'a Gates,
}

#[derive(Clone, Copy)]
pub struct DeltaParams<'a> {
    pub sequences: &'a Sequences,
    pub heads: DeltaHeads,
    pub scale: f32,
    /// Queries and keys are [tokens, key_heads · key_dim], and values [tokens, value_heads · value_dim]. They and their
    /// gradients may be ranges of columns. No key is longer than 1.
    pub qkv: &'a Qkv,
    pub gates: &'a Gates,
    pub carried: Option<Carried<'a>>,
}

/// The states that pass from a segment to its children across a fork, or in generation from one batch to the next.
#[derive(Clone, Copy)]
pub struct Carried<'a> {
    pub slots: &'a StateSlots,
    /// fp32 [slots · value_heads · key_dim, value_dim].
    pub states: &'a Tensor,
}

/// Value head h reads the queries and keys of head h / (value_heads / key_heads).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaHeads {
    /// The elements in one token's keys, and in its queries.
    pub fn key_size(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_size(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Returns the rows that one value head's state has in a slot of [`Carried::states`].
    pub(crate) fn state_rows(self, slot: usize, head: usize) -> Range<usize> {
        let first = (slot * self.value_heads + head) * self.key_dim;
        first..first + self.key_dim
    }

    /// Returns the shape of [`Carried::states`].
    pub fn states_shape(self, slots: usize) -> (usize, usize) {
        (slots * self.value_heads * self.key_dim, self.value_dim)
    }

    /// The number of value heads for each key head.
    pub fn group(self) -> usize {
        self.value_heads / self.key_heads
    }
}

impl DeltaParams<'_> {
    pub fn slots(&self, sequence: usize) -> Slots {
        self.carried.map_or(Slots::default(), |carried| carried.slots.slots()[sequence])
    }

    /// Returns runs of sequences, each of which needs only the states of the runs before it.
    pub fn depths(&self) -> Vec<Range<usize>> {
        match self.carried {
            Some(carried) => carried.slots.depths().iter().map(|depth| depth.sequences.clone()).collect(),
            None => std::iter::once(0..self.sequences.count()).collect(),
        }
    }

    fn check(&self, qkv: &Qkv, gates: &Gates, out: &Tensor) {
        let (heads, tokens, dtype) = (self.heads, self.sequences.tokens(), self.qkv.q.dtype());
        assert!(
            heads.value_heads.is_multiple_of(heads.key_heads) && heads.key_dim <= MAX_DELTA_KEY_DIM,
            "{heads:?}"
        );
        check::strided_float("q", &qkv.q, (tokens, heads.key_size()));
        check::strided("q", &qkv.q, qkv.q.shape(), dtype);
        check::strided("k", &qkv.k, qkv.q.shape(), dtype);
        check::strided("v", &qkv.v, (tokens, heads.value_size()), dtype);
        check::typed("out", out, qkv.v.shape(), dtype);
        gates.check((tokens, heads.value_heads));
        if let Some(Carried { slots, states }) = self.carried {
            assert_eq!(slots.slots().len(), self.sequences.count(), "each sequence has its slots");
            let (rows, cols) = heads.states_shape(slots.count());
            check::typed("states", states, (states.rows().max(rows), cols), Dtype::F32);
        }
    }

    /// Runs one value head over one sequence, from its initial state, and stores its final one.
    fn steps(&self, sequence: usize, head: usize) -> Vec<Step> {
        let DeltaHeads { key_dim, value_dim, .. } = self.heads;
        let stored =
            |slot: Option<usize>| Some(self.carried?.states.row_range(self.heads.state_rows(slot?, head)));
        let Slots { initial, last } = self.slots(sequence);
        let initial = stored(initial);
        let mut state = matrix(key_dim, value_dim, |i, j| get_or(0.0, initial.as_ref(), i, j));
        let step = |token| {
            let [q, k] =
                [&self.qkv.q, &self.qkv.k].map(|x| vector(x, token, head / self.heads.group(), key_dim));
            let v = vector(&self.qkv.v, token, head, value_dim);
            let [decay, beta] =
                [&self.gates.log_decay, &self.gates.log_beta].map(|log| get(log, token, head).exp());
            let decayed = matrix(key_dim, value_dim, |i, j| decay * state[i][j]);
            let u: Vec<f64> =
                (0..value_dim).map(|j| beta * (v[j] - sum(key_dim, |i| decayed[i][j] * k[i]))).collect();
            state = matrix(key_dim, value_dim, |i, j| decayed[i][j] + k[i] * u[j]);
            Step { token, q, k, u, decay, beta, decayed, state: state.clone() }
        };
        let steps = self.sequences.rows(sequence..sequence + 1).map(step).collect();
        if let Some(last) = stored(last) {
            fill(&last, |i, j| state[i][j]);
        }
        steps
    }

    fn sequences_and_heads(&self) -> impl Iterator<Item = (usize, usize)> {
        let heads = self.heads.value_heads;
        (0..self.sequences.count()).flat_map(move |sequence| (0..heads).map(move |head| (sequence, head)))
    }
}

/// One token of one value head.
struct Step {
    token: usize,
    q: Vec<f64>,
    k: Vec<f64>,
    u: Vec<f64>,
    decay: f64,
    beta: f64,
    /// The state before the token's write.
    decayed: Vec<Vec<f64>>,
    state: Vec<Vec<f64>>,
}

fn matrix(rows: usize, cols: usize, element: impl Fn(usize, usize) -> f64) -> Vec<Vec<f64>> {
    (0..rows).map(|i| (0..cols).map(|j| element(i, j)).collect()).collect()
}

fn vector(x: &Tensor, token: usize, head: usize, dim: usize) -> Vec<f64> {
    (0..dim).map(|i| get(x, token, head * dim + i)).collect()
}

impl Operation for DeltaRule<'_> {
    fn label(&self) -> &'static str {
        "delta rule"
    }

    fn check(&self) {
        self.params.check(self.params.qkv, self.params.gates, self.out);
    }

    fn reference(&self) {
        let Self { params, out } = *self;
        let DeltaHeads { key_dim, value_dim, .. } = params.heads;
        for (sequence, head) in params.sequences_and_heads() {
            for Step { token, q, state, .. } in params.steps(sequence, head) {
                let of_head =
                    out.row_range(token..token + 1).col_range(head * value_dim..(head + 1) * value_dim);
                fill(&of_head, |_, j| f64::from(params.scale) * sum(key_dim, |i| state[i][j] * q[i]));
            }
        }
    }
}

impl Operation for DeltaRuleBackward<'_> {
    fn label(&self) -> &'static str {
        "delta rule backward"
    }

    fn check(&self) {
        self.params.check(self.params.qkv, self.params.gates, self.d_out);
        self.params.check(self.d_qkv, self.d_gates, self.d_out);
        let is_tree = |carried: Carried| carried.slots.siblings_on_device().is_some();
        assert!(self.params.carried.is_none_or(is_tree), "only a tree's states have a backward pass");
    }

    fn reference(&self) {
        let Self { params, d_out, d_qkv, d_gates } = *self;
        let (DeltaHeads { key_dim, value_dim, .. }, scale) = (params.heads, f64::from(params.scale));
        let [mut d_q, mut d_k] = [(); 2].map(|()| matrix(d_out.rows(), params.heads.key_size(), |_, _| 0.0));
        // The gradient of each slot's state, by slot and head.
        let mut d_carried: HashMap<(usize, usize), Vec<Vec<f64>>> = HashMap::new();
        let zeros = || matrix(key_dim, value_dim, |_, _| 0.0);
        let run = |(sequence, head)| (params.slots(sequence), head, params.steps(sequence, head));
        for (slots, head, steps) in Vec::from_iter(params.sequences_and_heads().map(run)).into_iter().rev() {
            let key_col = head / params.heads.group() * key_dim;
            let mut d_later = slots.last.map_or_else(zeros, |slot| d_carried[&(slot, head)].clone());
            for Step { token, q, k, u, decay, beta, decayed, state } in steps.iter().rev() {
                let d_o = vector(d_out, *token, head, value_dim);
                let d_state = matrix(key_dim, value_dim, |i, j| d_later[i][j] + scale * q[i] * d_o[j]);
                let d_u: Vec<f64> = (0..value_dim).map(|j| sum(key_dim, |i| d_state[i][j] * k[i])).collect();
                let d_decayed = matrix(key_dim, value_dim, |i, j| d_state[i][j] - k[i] * beta * d_u[j]);
                for i in 0..key_dim {
                    d_q[*token][key_col + i] += scale * sum(value_dim, |j| state[i][j] * d_o[j]);
                    d_k[*token][key_col + i] +=
                        sum(value_dim, |j| d_state[i][j] * u[j] - decayed[i][j] * beta * d_u[j]);
                }
                (0..value_dim).for_each(|j| set(&d_qkv.v, *token, head * value_dim + j, beta * d_u[j]));
                set(&d_gates.log_beta, *token, head, sum(value_dim, |j| d_u[j] * u[j]));
                let d_log_decay = sum(key_dim, |i| sum(value_dim, |j| d_decayed[i][j] * decayed[i][j]));
                set(&d_gates.log_decay, *token, head, d_log_decay);
                d_later = matrix(key_dim, value_dim, |i, j| decay * d_decayed[i][j]);
            }
            if let Some(slot) = slots.initial {
                let total = d_carried.entry((slot, head)).or_insert_with(zeros);
                *total = matrix(key_dim, value_dim, |i, j| total[i][j] + d_later[i][j]);
            }
        }
        fill(&d_qkv.q, |i, j| d_q[i][j]);
        fill(&d_qkv.k, |i, j| d_k[i][j]);
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "delta rule", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let parents = [None, None, None, Some(2), Some(0), Some(2), Some(0), Some(0), Some(4), Some(3), Some(4)];
    let tree = StateSlots::of_tree(device, &parents)?;
    // Each has the range of its `log_decay`. In the last, every token all but clears the state.
    let shapes: [(&[usize], _, _, _); 5] = [
        (&[1, 200, 2, 64], None, [2, 4, 14, 37], -0.1..0.0),
        (&[70, 3, 64, 1, 9, 66, 2, 1, 5, 3, 1], Some(&tree), [1, 2, 14, 37], -0.05..0.0),
        (&[140], None, [1, 1, 128, 128], -0.05..0.0),
        (&[65, 97], None, [1, 2, 32, 8], -6.0..0.0),
        (&[70], None, [1, 1, 16, 16], -14.0..-12.0),
    ];
    let mut results = Vec::new();
    for (lengths, tree, [key_heads, value_heads, key_dim, value_dim], log_decay) in shapes {
        let heads = DeltaHeads { key_heads, value_heads, key_dim, value_dim };
        let sequences = &Sequences::new(device, lengths.iter().copied())?;
        let (tokens, key_size) = (sequences.tokens(), heads.key_size());
        let side_by_side =
            |qk: Tensor, v| Qkv { q: qk.col_range(0..key_size), k: qk.col_range(key_size..2 * key_size), v };
        let qk =
            fixture.filled(tokens, 2 * key_size, dtype, || fixture.uniform() / (key_dim as f32).sqrt())?;
        let qkv = &side_by_side(qk, fixture.random(tokens, heads.value_size(), dtype)?);
        let gate = |range: Range<f32>| {
            let value = || range.start + fixture.uniform().abs() * (range.end - range.start);
            fixture.filled(tokens, value_heads, Dtype::F32, value)
        };
        let gates = &Gates { log_decay: gate(log_decay)?, log_beta: gate(-1.5..0.0)? };
        let params = DeltaParams { sequences, heads, scale: 0.3, qkv, gates, carried: None };
        let output = || fixture.output(tokens, heads.value_size(), dtype);

        // As in generation, every other sequence goes on from a state, and the slots are in another order.
        let in_place = |sequence: usize| {
            let slot = Some(lengths.len() - 1 - sequence);
            Slots { initial: slot.filter(|_| sequence.is_multiple_of(2)), last: slot }
        };
        let independent = StateSlots::independent(device, (0..lengths.len()).map(in_place).collect())?;
        let slots = tree.unwrap_or(&independent);
        let (rows, cols) = heads.states_shape(slots.count());
        let (out, states) = (output()?, fixture.random(rows, cols, Dtype::F32)?);
        // The shape with two sequences carries nothing.
        let carried = (lengths.len() != 2).then_some(Carried { slots, states: &states });
        device.run(DeltaRule { params: DeltaParams { carried, ..params }, out: &out })?;

        let working_memory = &fixture.output(rows, cols, Dtype::F32)?;
        let params =
            DeltaParams { carried: tree.map(|slots| Carried { slots, states: working_memory }), ..params };
        let d_qkv = side_by_side(fixture.output(tokens, 2 * key_size, dtype)?, output()?);
        let d_gate = || fixture.output(tokens, value_heads, Dtype::F32);
        let d_gates = Gates { log_decay: d_gate()?, log_beta: d_gate()? };
        let d_out = &fixture.random(tokens, heads.value_size(), dtype)?;
        device.run(DeltaRuleBackward { params, d_out, d_qkv: &d_qkv, d_gates: &d_gates })?;
        results.extend([out, d_qkv.q, d_qkv.k, d_qkv.v]);
        // A GPU rounds each GEMM's operands to the compute dtype, so these are only as precise as that.
        for fp32 in [states, d_gates.log_decay, d_gates.log_beta] {
            results.push(device.cast(&fp32, dtype)?);
        }
    }
    Ok(results)
}
