//! Attention, one query at a time.

use anyhow::Result;

use super::{dropout_factor, fill, get, log_sum_exp, set, sum};
use crate::{Attention, Qkv, Tensor};

/// One head of one token, with its softmax over the keys that it sees.
struct Query {
    token: usize,
    head: usize,
    /// The first column of this head, in the queries and in the keys and values.
    q_col: usize,
    kv_col: usize,
    log_total: f64,
    keys: Vec<Key>,
}

struct Key {
    token: usize,
    probability: f64,
    dropout: f64,
}

fn for_each_query(attention: Attention, qkv: &Qkv, mut visit: impl FnMut(Query)) {
    let Attention { sequences, heads, kv_heads, head_dim, scale, window, dropout } = attention;
    for sequence in sequences.ranges() {
        for (token, head) in sequence.clone().flat_map(|token| (0..heads).map(move |head| (token, head))) {
            let (q_col, kv_col) = (head * head_dim, head / (heads / kv_heads) * head_dim);
            let seen =
                (sequence.start..=token).filter(|key| window.is_none_or(|window| token - key < window));
            let dot = |key| sum(head_dim, |d| get(&qkv.q, token, q_col + d) * get(&qkv.k, key, kv_col + d));
            let scores: Vec<f64> = seen.clone().map(|key| dot(key) * f64::from(scale)).collect();
            let log_total = log_sum_exp(&scores);
            let keys = seen.zip(scores).map(|(key, score)| Key {
                token: key,
                probability: (score - log_total).exp(),
                dropout: dropout_factor(dropout, token, head, key - sequence.start),
            });
            visit(Query { token, head, q_col, kv_col, log_total, keys: keys.collect() });
        }
    }
}

pub(super) fn forward(attention: Attention, qkv: &Qkv, out: &Tensor, stats: &Tensor) {
    for_each_query(attention, qkv, |Query { token, head, q_col, kv_col, log_total, keys }| {
        set(stats, token, head, log_total);
        for d in 0..attention.head_dim {
            let terms =
                keys.iter().map(|key| key.probability * key.dropout * get(&qkv.v, key.token, kv_col + d));
            set(out, token, q_col + d, terms.sum());
        }
    });
}

pub(super) fn backward(attention: Attention, qkv: &Qkv, d_out: &Tensor, d_qkv: &Qkv) -> Result<()> {
    let zeros = |like: &Tensor| vec![vec![0.0; like.cols()]; like.rows()];
    let (mut d_q, mut d_k, mut d_v) = (zeros(&qkv.q), zeros(&qkv.k), zeros(&qkv.v));
    for_each_query(attention, qkv, |Query { token, q_col, kv_col, keys, .. }| {
        let d_probability = |key: &Key| {
            key.dropout
                * sum(attention.head_dim, |d| {
                    get(d_out, token, q_col + d) * get(&qkv.v, key.token, kv_col + d)
                })
        };
        let expected: f64 = keys.iter().map(|key| key.probability * d_probability(key)).sum();
        for key in &keys {
            let d_score = key.probability * (d_probability(key) - expected) * f64::from(attention.scale);
            for d in 0..attention.head_dim {
                d_q[token][q_col + d] += d_score * get(&qkv.k, key.token, kv_col + d);
                d_k[key.token][kv_col + d] += d_score * get(&qkv.q, token, q_col + d);
                d_v[key.token][kv_col + d] += key.probability * key.dropout * get(d_out, token, q_col + d);
            }
        }
    });
    fill(&d_qkv.q, |i, j| d_q[i][j])?;
    fill(&d_qkv.k, |i, j| d_k[i][j])?;
    fill(&d_qkv.v, |i, j| d_v[i][j])
}
