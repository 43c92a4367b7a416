//! Everything about a model that changes its mathematics or its tensors' names.

use kernels::{Activation, NormKind};

use crate::rope::Rope;

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub(crate) names: &'static Names,
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    /// Where it differs from `hidden_size`, a projection follows the embedding and another precedes the head.
    pub(crate) embedding_size: usize,
    /// Whether the head's weight is the token embedding.
    pub(crate) tied: bool,
    /// The embedding row that lookups give no gradient.
    pub(crate) padding_token: Option<u32>,
    pub(crate) positions: Positions,
    pub(crate) heads: Heads,
    /// One for each block.
    pub(crate) attention: Vec<AttentionSpan>,
    pub(crate) intermediate_size: usize,
    pub(crate) activation: Activation,
    pub(crate) norms: Norms,
    pub(crate) biases: Biases,
    pub(crate) dropout: DropoutRates,
}

impl ModelSpec {
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The same model with so many rows in its embedding and its head.
    pub fn with_vocab_size(self, vocab_size: usize) -> Self {
        Self { vocab_size, ..self }
    }

    /// Whether the head's weight is the token embedding.
    pub fn is_tied(&self) -> bool {
        self.tied
    }

    /// The embedding row that lookups give no gradient, and that transformers starts at zero.
    pub fn padding_token(&self) -> Option<u32> {
        self.padding_token
    }

    /// The number of query heads, and the width of each.
    pub fn query_heads(&self) -> (usize, usize) {
        (self.heads.query, self.heads.dim)
    }

    /// Bytes of the rotary table for sequences of up to `longest` tokens.
    pub fn rotary_bytes(&self, longest: usize) -> usize {
        if let Positions::Rope(_) = self.positions { 4 * longest * self.heads.dim } else { 0 }
    }

    /// The longest sequence that a learned position table covers.
    pub fn max_positions(&self) -> Option<usize> {
        match self.positions {
            Positions::Learned { count, .. } => Some(count),
            Positions::Rope(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Positions {
    /// Position p is row p + `offset` of a table with `count + offset` rows.
    Learned {
        count: usize,
        offset: usize,
    },
    Rope(Rope),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Heads {
    pub(crate) query: usize,
    pub(crate) key_value: usize,
    pub(crate) dim: usize,
}

/// What may differ between blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionSpan {
    pub(crate) scale: f32,
    pub(crate) window: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Norms {
    pub(crate) kind: NormKind,
    pub(crate) epsilon: f32,
    /// Whether a norm has a weight, and a LayerNorm a bias too.
    pub(crate) affine: bool,
    /// Whether a block's norms follow the residual sums instead of preceding the branches.
    pub(crate) after_residual: bool,
    pub(crate) before_head: bool,
    /// Whether each head of the queries and keys is normalised before it is rotated.
    pub(crate) on_queries_and_keys: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Biases {
    pub(crate) qkv: bool,
    pub(crate) attention_out: bool,
    pub(crate) mlp: bool,
}

impl Biases {
    pub(crate) fn everywhere(present: bool) -> Self {
        Self { qkv: present, attention_out: present, mlp: present }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct DropoutRates {
    pub(crate) embedding: f32,
    pub(crate) attention: f32,
    /// On each branch's output, before it joins the residual stream.
    pub(crate) residual: f32,
}

/// Module names as transformers has them.
#[derive(Debug, PartialEq)]
pub(crate) struct Names {
    /// The prefix of all but the head. Checkpoints of the bare model lack its first part.
    pub(crate) base: &'static str,
    pub(crate) tokens: &'static str,
    /// Of the learned table, if the family has one.
    pub(crate) positions: &'static str,
    pub(crate) blocks: &'static str,
    pub(crate) final_norm: &'static str,
    pub(crate) attention_norm: &'static str,
    pub(crate) qkv: QkvNames,
    pub(crate) attention_out: &'static str,
    pub(crate) mlp_norm: &'static str,
    /// The projection that is activated.
    pub(crate) mlp_in: &'static str,
    /// The one that multiplies it, in a gated MLP.
    pub(crate) mlp_up: Option<&'static str>,
    pub(crate) mlp_out: &'static str,
    /// Whether a block's weights are stored [in, out] instead of [out, in].
    pub(crate) input_major: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum QkvNames {
    Separate([&'static str; 3]),
    /// One weight whose outputs are the queries, the keys and the values, in that order.
    Fused(&'static str),
}
