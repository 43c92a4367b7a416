//! A file per family, each stating only how its `config.json` maps onto the one decoder.
//!
//! The defaults in these files are those of transformers' config classes.

mod gemma;
mod gemma4;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod layer_types;
mod lfm2;
mod llama;
mod ministral3;
mod mistral;
mod moe;
mod olmo3;
mod opt;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen_moe;
mod qwen_vl;
mod smollm3;
mod wrappers;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use wrappers::WRAPPERS;

use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

type ReadSpec = fn(HfConfig) -> Result<ModelSpec>;

/// The registry: each `model_type` with the function that reads its config.
const FAMILIES: &[(&str, ReadSpec)] = &[
    ("gemma", gemma::spec),
    ("gemma2", gemma::gemma2_spec),
    ("gemma3_text", gemma::gemma3_spec),
    ("gemma4_text", gemma4::spec),
    ("gemma4_unified_text", gemma4::unified_spec),
    ("gpt2", gpt2::spec),
    ("gpt_neox", gpt_neox::spec),
    ("gpt_oss", gpt_oss::spec),
    ("granite", granite::spec),
    ("granitemoehybrid", granite::hybrid_spec),
    ("lfm2", lfm2::spec),
    ("llama", llama::spec),
    // transformers saves a Mistral that has `layer_types` under this name.
    ("ministral", mistral::spec),
    ("ministral3", ministral3::spec),
    ("mistral", mistral::spec),
    ("olmo3", olmo3::spec),
    ("opt", opt::spec),
    ("phi3", phi3::spec),
    ("qwen2", qwen2::spec),
    ("qwen2_5_vl_text", qwen_vl::qwen2_5_spec),
    ("qwen3", qwen3::spec),
    ("qwen3_5_moe_text", qwen_moe::qwen3_5_spec),
    ("qwen3_5_text", qwen3_5::spec),
    ("qwen3_moe", qwen_moe::qwen3_spec),
    ("qwen3_vl_text", qwen_vl::qwen3_spec),
    ("smollm3", smollm3::spec),
];

impl ModelSpec {
    /// Reads a `config.json` of transformers 4 or 5.
    pub fn from_config(config: &Value) -> Result<Self> {
        let config = HfConfig(config);
        let model_type: String = config
            .optional("model_type")?
            .with_context(|| format!("`model_type` is missing; it must be one of {}", known_types()))?;
        match WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type) {
            Some(wrapper) => {
                refuse_common_fields(config)?;
                wrapper.spec(config)
            }
            None => language_model(&model_type, config),
        }
    }
}

fn language_model(model_type: &str, config: HfConfig) -> Result<ModelSpec> {
    let Some((_, read_spec)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        bail!("`model_type` is {model_type:?}, which is not implemented; {} are", known_types());
    };
    refuse_common_fields(config)?;
    read_spec(config)
}

fn refuse_common_fields(config: HfConfig) -> Result<()> {
    let method = config.0["quantization_config"]["quant_method"].as_str();
    if !matches!(method, Some("bitsandbytes" | "fp8" | "mxfp4")) {
        config.refuse(
            "quantization_config",
            "only bitsandbytes, FP8 and MXFP4 are read, so start from the model's unquantised weights",
        )?;
    }
    config.refuse("pruned_heads", "start from a model with all its heads")?;
    config.refuse("add_cross_attention", "only decoder-only models can be trained")?;
    ensure!(config.or("is_causal", true)?, "`is_causal` is false; only causal attention is implemented");
    Ok(())
}

pub(crate) fn language_models() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|&(name, _)| name)
}

fn known_types() -> String {
    let wrappers = WRAPPERS.iter().map(|wrapper| wrapper.model_type);
    let mut types: Vec<&str> = language_models().chain(wrappers).collect();
    types.sort_unstable();
    types.join(", ")
}
