//! Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and an optional window on late layers.

use anyhow::Result;

use super::llama::{self, Defaults};
use crate::families::config::Config;
use crate::spec::{Biases, ModelSpec};

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab_size: 151_936,
    intermediate_size: 22016,
    max_positions: 32768,
    kv_heads: Some(32),
    head_dim: None,
};

pub(super) fn describe(config: Config) -> Result<ModelSpec> {
    Ok(ModelSpec { biases: Biases { qkv: true, ..Biases::default() }, ..base(config, DEFAULTS)? })
}

pub(super) fn base(config: Config, defaults: Defaults) -> Result<ModelSpec> {
    let mut model = llama::base(config, defaults)?;
    let window = if config.or("use_sliding_window", false)? {
        config.nullable_size("sliding_window", Some(4096))?
    } else {
        None
    };
    llama::set_windows(config, &mut model.attention, window, config.or("max_window_layers", 28)?)?;
    Ok(model)
}
