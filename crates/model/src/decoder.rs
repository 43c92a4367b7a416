//! The decoder: a chain of units and the list of their parameters.

use anyhow::Result;
use kernels::Dtype;

use crate::layers::{Block, Embedding, Head};
use crate::parameters::Scope;
use crate::{Batch, Description, Environment, Parameter, Sequence};

/// Unit 0 is the embedding, block i is unit i + 1, and the head is the last.
pub struct Decoder {
    pub description: Description,
    pub parameters: Vec<Parameter>,
    pub embedding: Embedding,
    pub blocks: Vec<Block>,
    pub head: Head,
}

impl Decoder {
    pub fn new(description: Description) -> Self {
        fn scope(parameters: &mut Vec<Parameter>, unit: usize, prefix: String) -> Scope<'_> {
            Scope { parameters, unit, prefix }
        }
        let (model, names, mut parameters) = (&description, description.names, Vec::new());
        let embedding = Embedding::declare(scope(&mut parameters, 0, format!("{}.", names.base)), model);
        let block = |(index, &span)| {
            let prefix = format!("{}.{}.{index}.", names.base, names.blocks);
            Block::declare(scope(&mut parameters, index + 1, prefix), model, span)
        };
        let blocks: Vec<_> = model.attention.iter().enumerate().map(block).collect();
        let head =
            Head::declare(scope(&mut parameters, blocks.len() + 1, String::new()), model, embedding.tokens);
        Self { description, parameters, embedding, blocks, head }
    }

    pub fn units(&self) -> usize {
        self.blocks.len() + 2
    }

    /// The token embedding's parameter, if the head uses it too.
    pub fn tied_parameter(&self) -> Option<usize> {
        self.description.tied.then_some(self.embedding.tokens.index)
    }

    /// Parameters that are not in a lookup table: those that transformers counts operations by.
    pub fn parameters_outside_tables(&self) -> usize {
        let names = self.description.names;
        let tables = [names.tokens, names.positions].map(|table| format!("{}.{table}.weight", names.base));
        self.parameters
            .iter()
            .filter(|parameter| !tables.contains(&parameter.name))
            .map(Parameter::elements)
            .sum()
    }

    /// The sequences have at least one target among them.
    pub fn batch(&self, environment: &Environment, sequences: &[Sequence]) -> Result<Batch> {
        Batch::new(environment, sequences, self.description.padding_token)
    }

    /// Bytes that one block keeps for each token between its forward and its backward pass.
    pub fn kept_bytes_per_token(&self, compute: Dtype, recompute: bool) -> usize {
        let Description { width, heads, mlp_width, names, norms, .. } = self.description;
        if recompute {
            return 4 * width;
        }
        let (q, kv) = (heads.query * heads.dim, heads.key_value * heads.dim);
        let head_norms = usize::from(norms.on_queries_and_keys);
        let branches = 2 * width
            + 2 * (q + kv)
            + head_norms * (q + kv)
            + mlp_width * (1 + usize::from(names.mlp_up.is_some()));
        let norm_inputs_and_stats =
            2 * (width + 2) + heads.query + head_norms * 2 * (heads.query + heads.key_value);
        branches * compute.bytes() + 4 * norm_inputs_and_stats
    }

    /// Bytes of the logits that exist at once in a micro-batch of `tokens`.
    pub fn logit_bytes(&self, compute: Dtype, tokens: usize) -> usize {
        tokens.min(self.head.chunk_rows()) * self.description.vocabulary * compute.bytes()
    }
}
