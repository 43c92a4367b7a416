//! Gemma 1, 2 and 3: scaled embeddings, GeGLU, and norms that multiply by 1 + weight. From Gemma 2 on, a branch has a
//! norm at each end, and most layers slide.

use anyhow::{Result, ensure};
use kernels::Activation;

use super::layer_types;
use super::llama::{self, Biases, Defaults};
use crate::hf_config::HfConfig;
use crate::layers::embedding::EmbeddingScale;
use crate::layers::norm::NormSpec;
use crate::rope::{RopeParameters, RopeSpec};
use crate::spec::ModelSpec;
use crate::sublayer::BranchSpec;

const GEMMA: Defaults = Defaults {
    vocab_size: 256_000,
    hidden_size: 3072,
    intermediate_size: 24576,
    num_hidden_layers: 28,
    num_attention_heads: 16,
    num_key_value_heads: Some(16),
    head_dim: Some(256),
    activation: ("hidden_act", "gelu_pytorch_tanh"),
    max_position_embeddings: 8192,
    zero_centered_norms: true,
    tie_word_embeddings: true,
    pad_token_id: Some(0),
    ..llama::DEFAULTS
};
const GEMMA2: Defaults = Defaults {
    hidden_size: 2304,
    intermediate_size: 9216,
    num_hidden_layers: 26,
    num_attention_heads: 8,
    num_key_value_heads: Some(4),
    activation: ("hidden_activation", "gelu_pytorch_tanh"),
    ..GEMMA
};
pub(super) const GEMMA3: Defaults =
    Defaults { vocab_size: 262_208, max_position_embeddings: 131_072, ..GEMMA2 };

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    refuse_bidirectional(config)?;
    let mut model = llama::base(config, GEMMA, Biases::of_attention(config)?)?;
    model.embedding.scale = Some(EmbeddingScale::RootOfHiddenSize);
    // The released configs say "gelu", and mean its tanh form.
    if config.optional::<String>("hidden_act")?.is_some_and(|name| name == "gelu") {
        model.mlps_mut().for_each(|mlp| mlp.activation = Activation::GeluTanh);
    }
    Ok(model)
}

pub(super) fn gemma2_spec(config: HfConfig) -> Result<ModelSpec> {
    refuse_bidirectional(config)?;
    let mut model = llama::base(config, GEMMA2, Biases::of_attention(config)?)?;
    add_branch_norms(&mut model, llama::rms_norm(config, GEMMA2)?);
    let scale = query_scale(config)?;
    let score_cap = softcap(config, "attn_logit_softcapping", Some(50.0))?;
    for (_, attention) in model.attentions_mut() {
        (attention.scale, attention.softcap) = (scale, score_cap);
    }
    model.head.softcap = softcap(config, "final_logit_softcapping", Some(30.0))?;
    let window = config.nullable_size("sliding_window", Some(4096))?;
    layer_types::set_windows(config, &mut model, window, |layer| layer % 2 == 0)?;
    Ok(model)
}

pub(super) fn gemma3_spec(config: HfConfig) -> Result<ModelSpec> {
    refuse_bidirectional(config)?;
    let mut model = llama::without_ropes(config, GEMMA3, Biases::of_attention(config)?)?;
    let norm = llama::rms_norm(config, GEMMA3)?;
    add_branch_norms(&mut model, norm);
    llama::add_qk_norms(&mut model, norm);
    model.head.softcap = softcap(config, "final_logit_softcapping", None)?;
    let period = config.size("sliding_window_pattern", 6)?;
    let window = config.nullable_size("sliding_window", Some(4096))?;
    layer_types::set_windows(config, &mut model, window, |layer| (layer + 1) % period != 0)?;

    let [sliding, full] = RopeParameters::by_layer_type(config)?;
    let sliding = sliding.or_field("rope_theta", config, "rope_local_base_freq").or("rope_theta", 1e4);
    let full = full.or_field("rope_theta", config, "rope_theta").or("rope_theta", 1e6);
    let (head_dim, max_positions) = llama::rope_sizes(config, GEMMA3)?;
    model.ropes = vec![
        RopeSpec::new(&sliding, head_dim, max_positions)?,
        RopeSpec::new(&full, head_dim, max_positions)?,
    ];
    let scale = query_scale(config)?;
    for (_, attention) in model.attentions_mut() {
        attention.scale = scale;
        attention.set_rope(Some(usize::from(attention.window.is_none())));
    }
    Ok(model)
}

/// Turns a Llama's two norms into four, and scales its embeddings.
pub(super) fn add_branch_norms(model: &mut ModelSpec, norm: NormSpec) {
    model.embedding.scale = Some(EmbeddingScale::RootOfHiddenSize);
    for layer in &mut model.layers {
        layer[0].branch = BranchSpec::Norm(norm.named("post_attention_layernorm"));
        layer[1].pre_norm = Some(norm.named("pre_feedforward_layernorm"));
        layer[1].branch = BranchSpec::Norm(norm.named("post_feedforward_layernorm"));
    }
}

/// Reads a cap whose absence means `default`, but whose null means none.
pub(super) fn softcap(config: HfConfig, key: &str, default: Option<f32>) -> Result<Option<f32>> {
    if !config.has(key) {
        return Ok(default);
    }
    config.raw(key).map(|_| config.factor(key, 1.0)).transpose()
}

/// Tokens of an image may see each other. Those of a text never do.
pub(super) fn refuse_bidirectional(config: HfConfig) -> Result<()> {
    let key = "use_bidirectional_attention";
    let is_causal = config.raw(key).is_none_or(|value| *value == false || value == "vision");
    ensure!(is_causal, "`{key}` is set; only causal attention is implemented");
    Ok(())
}

fn query_scale(config: HfConfig) -> Result<f32> {
    Ok(config.factor("query_pre_attn_scalar", 256.0)?.powf(-0.5))
}
