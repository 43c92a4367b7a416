//! Phi-3 and Phi-4: Llama with fused projections, RoPE on part of a head, and LongRoPE.

use anyhow::Result;

use super::llama::{self, Biases, Defaults};
use crate::hf_config::HfConfig;
use crate::layers::linear::LinearSpec;
use crate::mixers::attention::QkvSpec;
use crate::mixers::mlp::Up;
use crate::rope::{ORIGINAL_POSITIONS, RopeParameters, RopeSpec};
use crate::spec::{LoraDefaults, ModelSpec};
use crate::sublayer::BranchSpec;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 32064,
    hidden_size: 3072,
    intermediate_size: 8192,
    max_position_embeddings: 4096,
    rms_norm_eps: 1e-5,
    pad_token_id: Some(32000),
    ..llama::DEFAULTS
};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = llama::without_ropes(config, DEFAULTS, Biases::default())?;
    let window = config.optional_size("sliding_window")?;
    for (_, attention) in model.attentions_mut() {
        attention.qkv = QkvSpec::Fused(LinearSpec::new("self_attn.qkv_proj", false));
        attention.window = window;
    }
    for mlp in model.mlps_mut() {
        (mlp.input.module, mlp.up) = ("mlp.gate_up_proj", Some(Up::Fused));
    }
    let branch = BranchSpec::Dropout(config.dropout("resid_pdrop", 0.0)?);
    model.layers.iter_mut().flatten().for_each(|sublayer| sublayer.branch = branch);

    let mut rope = RopeParameters::flat(config)?.or("rope_theta", DEFAULTS.rope_theta);
    rope = rope.with(ORIGINAL_POSITIONS, config.size(ORIGINAL_POSITIONS, 4096)?);
    // These are LongRoPE's names in the first releases.
    if ["su", "yarn"].contains(&rope.rope_type()?.as_str()) {
        rope = rope.with("rope_type", "longrope");
    }
    let (head_dim, max_positions) = llama::rope_sizes(config, DEFAULTS)?;
    model.ropes = vec![RopeSpec::partial(&rope, head_dim, max_positions)?];
    model.lora = LoraDefaults::on(&["qkv_proj"]);
    Ok(model)
}
