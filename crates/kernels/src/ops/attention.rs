//! Causal attention over packed sequences, with grouped queries (GQA), a sliding window, a soft cap and dropout.

use std::ops::Range;

use anyhow::Result;

use super::support::check;
use super::support::scalar::{dropout_factor, fill, get, get_or, log_sum_exp, set, soft_capped, sum};
use super::{Case, Fixture, Operation};
use crate::{Dropout, Dtype, KeyRanges, Sequences, Tensor};

/// `out = dropout(softmax(scale · q kᵀ)) v`, causal within each sequence.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub params: AttentionParams<'a>,
    pub qkv: &'a Qkv,
    /// The result, with the shape and dtype of the queries.
    pub out: &'a Tensor,
    /// An output for the backward pass, fp32 [tokens, heads]: each softmax's log-sum-exp.
    pub lse: &'a Tensor,
}

/// The backward pass of [`Attention`]. Each gradient has the shape and dtype of its tensor, and every key belongs to a
/// sequence.
#[derive(Clone, Copy)]
pub struct AttentionBackward<'a> {
    /// The forward pass, with the outputs that it wrote, or that [sinks](super::AttentionSinks) have made of those.
    pub forward: Attention<'a>,
    pub d_out: &'a Tensor,
    pub d_qkv: &'a Qkv,
}

#[derive(Clone, Copy)]
pub struct AttentionParams<'a> {
    pub sequences: &'a Sequences,
    /// Without these, a sequence's keys are in the rows of its queries. With them it may have more keys, and its queries
    /// are the last of those positions: the causal mask is aligned to the bottom right. That rules out dropout.
    /// Rows that lie in no range may hold anything, even NaN.
    pub keys: Option<&'a KeyRanges>,
    pub heads: usize,
    /// The number of KV heads. Query head h reads KV head h / (heads / kv_heads).
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// With this cap c, each scaled score x counts as c · tanh(x / c).
    pub softcap: Option<f32>,
    /// The sliding window: a token sees itself and the `window - 1` tokens before it.
    pub window: Option<usize>,
    /// Dropout on the probabilities. Each query token and head has a mask over the key's position in its sequence.
    pub dropout: Option<Dropout<'a>>,
}

impl AttentionParams<'_> {
    /// Yields the rows of each sequence's queries, and those of its keys.
    pub fn ranges(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let with_keys = |(index, queries): (usize, Range<usize>)| {
            let keys = self.keys.map_or(queries.clone(), |keys| keys.ranges()[index].clone());
            (queries, keys)
        };
        self.sequences.ranges().enumerate().map(with_keys)
    }
}

/// Returns the pairs of a query and a key that it sees, in one head of a sequence of `length`.
pub fn causal_pairs(length: usize, window: Option<usize>) -> usize {
    let growing = window.unwrap_or(length).min(length);
    growing * (growing + 1) / 2 + (length - growing) * growing
}

/// Queries [tokens, heads · head_dim] with keys and values [keys, kv_heads · head_dim], all of one dtype.
#[derive(Clone, Debug)]
pub struct Qkv {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
}

impl Operation for Attention<'_> {
    fn label(&self) -> &'static str {
        "attention"
    }

    fn check(&self) {
        let AttentionParams { sequences, keys, heads, kv_heads, head_dim, dropout, .. } = self.params;
        let Qkv { q, k, v } = self.qkv;
        let tokens = sequences.tokens();
        assert!(heads.is_multiple_of(kv_heads), "{kv_heads} KV heads do not divide {heads} query heads");
        check::dropout(dropout, tokens);
        check::float("q", q, (tokens, heads * head_dim));
        check::typed("k", k, (keys.map_or(tokens, |_| k.rows()), kv_heads * head_dim), q.dtype());
        if let Some(keys) = keys {
            assert!(dropout.is_none() && keys.ranges().len() == sequences.count());
            for (queries, keys) in self.params.ranges() {
                assert!(
                    queries.len() <= keys.len() && keys.end <= k.rows(),
                    "{queries:?} with keys {keys:?}"
                );
            }
        }
        check::typed("v", v, k.shape(), q.dtype());
        check::typed("out", self.out, q.shape(), q.dtype());
        check::typed("lse", self.lse, (tokens, heads), Dtype::F32);
    }

    fn reference(&self) {
        let Self { params, qkv, out, lse } = *self;
        for_each_query(params, qkv, None, |query| {
            set(lse, query.token, query.head, query.lse);
            for d in 0..params.head_dim {
                let term =
                    |key: &Key| key.probability * key.dropout * get(&qkv.v, key.token, query.kv_col + d);
                set(out, query.token, query.q_col + d, query.keys.iter().map(term).sum());
            }
        });
    }
}

