//! Attention sinks: each head's softmax has one more logit, which is learned and has no value.
//!
//! A sink only adds to the softmax's denominator, so it is applied after any attention kernel. The backward pass of
//! attention then takes the corrected output and log-sum-exp, and needs no change.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{elements, fill_gradient, get, log_sum_exp, set, sum};
use super::{Attention, AttentionBackward, AttentionParams, Case, Fixture, Operation, Qkv};
use crate::{Dtype, Gradient, Sequences, Tensor};

/// In place, `lse' = log(exp(lse) + exp(sink))` and `out' = exp(lse - lse') · out`.
#[derive(Clone, Copy)]
pub struct AttentionSinks<'a> {
    /// [1, heads], of `out`'s dtype.
    pub sinks: &'a Tensor,
    /// [tokens, heads · head_dim]
    pub out: &'a Tensor,
    /// fp32 [tokens, heads]
    pub lse: &'a Tensor,
}

/// `d_sink = -Σ exp(sink - lse') · ⟨d_out, out'⟩`, over the tokens.
#[derive(Clone, Copy)]
pub struct AttentionSinksBackward<'a> {
    /// The forward pass, with the outputs that it wrote.
    pub forward: AttentionSinks<'a>,
    pub d_out: &'a Tensor,
    pub d_sinks: &'a Gradient,
}

impl AttentionSinks<'_> {
    pub fn head_dim(&self) -> usize {
        self.out.cols() / self.sinks.len()
    }
}

impl Operation for AttentionSinks<'_> {
    fn label(&self) -> &'static str {
        "attention"
    }

    fn check(&self) {
        let (tokens, heads) = self.lse.shape();
        check::typed("lse", self.lse, (tokens, heads), Dtype::F32);
        check::typed("sinks", self.sinks, (1, heads), self.out.dtype());
        check::float("out", self.out, (tokens, heads * self.head_dim()));
    }

    fn reference(&self) {
        let (Self { sinks, out, lse }, head_dim) = (*self, self.head_dim());
        for (token, head) in elements(lse) {
            let before = get(lse, token, head);
            let after = log_sum_exp(&[before, get(sinks, 0, head)]);
            set(lse, token, head, after);
            for col in head * head_dim..(head + 1) * head_dim {
                set(out, token, col, (before - after).exp() * get(out, token, col));
            }
        }
    }
}

impl Operation for AttentionSinksBackward<'_> {
    fn label(&self) -> &'static str {
        "attention backward"
    }

    fn check(&self) {
        self.forward.check();
        check::typed("d_out", self.d_out, self.forward.out.shape(), self.forward.out.dtype());
        check::gradient("d_sinks", Some(self.d_sinks), self.forward.sinks.len());
    }

    fn reference(&self) {
        let (AttentionSinks { sinks, out, lse }, head_dim) = (self.forward, self.forward.head_dim());
        let term = |token, head| {
            let product =
                |d| get(self.d_out, token, head * head_dim + d) * get(out, token, head * head_dim + d);
            -(get(sinks, 0, head) - get(lse, token, head)).exp() * sum(head_dim, product)
        };
        fill_gradient(Some(self.d_sinks), |head| sum(out.rows(), |token| term(token, head)));
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "attention with sinks", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    for (heads, head_dim, window) in [(6, 14, None), (4, 64, Some(9))] {
        let sequences = &Sequences::new(device, [1, 37, 12])?;
        let (tokens, kv_heads, scale) = (sequences.tokens(), 2, (head_dim as f32).powf(-0.5));
        let params = AttentionParams {
            sequences,
            keys: None,
            heads,
            kv_heads,
            head_dim,
            scale,
            softcap: None,
            window,
            dropout: None,
        };
        let input = |heads| fixture.random(tokens, heads * head_dim, dtype);
        let qkv = &Qkv { q: input(heads)?, k: input(kv_heads)?, v: input(kv_heads)? };
        let d_qkv = Qkv { q: input(heads)?, k: input(kv_heads)?, v: input(kv_heads)? };
        let (out, d_out, lse) = (input(heads)?, &input(heads)?, &fixture.output(tokens, heads, Dtype::F32)?);
        let attention = Attention { params, qkv, out: &out, lse };
        let forward = AttentionSinks { sinks: &fixture.random(1, heads, dtype)?, out: &out, lse };
        device.run(attention)?;
        device.run(forward)?;
        device.run(AttentionBackward { forward: attention, d_out, d_qkv: &d_qkv })?;
        let d_sinks = fixture.gradient(heads, dtype, window.is_some())?;
        device.run(AttentionSinksBackward { forward, d_out, d_sinks: &d_sinks })?;
        results.extend([out, d_qkv.q, d_qkv.k, d_qkv.v, d_sinks.tensor]);
    }
    Ok(results)
}
