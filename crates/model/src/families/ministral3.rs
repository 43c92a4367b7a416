//! Ministral 3: Mistral whose queries grow with each multiple of the original context that lies before them.

use anyhow::Result;
use serde_json::json;

use super::llama::{self, Biases, Defaults};
use crate::hf_config::HfConfig;
use crate::rope::{ORIGINAL_POSITIONS, RopeParameters, RopeSpec};
use crate::spec::ModelSpec;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 131_072,
    intermediate_size: 14336,
    num_hidden_layers: 34,
    num_key_value_heads: Some(8),
    head_dim: Some(128),
    max_position_embeddings: 262_144,
    rms_norm_eps: 1e-5,
    pad_token_id: Some(11),
    ..llama::DEFAULTS
};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = llama::without_ropes(config, DEFAULTS, Biases::default())?;
    let default_rope = json!({"rope_parameters": {
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, ORIGINAL_POSITIONS: 16384,
        "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
    }});
    let is_given = RopeParameters::are_in(config);
    let rope = RopeParameters::flat(if is_given { config } else { HfConfig(&default_rope) })?;
    let rope = rope.or("rope_theta", DEFAULTS.rope_theta);
    let (head_dim, max_positions) = llama::rope_sizes(config, DEFAULTS)?;
    let of_keys = RopeSpec::new(&rope, head_dim, max_positions)?;
    let beta = rope.fields().or("llama_4_scaling_beta", 0.0)?;
    let of_queries =
        of_keys.clone().growing(beta, rope.fields().size(ORIGINAL_POSITIONS, max_positions.max(1))?);
    model.ropes = vec![of_keys, of_queries];

    let window = config.optional_size("sliding_window")?;
    for (_, attention) in model.attentions_mut() {
        (attention.q_rope, attention.window) = (Some(1), window);
    }
    Ok(model)
}