impl Operation for AttentionBackward<'_> {
    fn label(&self) -> &'static str {
        "attention backward"
    }

    fn check(&self) {
        self.forward.check();
        let Qkv { q, k, v } = self.forward.qkv;
        assert_eq!(self.forward.params.ranges().map(|(_, keys)| keys.len()).sum::<usize>(), k.rows());
        check::typed("d_out", self.d_out, q.shape(), q.dtype());
        check::typed("d_q", &self.d_qkv.q, q.shape(), q.dtype());
        check::typed("d_k", &self.d_qkv.k, k.shape(), q.dtype());
        check::typed("d_v", &self.d_qkv.v, v.shape(), q.dtype());
    }

    fn reference(&self) {
        let Self { forward: Attention { params, qkv, lse, .. }, d_out, d_qkv } = *self;
        let [mut d_q, mut d_k, mut d_v] =
            [&qkv.q, &qkv.k, &qkv.v].map(|like| vec![vec![0.0; like.cols()]; like.rows()]);
        for_each_query(params, qkv, Some(lse), |Query { token, q_col, kv_col, keys, .. }| {
            let d_probability = |key: &Key| {
                let term = |d| get(d_out, token, q_col + d) * get(&qkv.v, key.token, kv_col + d);
                key.dropout * sum(params.head_dim, term)
            };
            let delta: f64 = keys.iter().map(|key| key.probability * d_probability(key)).sum();
            for key in &keys {
                let d_score =
                    key.probability * (d_probability(key) - delta) * key.slope * f64::from(params.scale);
                for d in 0..params.head_dim {
                    d_q[token][q_col + d] += d_score * get(&qkv.k, key.token, kv_col + d);
                    d_k[key.token][kv_col + d] += d_score * get(&qkv.q, token, q_col + d);
                    d_v[key.token][kv_col + d] +=
                        key.probability * key.dropout * get(d_out, token, q_col + d);
                }
            }
        });
        fill(&d_qkv.q, |i, j| d_q[i][j]);
        fill(&d_qkv.k, |i, j| d_k[i][j]);
        fill(&d_qkv.v, |i, j| d_v[i][j]);
    }
}

/// One head of one token, with its softmax over the keys that it sees.
struct Query {
    token: usize,
    head: usize,
    /// The head's first column in the queries.
    q_col: usize,
    /// The head's first column in the keys and values.
    kv_col: usize,
    lse: f64,
    keys: Vec<Key>,
}

struct Key {
    token: usize,
    probability: f64,
    /// The soft cap's slope at its score.
    slope: f64,
    dropout: f64,
}

/// Each softmax is divided by its own sum, unless `lse` gives the logarithm of another.
fn for_each_query(params: AttentionParams, qkv: &Qkv, lse: Option<&Tensor>, mut visit: impl FnMut(Query)) {
    let AttentionParams { heads, kv_heads, head_dim, scale, softcap, window, dropout, .. } = params;
    for (queries, sequence) in params.ranges() {
        for token in queries.clone() {
            let own_key = sequence.end - (queries.end - token);
            let visible =
                (sequence.start..=own_key).filter(|key| window.is_none_or(|window| own_key - key < window));
            for head in 0..heads {
                let q_col = head * head_dim;
                let kv_col = head / (heads / kv_heads) * head_dim;
                let dot =
                    |key| sum(head_dim, |d| get(&qkv.q, token, q_col + d) * get(&qkv.k, key, kv_col + d));
                let (scores, slopes): (Vec<f64>, Vec<f64>) =
                    visible.clone().map(|key| soft_capped(dot(key) * f64::from(scale), softcap)).unzip();
                let lse = get_or(log_sum_exp(&scores), lse, token, head);
                let keys = visible.clone().zip(scores).zip(slopes).map(|((key, score), slope)| Key {
                    token: key,
                    slope,
                    probability: (score - lse).exp(),
                    dropout: dropout_factor(dropout, token, head, key - sequence.start),
                });
                visit(Query { token, head, q_col, kv_col, lse, keys: keys.collect() });
            }
        }
    }
}

pub(super) const CASES: &[Case] = &[
    Case { name: "attention", run: |fixture| case(fixture, &SHAPES, None, None) },
    Case { name: "attention with dropout", run: |fixture| case(fixture, &SHAPES, Some(0.2), None) },
    Case { name: "attention with a soft cap", run: |fixture| case(fixture, &SHAPES[..3], None, Some(2.5)) },
    Case { name: "attention after a prefix", run: after_prefix },
    Case { name: "attention over a KV cache", run: over_cache },
];

