//! The language models of Qwen2.5-VL and Qwen3-VL. On text the three axes of their RoPE share one position, so they
//! are Qwen2 and Qwen3 with other defaults.

use anyhow::Result;

use super::llama::{self, Biases, Defaults};
use super::{qwen2, qwen3};
use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

const QWEN2_5: Defaults = Defaults {
    vocab_size: 152_064,
    hidden_size: 8192,
    intermediate_size: 29568,
    num_hidden_layers: 80,
    num_attention_heads: 64,
    num_key_value_heads: Some(8),
    rms_norm_eps: 1e-5,
    rope_theta: 1_000_000.0,
    ..qwen2::DEFAULTS
};
const QWEN3: Defaults =
    Defaults { max_position_embeddings: 128_000, rope_theta: 500_000.0, ..qwen3::DEFAULTS };

pub(super) fn qwen2_5_spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = llama::base(config, QWEN2_5, Biases { qkv: true, ..Biases::default() })?;
    qwen2::set_windows(config, &mut model, 80)?;
    Ok(model)
}

pub(super) fn qwen3_spec(config: HfConfig) -> Result<ModelSpec> {
    qwen3::base(config, QWEN3)
}
