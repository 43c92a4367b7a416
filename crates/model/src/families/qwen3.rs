//! Qwen3: Qwen2 without its biases, and with a norm on each head of the queries and keys.

use anyhow::Result;

use super::llama::Defaults;
use super::qwen2;
use crate::families::config::Config;
use crate::spec::{Biases, ModelSpec};

pub(super) fn describe(config: Config) -> Result<ModelSpec> {
    let mut model = qwen2::base(config, Defaults { head_dim: Some(128), ..qwen2::DEFAULTS })?;
    model.norms.on_queries_and_keys = true;
    model.biases = Biases { mlp: false, ..Biases::everywhere(config.or("attention_bias", false)?) };
    Ok(model)
}
