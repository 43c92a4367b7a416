//! Qwen3: Qwen2 without its biases, and with QK norm.

use anyhow::Result;

use super::llama::{self, Biases, Defaults};
use super::qwen2;
use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let bias = config.or("attention_bias", false)?;
    let biases = Biases { qkv: bias, o_proj: bias, mlp: false };
    let mut model = qwen2::base(config, Defaults { head_dim: Some(128), ..qwen2::DEFAULTS }, biases)?;
    for (_, attention) in model.attentions_mut() {
        attention.q_norm = Some(llama::rms_norm(config, "self_attn.q_norm")?);
        attention.k_norm = Some(llama::rms_norm(config, "self_attn.k_norm")?);
    }
    Ok(model)
}
