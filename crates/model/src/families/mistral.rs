//! Mistral: Llama with no biases and a sliding window.

use anyhow::Result;

use super::layer_types;
use super::llama::{self, Biases, Defaults};
use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

const DEFAULTS: Defaults = Defaults {
    intermediate_size: 14336,
    num_key_value_heads: Some(8),
    max_position_embeddings: 131_072,
    ..llama::DEFAULTS
};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = llama::base(config, DEFAULTS, Biases::default())?;
    layer_types::set_windows(
        config,
        &mut model,
        config.nullable_size("sliding_window", Some(4096))?,
        |_| true,
    )?;
    Ok(model)
}
