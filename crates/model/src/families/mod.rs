//! A file per family, each stating only how its `config.json` maps onto the one decoder.
//!
//! The defaults in these files are those of transformers' config classes.

mod gpt2;
mod llama;
mod mistral;
mod opt;
mod qwen2;
mod qwen3;
mod smollm3;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

type ReadSpec = fn(HfConfig) -> Result<ModelSpec>;

/// The registry: each `model_type` with the function that reads its config.
const FAMILIES: &[(&str, ReadSpec)] = &[
    ("gpt2", gpt2::spec),
    ("llama", llama::spec),
    // transformers saves a Mistral that has `layer_types` under this name.
    ("ministral", mistral::spec),
    ("mistral", mistral::spec),
    ("opt", opt::spec),
    ("qwen2", qwen2::spec),
    ("qwen3", qwen3::spec),
    ("smollm3", smollm3::spec),
];

impl ModelSpec {
    /// Reads a `config.json` of transformers 4 or 5.
    pub fn from_config(config: &Value) -> Result<Self> {
        let config = HfConfig(config);
        let known = FAMILIES.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
        let model_type: String = config
            .optional("model_type")?
            .with_context(|| format!("`model_type` is missing; it must be one of {known}"))?;
        let Some((_, read_spec)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
            bail!("`model_type` is {model_type:?}, which is not implemented; {known} are");
        };
        config.refuse("quantization_config", "start from the model's unquantised weights")?;
        config.refuse("pruned_heads", "start from a model with all its heads")?;
        config.refuse("add_cross_attention", "only decoder-only models can be trained")?;
        ensure!(config.or("is_causal", true)?, "`is_causal` is false; only causal attention is implemented");
        read_spec(config)
    }
}
