//! The decoder: a chain of units and the list of their parameters.

use anyhow::Result;
use serde_json::Value;

use crate::layers::{Block, Embedding, Head};
use crate::lora::{Adapter, LoraSource, PEFT_PREFIX, Selection, TokenRows};
use crate::params::{Registry, Role};
use crate::{Batch, HEAD_WEIGHT, ModelSpec, Parameter, Runtime, Sequence};

/// Unit 0 is the embedding, block i is unit i + 1, and the head is the last.
pub struct Decoder {
    pub spec: ModelSpec,
    pub parameters: Vec<Parameter>,
    pub adapters: Vec<Adapter>,
    pub token_rows: Vec<TokenRows>,
    /// Frozen [vocabulary tables](Self::vocabulary_tables) that are saved with the adapter, since the base has others.
    pub saved_tables: Vec<usize>,
    /// Under LoRA, what `adapter_config.json` should say.
    pub adapter_config: Option<Value>,
    pub embedding: Embedding,
    pub blocks: Vec<Block>,
    pub head: Head,
}

impl Decoder {
    /// Every parameter trains.
    pub fn new(spec: ModelSpec) -> Self {
        Self::declare(spec, Registry::default())
    }

    /// Frozen, but for what `config`, an object with the fields of PEFT's `LoraConfig`, adds or names.
    /// If that treats a tied head and embedding differently, the head becomes a parameter of its own.
    pub fn with_lora(spec: ModelSpec, config: &Value, origin: LoraSource) -> Result<Self> {
        let (lora, spec) = Selection::new(spec, config, origin)?;
        Ok(Self::declare(spec, Registry { lora: Some(lora), ..Registry::default() }))
    }

    fn declare(spec: ModelSpec, mut registry: Registry) -> Self {
        let (model, names) = (&spec, spec.names);
        let embedding = Embedding::declare(registry.scope(0, format!("{}.", names.base)), model);
        let block = |index| {
            let prefix = format!("{}.{}.{index}.", names.base, names.blocks);
            Block::declare(registry.scope(index + 1, prefix), model, index)
        };
        let blocks: Vec<_> = (0..model.attention.len()).map(block).collect();
        let head = Head::declare(registry.scope(blocks.len() + 1, String::new()), model, &embedding);
        let Registry { lora, parameters, adapters, token_rows } = registry;
        let adapter_config = lora.map(|lora| lora.config);
        let saved_tables = Vec::new();
        Self { spec, parameters, adapters, token_rows, saved_tables, adapter_config, embedding, blocks, head }
    }

    pub fn units(&self) -> usize {
        self.blocks.len() + 2
    }

    /// The backward pass ends with this unit: nothing below it trains.
    pub fn lowest_trainable_unit(&self) -> usize {
        self.parameters.iter().find(|parameter| parameter.trainable).map_or(0, |parameter| parameter.unit)
    }

    /// The token embedding's parameter, if the head uses it too.
    pub fn tied_parameter(&self) -> Option<usize> {
        self.spec.tied.then_some(self.embedding.tokens.index)
    }

    /// The parameters that have a row for each token: the embedding, and then the head unless it is tied.
    pub fn vocabulary_tables(&self) -> impl Iterator<Item = usize> + use<> {
        let head = self.parameters.iter().position(|parameter| parameter.role == Role::Head);
        std::iter::once(self.embedding.tokens.index).chain(head)
    }

    pub fn adapter_of(&self, weight: usize) -> Option<&Adapter> {
        self.adapters.iter().find(|adapter| adapter.weight == weight)
    }

    pub fn token_rows_of(&self, table: usize) -> Option<&TokenRows> {
        self.token_rows.iter().find(|rows| rows.table == table)
    }

    /// PEFT's name for a vocabulary table, inside the layer that wraps its module.
    pub fn peft_name(&self, index: usize) -> String {
        let wrapper = match (self.adapter_of(index), self.token_rows_of(index)) {
            (Some(_), _) => "base_layer.",
            (_, Some(_)) => "token_adapter.base_layer.",
            _ => "",
        };
        format!("{PEFT_PREFIX}{}.{wrapper}weight", self.parameters[index].module())
    }

    /// The trained tensors of the file that a run leaves, each with its parameter: a whole model, or PEFT's adapter.
    pub fn saved_tensors(&self) -> Vec<(String, usize)> {
        let trainable = self.parameters.iter().zip(0..).filter(|(parameter, _)| parameter.trainable);
        let named = trainable.map(|(parameter, index)| (parameter.name.as_str(), index));
        if self.adapter_config.is_none() {
            return named.map(|(name, index)| (name.to_owned(), index)).collect();
        }
        // Unlike transformers, PEFT wants a tied tensor under both of its names.
        let tied = self.tied_parameter().filter(|&index| self.parameters[index].trainable);
        let named = named.chain(tied.map(|index| (HEAD_WEIGHT, index)));
        named.map(|(name, index)| (format!("{PEFT_PREFIX}{name}"), index)).collect()
    }

    /// Parameters that are not in a lookup table: those that transformers counts operations by.
    pub fn parameters_outside_tables(&self) -> usize {
        self.parameters
            .iter()
            .filter(|parameter| parameter.role != Role::Table)
            .map(Parameter::elements)
            .sum()
    }

    /// The sequences have at least one target among them.
    pub fn batch(&self, runtime: &Runtime, sequences: &[Sequence]) -> Result<Batch> {
        Batch::new(runtime, sequences, self.spec.padding_token)
    }
}
