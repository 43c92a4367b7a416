//! Which tensors a run saves, and PEFT's names for them.

use crate::decoder::Decoder;
use crate::layers::head::HEAD_WEIGHT;
use crate::params::adapters::{Adapter, TrainableTokens};

/// What PEFT puts before the names of an adapter's tensors.
pub const PEFT_PREFIX: &str = "base_model.model.";

impl Decoder {
    pub fn adapter_of(&self, weight: usize) -> Option<&Adapter> {
        self.adapters.iter().find(|adapter| adapter.weight == weight)
    }

    pub fn trainable_tokens_of(&self, table: usize) -> Option<&TrainableTokens> {
        self.trainable_tokens.iter().find(|tokens| tokens.table == table)
    }

    /// Returns PEFT's name for a vocabulary table, inside the layer that wraps its module.
    pub fn peft_name(&self, table: usize) -> String {
        let wrapper = match (self.adapter_of(table), self.trainable_tokens_of(table)) {
            (Some(_), _) => "base_layer.",
            (_, Some(_)) => "token_adapter.base_layer.",
            _ => "",
        };
        format!("{PEFT_PREFIX}{}.{wrapper}weight", self.parameters[table].module())
    }

    /// Lists the trained tensors of a saved model or adapter, each by its name there and its parameter index.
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
}
