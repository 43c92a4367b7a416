//! Which tensors a run saves, and PEFT's names for them.

use super::config::is_within;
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

    /// Returns PEFT's name for a frozen parameter, inside any layer that wraps its module.
    pub fn peft_name(&self, index: usize) -> String {
        let wrapper = match (self.adapter_of(index), self.trainable_tokens_of(index)) {
            (Some(_), _) => "base_layer.",
            (_, Some(_)) => "token_adapter.base_layer.",
            _ => "",
        };
        let (module, name) = (self.parameters[index].module(), &self.parameters[index].name);
        format!("{PEFT_PREFIX}{module}.{wrapper}{}", &name[module.len() + 1..])
    }

    /// Lists the frozen parameters that are saved with an adapter: the saved tables, and the buffers of the modules
    /// that train whole, without which PEFT does not load those.
    pub fn saved_frozen(&self) -> Vec<usize> {
        let saved = self.adapter_config.iter().filter_map(|config| config["modules_to_save"].as_array());
        let saved: Vec<&str> = saved.flatten().filter_map(|name| name.as_str()).collect();
        let buffers = self.parameters.iter().zip(0..).filter(|(parameter, _)| {
            parameter.is_buffer() && saved.iter().any(|name| is_within(&parameter.name, name))
        });
        self.saved_tables.iter().copied().chain(buffers.map(|(_, index)| index)).collect()
    }

    /// Lists the trained tensors of an adapter, each by its name there and its parameter index.
    pub fn saved_tensors(&self) -> Vec<(String, usize)> {
        let trainable = self.parameters.iter().zip(0..).filter(|(parameter, _)| parameter.trainable);
        let named = trainable.map(|(parameter, index)| (parameter.name.as_str(), index));
        // Unlike transformers, PEFT wants a tied tensor under both of its names.
        let tied = self.tied_parameter().filter(|&index| self.parameters[index].trainable);
        let named = named.chain(tied.map(|index| (HEAD_WEIGHT, index)));
        named.map(|(name, index)| (format!("{PEFT_PREFIX}{name}"), index)).collect()
    }
}
