//! A file per family, each stating only how its `config.json` maps onto the one decoder.
//!
//! The defaults in these files are those of transformers' config classes.

pub(crate) mod config;
mod gpt2;
mod llama;
mod mistral;
mod opt;
mod qwen2;
mod qwen3;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::ModelSpec;
use crate::families::config::Config;

type Describe = fn(Config) -> Result<ModelSpec>;

/// By `model_type`.
const FAMILIES: [(&str, Describe); 7] = [
    ("gpt2", gpt2::describe),
    ("llama", llama::describe),
    // What transformers calls a Mistral with `layer_types`, once it has loaded one.
    ("ministral", mistral::describe),
    ("mistral", mistral::describe),
    ("opt", opt::describe),
    ("qwen2", qwen2::describe),
    ("qwen3", qwen3::describe),
];

impl ModelSpec {
    /// Reads a `config.json` of transformers 4 or 5.
    pub fn from_config(config: &Value) -> Result<Self> {
        let (config, known) = (Config(config), FAMILIES.map(|(name, _)| name).join(", "));
        let model_type: String = config
            .optional("model_type")?
            .with_context(|| format!("`model_type` is missing; it must be one of {known}"))?;
        let (_, describe) =
            FAMILIES.into_iter().find(|(name, _)| *name == model_type).with_context(|| {
                format!("`model_type` is {model_type:?}, which is not implemented; {known} are")
            })?;
        config.refuse("quantization_config", "start from the model's unquantised weights")?;
        config.refuse("pruned_heads", "start from a model with all its heads")?;
        config.refuse("add_cross_attention", "only decoder-only models can be trained")?;
        ensure!(config.or("is_causal", true)?, "`is_causal` is false; only causal attention is implemented");
        describe(config)
    }
}
