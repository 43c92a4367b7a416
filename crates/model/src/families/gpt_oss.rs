//! gpt-oss: attention with sinks and with a window in every other layer, and experts with biases and a clamped SwiGLU.

use anyhow::Result;
use kernels::Glu;

use super::llama::{self, Biases, Defaults};
use super::{layer_types, moe};
use crate::hf_config::HfConfig;
use crate::mixers::MixerSpec;
use crate::mixers::moe::MoeSpec;
use crate::rope::{ORIGINAL_POSITIONS, RopeParameters, RopeSpec};
use crate::spec::ModelSpec;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 201_088,
    hidden_size: 2880,
    intermediate_size: 2880,
    num_hidden_layers: 36,
    num_attention_heads: 64,
    num_key_value_heads: Some(8),
    head_dim: Some(64),
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-5,
    rope_theta: 150_000.0,
    ..llama::DEFAULTS
};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let bias = config.or("attention_bias", true)?;
    let mut model = llama::without_ropes(config, DEFAULTS, Biases { qkv: bias, o_proj: bias, mlp: false })?;
    let window = config.nullable_size("sliding_window", Some(128))?;
    layer_types::set_windows(config, &mut model, window, |layer| layer % 2 == 0)?;
    model.attentions_mut().for_each(|(_, attention)| attention.sinks = Some("self_attn.sinks"));

    let mut rope = RopeParameters::flat(config)?.or("rope_theta", DEFAULTS.rope_theta);
    if !RopeParameters::are_in(config) {
        rope = rope
            .with("rope_type", "yarn")
            .with("factor", 32)
            .with("truncate", false)
            .or(ORIGINAL_POSITIONS, 4096);
    }
    let (head_dim, max_positions) = llama::rope_sizes(config, DEFAULTS)?;
    model.ropes = vec![RopeSpec::new(&rope, head_dim, max_positions)?];

    let mut spec = MoeSpec::new(
        ("mlp.router", config.size("num_experts_per_tok", 4)?),
        ("mlp.experts", moe::expert_count(config, 128)?),
        config.size("intermediate_size", DEFAULTS.intermediate_size)?,
        Glu::Clamped {
            alpha: config.factor("swiglu_alpha", 1.702)?,
            limit: config.factor("swiglu_limit", 7.0)?,
        },
    )?;
    (spec.router.linear.bias, spec.experts.bias, spec.experts.fan_in_fan_out) = (true, true, true);
    model.layers.iter_mut().for_each(|layer| layer[1].mixer = MixerSpec::Moe(spec));
    moe::with_training_defaults(config, model)
}
