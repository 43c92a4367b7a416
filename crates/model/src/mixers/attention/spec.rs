//! What a family says about an attention sublayer.

use anyhow::{Result, ensure};

use crate::hf_config::MAX_SIZE;
use crate::layers::linear::LinearSpec;
use crate::layers::norm::NormSpec;

const MAX_HEAD_DIM: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionSpec {
    pub(crate) qkv: QkvSpec,
    pub(crate) output: LinearSpec,
    pub(crate) heads: Heads,
    /// The factor on the scores, before the softmax.
    pub(crate) scale: f32,
    /// With this cap c, each scaled score x becomes c · tanh(x / c).
    pub(crate) softcap: Option<f32>,
    /// The name of a learned logit for each head, which joins every softmax and has no value.
    pub(crate) sinks: Option<&'static str>,
    /// The sliding window: a token sees itself and the `window - 1` tokens before it.
    pub(crate) window: Option<usize>,
    /// Indices into the model's `ropes`. Without them, the queries and keys are not rotated.
    pub(crate) q_rope: Option<usize>,
    pub(crate) k_rope: Option<usize>,
    /// QK norm, over each head and before RoPE.
    pub(crate) q_norm: Option<NormSpec>,
    pub(crate) k_norm: Option<NormSpec>,
    pub(crate) v_norm: Option<NormSpec>,
    /// Whether those norms take all of a token's heads together.
    pub(crate) norms_span_heads: bool,
    /// The dropout rate of the probabilities.
    pub(crate) dropout: f32,
    /// Shared KV: this attention projects only queries, and reads the keys and values of this earlier layer.
    pub(crate) kv_from_layer: Option<usize>,
    /// Whether a later layer reads this one's keys and values.
    pub(crate) shares_kv: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QkvSpec {
    /// With no `v`, the values start as the keys do, before their norm and RoPE.
    Separate { q: LinearSpec, k: LinearSpec, v: Option<LinearSpec> },
    /// `q` makes each head's query and then its gate, whose sigmoid multiplies that head's output.
    Gated { q: LinearSpec, k: LinearSpec, v: LinearSpec },
    /// One weight holds the queries, the keys and the values, in that order.
    Fused(LinearSpec),
    /// One weight holds the query, the key and the value of each head in turn.
    FusedByHead(LinearSpec),
}

/// With fewer KV heads than query heads, this is grouped-query attention (GQA).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Heads {
    pub(crate) num_heads: usize,
    pub(crate) num_kv_heads: usize,
    pub(crate) head_dim: usize,
}

impl AttentionSpec {
    /// Returns full causal attention with the usual scale, 1/√head_dim, and nothing else.
    pub(crate) fn new(qkv: QkvSpec, output: LinearSpec, heads: Heads) -> Self {
        Self {
            qkv,
            output,
            heads,
            scale: (heads.head_dim as f64).powf(-0.5) as f32,
            softcap: None,
            sinks: None,
            window: None,
            q_rope: None,
            k_rope: None,
            q_norm: None,
            k_norm: None,
            v_norm: None,
            norms_span_heads: false,
            dropout: 0.0,
            kv_from_layer: None,
            shares_kv: false,
        }
    }

    /// Gives the queries and the keys the same RoPE.
    pub(crate) fn set_rope(&mut self, rope: Option<usize>) {
        (self.q_rope, self.k_rope) = (rope, rope);
    }
}

impl QkvSpec {
    /// Returns three projections under Llama's names.
    pub(crate) fn separate(bias: bool) -> Self {
        Self::Separate {
            q: LinearSpec::new("self_attn.q_proj", bias),
            k: LinearSpec::new("self_attn.k_proj", bias),
            v: Some(LinearSpec::new("self_attn.v_proj", bias)),
        }
    }
}

impl Heads {
    /// With no `head_dim`, the heads divide `hidden_size` among them.
    pub(crate) fn new(
        hidden_size: usize,
        num_heads: usize,
        num_kv_heads: usize,
        head_dim: Option<usize>,
    ) -> Result<Self> {
        ensure!(
            head_dim.is_some() || hidden_size.is_multiple_of(num_heads),
            "{num_heads} attention heads do not divide the hidden size, {hidden_size}"
        );
        ensure!(
            num_heads.is_multiple_of(num_kv_heads),
            "{num_kv_heads} key and value heads do not divide {num_heads} attention heads"
        );
        let head_dim = head_dim.unwrap_or(hidden_size / num_heads);
        ensure!(
            head_dim <= MAX_HEAD_DIM && num_heads * head_dim <= MAX_SIZE,
            "{num_heads} attention heads of size {head_dim} are too large"
        );
        Ok(Self { num_heads, num_kv_heads, head_dim })
    }

    /// The elements in one token's queries.
    pub(crate) fn query_size(self) -> usize {
        self.num_heads * self.head_dim
    }

    /// The elements in one token's keys, and in its values.
    pub(crate) fn kv_size(self) -> usize {
        self.num_kv_heads * self.head_dim
    }
}
