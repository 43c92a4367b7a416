//! Qwen3 and Qwen3.5 with mixtures of experts in place of their MLPs.

use anyhow::Result;
use kernels::Glu;

use super::llama::Defaults;
use super::{moe, qwen3, qwen3_5};
use crate::hf_config::HfConfig;
use crate::layers::linear::LinearSpec;
use crate::mixers::MixerSpec;
use crate::mixers::moe::{MoeSpec, SharedSpec};
use crate::spec::ModelSpec;

const QWEN3: Defaults = Defaults {
    hidden_size: 2048,
    intermediate_size: 6144,
    num_hidden_layers: 24,
    num_key_value_heads: Some(4),
    head_dim: None,
    ..qwen3::DEFAULTS
};

const QWEN3_5: Defaults =
    Defaults { hidden_size: 2048, num_hidden_layers: 40, num_key_value_heads: Some(2), ..qwen3_5::DEFAULTS };

pub(super) fn qwen3_spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = qwen3::base(config, QWEN3)?;
    // The window holds for all layers, whatever `max_window_layers` says.
    if config.or("use_sliding_window", false)? {
        let window = config.nullable_size("sliding_window", Some(4096))?;
        model.attentions_mut().for_each(|(_, attention)| attention.window = window);
    }
    let mut spec = experts(config, 128, 768)?;
    spec.router.renormalize = config.or("norm_topk_prob", false)?;
    let (dense, step) =
        (config.or("mlp_only_layers", Vec::<usize>::new())?, config.size("decoder_sparse_step", 1)?);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if !dense.contains(&index) && (index + 1) % step == 0 {
            layer[1].mixer = MixerSpec::Moe(spec);
        }
    }
    model.lora.names_experts_as_modules = true;
    moe::with_training_defaults(config, model)
}

pub(super) fn qwen3_5_spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = qwen3_5::base(config, QWEN3_5)?;
    let shared = SharedSpec::Gated {
        module: "mlp.shared_expert",
        intermediate_size: config.size("shared_expert_intermediate_size", 512)?,
        gate: LinearSpec::new("mlp.shared_expert_gate", false),
    };
    let spec = MoeSpec { shared: Some(shared), ..experts(config, 256, 512)? };
    model.layers.iter_mut().for_each(|layer| layer[1].mixer = MixerSpec::Moe(spec));
    moe::with_training_defaults(config, model)
}

/// `count` and `intermediate_size` are the defaults of the number of experts and of their size.
fn experts(config: HfConfig, count: usize, intermediate_size: usize) -> Result<MoeSpec> {
    MoeSpec::new(
        ("mlp.gate", config.size("num_experts_per_tok", 8)?),
        ("mlp.experts", moe::expert_count(config, count)?),
        config.size("moe_intermediate_size", intermediate_size)?,
        Glu::Halves(config.activation("hidden_act", "silu")?),
    )
}
