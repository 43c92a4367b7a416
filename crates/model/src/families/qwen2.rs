//! Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and an optional window on late layers.

use anyhow::Result;

use super::layer_types;
use super::llama::{self, Biases, Defaults};
use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab_size: 151_936,
    intermediate_size: 22016,
    num_key_value_heads: Some(32),
    max_position_embeddings: 32768,
    ..llama::DEFAULTS
};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = llama::base(config, DEFAULTS, Biases { qkv: true, ..Biases::default() })?;
    set_windows(config, &mut model, 28)?;
    Ok(model)
}

/// `max_window_layers` is the default of that field, which is the first layer that slides.
pub(super) fn set_windows(config: HfConfig, model: &mut ModelSpec, max_window_layers: usize) -> Result<()> {
    let window = if config.or("use_sliding_window", false)? {
        config.nullable_size("sliding_window", Some(4096))?
    } else {
        None
    };
    let first_sliding_layer = config.or("max_window_layers", max_window_layers)?;
    layer_types::set_windows(config, model, window, |layer| layer >= first_sliding_layer)
}
