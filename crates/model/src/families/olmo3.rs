//! OLMo 3: a norm after each branch and none before it, QK norm over all heads together, and sliding windows.

use anyhow::Result;

use super::layer_types;
use super::llama::{self, Biases, Defaults};
use crate::hf_config::HfConfig;
use crate::rope::{RopeParameters, RopeSpec};
use crate::spec::ModelSpec;
use crate::sublayer::BranchSpec;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 50304,
    rms_norm_eps: 1e-5,
    rope_theta: 500_000.0,
    pad_token_id: Some(1),
    ..llama::DEFAULTS
};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = llama::without_ropes(config, DEFAULTS, Biases::of_attention(config)?)?;
    let norm = llama::rms_norm(config, DEFAULTS)?;
    llama::add_qk_norms(&mut model, norm);
    for layer in &mut model.layers {
        for (sublayer, module) in
            layer.iter_mut().zip(["post_attention_layernorm", "post_feedforward_layernorm"])
        {
            (sublayer.pre_norm, sublayer.branch) = (None, BranchSpec::Norm(norm.named(module)));
        }
    }
    let window = config.nullable_size("sliding_window", Some(4096))?;
    layer_types::set_windows(config, &mut model, window, |layer| (layer + 1) % 4 != 0)?;

    let (head_dim, max_positions) = llama::rope_sizes(config, DEFAULTS)?;
    // The first releases of transformers 5 wrote one set, whose scaling is that of the full layers.
    let ropes = if RopeParameters::is_flat(config)? {
        RopeParameters::flat_by_layer_type(config)?
    } else {
        RopeParameters::by_layer_type(config)?
    };
    for rope in ropes {
        let rope = rope.or_field("rope_theta", config, "rope_theta").or("rope_theta", DEFAULTS.rope_theta);
        model.ropes.push(RopeSpec::new(&rope, head_dim, max_positions)?);
    }
    for (_, attention) in model.attentions_mut() {
        attention.norms_span_heads = true;
        attention.set_rope(Some(usize::from(attention.window.is_none())));
    }
    Ok(model)
}
