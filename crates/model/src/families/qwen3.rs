//! Qwen3: Qwen2 without its biases, and with QK norm.

use anyhow::Result;

use super::llama::{self, Biases, Defaults};
use super::qwen2;
use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

pub(super) const DEFAULTS: Defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = base(config, DEFAULTS)?;
    qwen2::set_windows(config, &mut model, 28)?;
    Ok(model)
}

/// Returns a Llama with QK norm.
pub(super) fn base(config: HfConfig, defaults: Defaults) -> Result<ModelSpec> {
    let mut model = llama::base(config, defaults, Biases::of_attention(config)?)?;
    llama::add_qk_norms(&mut model, llama::rms_norm(config, defaults)?);
    Ok(model)
}
