//! Qwen3.5, and the dense Qwen3.6 and Qwen3.8: three gated delta nets to each gated attention.

use anyhow::{Result, ensure};
use kernels::{DeltaHeads, MAX_DELTA_KEY_DIM};

use super::layer_types;
use super::llama::{self, Biases, Defaults};
use crate::hf_config::{HfConfig, MAX_SIZE};
use crate::layers::conv::ConvSpec;
use crate::layers::norm::NormSpec;
use crate::mixers::MixerSpec;
use crate::mixers::attention::QkvSpec;
use crate::mixers::delta_net::DeltaNetSpec;
use crate::rope::{PARTIAL_FACTOR, RopeParameters, RopeSpec};
use crate::spec::{LoraDefaults, ModelSpec};

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab_size: 248_320,
    intermediate_size: 12288,
    num_attention_heads: 16,
    num_key_value_heads: Some(4),
    head_dim: Some(256),
    max_position_embeddings: 32768,
    zero_centered_norms: true,
    ..llama::DEFAULTS
};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    base(config, DEFAULTS)
}

pub(super) fn base(config: HfConfig, defaults: Defaults) -> Result<ModelSpec> {
    let mut model = llama::without_ropes(config, defaults, Biases::of_attention(config)?)?;
    let norm = llama::rms_norm(config, defaults)?;
    llama::add_qk_norms(&mut model, norm);
    for (_, attention) in model.attentions_mut() {
        if let QkvSpec::Separate { q, k, v: Some(v) } = attention.qkv {
            attention.qkv = QkvSpec::Gated { q, k, v };
        }
    }
    let rope = RopeParameters::flat(config)?.or("rope_theta", defaults.rope_theta).or(PARTIAL_FACTOR, 0.25);
    let (head_dim, max_positions) = llama::rope_sizes(config, defaults)?;
    model.ropes = vec![RopeSpec::partial(&rope, head_dim, max_positions)?];

    let delta_net = DeltaNetSpec {
        module: "linear_attn",
        heads: delta_heads(config)?,
        conv: ConvSpec {
            module: "conv1d",
            width: ConvSpec::width_from(config, "linear_conv_kernel_dim", 4)?,
            bias: false,
            activation: config.activation("hidden_act", "silu")?,
        },
        norm: NormSpec { zero_centered: false, ..norm },
    };
    let period = config.size("full_attention_interval", 4)?;
    let is_linear = layer_types::which_are(config, "linear_attention", model.layers.len(), |layer| {
        (layer + 1) % period != 0
    })?;
    for (layer, _) in model.layers.iter_mut().zip(is_linear).filter(|&(_, is_linear)| is_linear) {
        layer[0].mixer = MixerSpec::DeltaNet(delta_net);
    }
    model.lora = LoraDefaults::on(&["q_proj", "v_proj", "in_proj_qkv"]);
    Ok(model)
}

fn delta_heads(config: HfConfig) -> Result<DeltaHeads> {
    let heads = DeltaHeads {
        key_heads: config.size("linear_num_key_heads", 16)?,
        value_heads: config.size("linear_num_value_heads", 32)?,
        key_dim: config.size("linear_key_head_dim", 128)?,
        value_dim: config.size("linear_value_head_dim", 128)?,
    };
    let DeltaHeads { key_heads, value_heads, key_dim, value_dim } = heads;
    ensure!(
        value_heads.is_multiple_of(key_heads),
        "`linear_num_key_heads` is {key_heads}, which does not divide {value_heads} value heads"
    );
    ensure!(
        key_dim <= MAX_DELTA_KEY_DIM,
        "`linear_key_head_dim` is {key_dim}; the most is {MAX_DELTA_KEY_DIM}"
    );
    ensure!(
        value_heads * value_dim.max(key_dim) <= MAX_SIZE,
        "{value_heads} value heads of size {value_dim} are too large"
    );
    Ok(heads)
}
