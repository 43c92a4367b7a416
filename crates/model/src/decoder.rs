//! The decoder: a chain of units and the list of their parameters.

use anyhow::Result;
use serde_json::Value;

use crate::layers::{Block, Embedding, Head};
use crate::lora::{Adapter, Origin, Selection};
use crate::parameters::{Registry, Role};
use crate::{Batch, Description, Environment, HEAD_WEIGHT, Parameter, Sequence};

/// What PEFT puts before the names of an adapter's tensors.
const PEFT_PREFIX: &str = "base_model.model.";

/// Unit 0 is the embedding, block i is unit i + 1, and the head is the last.
pub struct Decoder {
    pub description: Description,
    pub parameters: Vec<Parameter>,
    pub adapters: Vec<Adapter>,
    /// Under LoRA, what `adapter_config.json` should say.
    pub adapter_config: Option<Value>,
    pub embedding: Embedding,
    pub blocks: Vec<Block>,
    pub head: Head,
}

impl Decoder {
    /// Every parameter trains.
    pub fn new(description: Description) -> Self {
        Self::declare(description, Registry::default())
    }

    /// Frozen, but for what `config`, an object with the fields of PEFT's `LoraConfig`, adds or names.
    pub fn with_lora(description: Description, config: &Value, origin: Origin) -> Result<Self> {
        let base = Self::new(description);
        let lora = Some(Selection::new(&base, config, origin)?);
        Ok(Self::declare(base.description, Registry { lora, ..Registry::default() }))
    }

    fn declare(description: Description, mut registry: Registry) -> Self {
        let (model, names) = (&description, description.names);
        let embedding = Embedding::declare(registry.scope(0, format!("{}.", names.base)), model);
        let block = |index| {
            let prefix = format!("{}.{}.{index}.", names.base, names.blocks);
            Block::declare(registry.scope(index + 1, prefix), model, index)
        };
        let blocks: Vec<_> = (0..model.attention.len()).map(block).collect();
        let head = Head::declare(registry.scope(blocks.len() + 1, String::new()), model, embedding.tokens);
        let Registry { lora, parameters, adapters } = registry;
        let adapter_config = lora.map(|lora| lora.config);
        Self { description, parameters, adapters, adapter_config, embedding, blocks, head }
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
        self.description.tied.then_some(self.embedding.tokens.index)
    }

    /// The tensors of the file that a run leaves, each with its parameter: a whole model, or PEFT's adapter.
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
    pub fn batch(&self, environment: &Environment, sequences: &[Sequence]) -> Result<Batch> {
        Batch::new(environment, sequences, self.description.padding_token)
    }
}