/// The sequences' lengths, the query heads, the KV heads, their size, and the window.
type Shape = (&'static [usize], usize, usize, usize, Option<usize>);

const SHAPES: [Shape; 8] = [
    (&[1, 2, 37], 6, 2, 14, None),
    (&[203, 64], 2, 1, 64, None),
    (&[5, 230], 2, 2, 10, Some(11)),
    (&[150], 1, 1, 80, Some(70)),
    (&[40, 1, 17, 9, 2], 4, 2, 128, None),
    (&[3; 131], 2, 1, 8, None),
    (&[19, 5], 2, 1, 512, None),
    (&[430, 120, 3], 4, 2, 6, Some(100)),
];

fn case(
    fixture: &Fixture,
    shapes: &[Shape],
    dropout_rate: Option<f32>,
    softcap: Option<f32>,
) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for &(lengths, heads, kv_heads, head_dim, window) in shapes {
        let sequences = &Sequences::new(fixture.device, lengths.iter().copied())?;
        let tokens = sequences.tokens();
        let token_keys = &fixture.token_keys(tokens)?;
        let dropout = dropout_rate.map(|rate| Dropout { rate, site: 9, token_keys });
        let scale = (head_dim as f32).powf(-0.5);
        let params = AttentionParams {
            sequences,
            keys: None,
            heads,
            kv_heads,
            head_dim,
            scale,
            softcap,
            window,
            dropout,
        };
        results.extend(run(fixture, params, tokens, true)?);
    }
    Ok(results)
}

/// Each sequence's queries and the keys before them, and then the heads and the window as in a [`Shape`].
type PrefixShape = (&'static [(usize, usize)], usize, usize, usize, Option<usize>);

const PREFIX_SHAPES: [PrefixShape; 6] = [
    (&[(37, 1), (1, 70), (9, 0), (2, 5)], 6, 2, 16, None),
    (&[(203, 131), (64, 64)], 2, 1, 64, None),
    (&[(30, 7), (5, 230), (200, 90)], 2, 2, 8, Some(11)),
    (&[(1, 3), (1, 140), (1, 0), (1, 63), (1, 64)], 4, 2, 128, Some(70)),
    (&[(19, 600)], 3, 1, 14, None),
    (&[(1, 300), (1, 2), (1, 127), (1, 128)], 3, 1, 14, None),
];

fn after_prefix(fixture: &Fixture) -> Result<Vec<Tensor>> {
    prefix_case(fixture, 0)
}

fn over_cache(fixture: &Fixture) -> Result<Vec<Tensor>> {
    prefix_case(fixture, 13)
}

/// `gap` rows of NaN follow each sequence's keys. With any, there is no backward pass.
fn prefix_case(fixture: &Fixture, gap: usize) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (lengths, heads, kv_heads, head_dim, window) in PREFIX_SHAPES {
        let (mut ranges, mut key_rows) = (Vec::new(), 0);
        for (queries, earlier) in lengths {
            ranges.push(key_rows..key_rows + earlier + queries);
            key_rows += earlier + queries + gap;
        }
        let params = AttentionParams {
            sequences: &Sequences::new(fixture.device, lengths.iter().map(|&(queries, _)| queries))?,
            keys: Some(&KeyRanges::new(fixture.device, ranges)?),
            heads,
            kv_heads,
            head_dim,
            scale: (head_dim as f32).powf(-0.5),
            softcap: (head_dim == 14).then_some(2.5),
            window,
            dropout: None,
        };
        results.extend(run(fixture, params, key_rows, gap == 0)?);
    }
    Ok(results)
}

/// Returns the output for random inputs, and then any gradients.
fn run(fixture: &Fixture, params: AttentionParams, key_rows: usize, backward: bool) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let tokens = params.sequences.tokens();
    let (q_size, kv_size) = (params.heads * params.head_dim, params.kv_heads * params.head_dim);
    let made_by = |make: &dyn Fn(usize, usize) -> Result<Tensor>| {
        anyhow::Ok(Qkv { q: make(tokens, q_size)?, k: make(key_rows, kv_size)?, v: make(key_rows, kv_size)? })
    };
    let qkv = made_by(&|rows, cols| fixture.random(rows, cols, dtype))?;
    let next_starts = params.ranges().skip(1).map(|(_, keys)| keys.start).chain([key_rows]);
    let gaps = params.ranges().zip(next_starts).map(|((_, keys), next_start)| keys.end..next_start);
    for gap in gaps.filter(|gap| !gap.is_empty()) {
        for cache in [&qkv.k, &qkv.v] {
            device.write(&vec![f32::NAN; gap.len() * kv_size], &cache.row_range(gap.clone()))?;
        }
    }
    let out = fixture.output(tokens, q_size, dtype)?;
    // Queries after a prefix are some rows of a micro-batch, so their log-sum-exps start at any row.
    let first = usize::from(params.keys.is_some());
    let lse = fixture.output(first + tokens, params.heads, Dtype::F32)?.row_range(first..first + tokens);
    let forward = Attention { params, qkv: &qkv, out: &out, lse: &lse };
    device.run(forward)?;
    if !backward {
        return Ok(vec![out]);
    }
    let d_qkv = made_by(&|rows, cols| fixture.output(rows, cols, dtype))?;
    let d_out = &fixture.random(tokens, q_size, dtype)?;
    device.run(AttentionBackward { forward, d_out, d_qkv: &d_qkv })?;
    Ok(vec![out, d_qkv.q, d_qkv.k, d_qkv.v])
}
