//! SmolLM3: Llama in which some layers have no RoPE (NoPE), and may have a sliding window in its place.

use anyhow::{Result, ensure};

use super::layer_types;
use super::llama::{self, Biases, Defaults};
use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 128_256,
    hidden_size: 2048,
    num_hidden_layers: 36,
    num_attention_heads: 16,
    num_key_value_heads: Some(4),
    max_position_embeddings: 32768,
    rope_theta: 2_000_000.0,
    tie_word_embeddings: true,
    pad_token_id: Some(128_004),
    ..llama::DEFAULTS
};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = llama::base(config, DEFAULTS, Biases::from_config(config)?)?;
    let has_rope = has_rope(config, model.layers.len())?;
    for (layer, attention) in model.attentions_mut() {
        if !has_rope[layer] {
            attention.set_rope(None);
        }
    }
    let window =
        if config.or("use_sliding_window", false)? { config.optional_size("sliding_window")? } else { None };
    layer_types::set_windows(config, &mut model, window, |layer| !has_rope[layer])?;
    Ok(model)
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that does use RoPE.
fn has_rope(config: HfConfig, num_layers: usize) -> Result<Vec<bool>> {
    let Some(listed) = config.optional::<Vec<u8>>("no_rope_layers")? else {
        let interval = config.size("no_rope_layer_interval", 4)?;
        return Ok((1..=num_layers).map(|number| !number.is_multiple_of(interval)).collect());
    };
    ensure!(
        listed.len() >= num_layers,
        "`no_rope_layers` has {} entries for {num_layers} layers",
        listed.len()
    );
    Ok(listed.into_iter().map(|entry| entry != 0).collect())
}
