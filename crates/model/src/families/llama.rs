//! Llama 2 and 3, and the base of the families that descend from them.

use anyhow::{Result, bail, ensure};
use kernels::NormKind;

use crate::block::SublayerSpec;
use crate::hf_config::HfConfig;
use crate::layers::embedding::EmbeddingSpec;
use crate::layers::linear::LinearSpec;
use crate::layers::norm::NormSpec;
use crate::mixers::MixerSpec;
use crate::mixers::attention::{AttentionSpec, Heads, QkvSpec};
use crate::mixers::mlp::MlpSpec;
use crate::rope::RopeSpec;
use crate::spec::{LoraDefaults, ModelSpec};

/// The values of fields that `config.json` leaves out.
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) num_hidden_layers: usize,
    pub(super) num_attention_heads: usize,
    pub(super) num_key_value_heads: Option<usize>,
    pub(super) head_dim: Option<usize>,
    pub(super) max_position_embeddings: usize,
    pub(super) rms_norm_eps: f64,
    pub(super) rope_theta: f64,
    pub(super) tie_word_embeddings: bool,
    pub(super) pad_token_id: Option<i64>,
}

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab_size: 32000,
    hidden_size: 4096,
    intermediate_size: 11008,
    num_hidden_layers: 32,
    num_attention_heads: 32,
    num_key_value_heads: None,
    head_dim: None,
    max_position_embeddings: 2048,
    rms_norm_eps: 1e-6,
    rope_theta: 10_000.0,
    tie_word_embeddings: false,
    pad_token_id: None,
};

/// Which linear layers have a bias.
#[derive(Clone, Copy, Default)]
pub(super) struct Biases {
    pub(super) qkv: bool,
    pub(super) o_proj: bool,
    pub(super) mlp: bool,
}

impl Biases {
    /// Reads `attention_bias` and `mlp_bias`.
    pub(super) fn from_config(config: HfConfig) -> Result<Self> {
        Ok(Self { mlp: config.or("mlp_bias", false)?, ..Self::of_attention(config)? })
    }

    /// Reads `attention_bias` alone.
    pub(super) fn of_attention(config: HfConfig) -> Result<Self> {
        let bias = config.or("attention_bias", false)?;
        Ok(Self { qkv: bias, o_proj: bias, mlp: false })
    }
}

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    base(config, DEFAULTS, Biases::from_config(config)?)
}

/// Returns a Llama whose layers are all alike: full attention with GQA and RoPE, and a gated MLP.
pub(super) fn base(config: HfConfig, defaults: Defaults, biases: Biases) -> Result<ModelSpec> {
    let vocab_size = config.size("vocab_size", defaults.vocab_size)?;
    let hidden_size = config.size("hidden_size", defaults.hidden_size)?;
    let num_heads = config.size("num_attention_heads", defaults.num_attention_heads)?;
    let num_kv_heads = config.nullable_size("num_key_value_heads", defaults.num_key_value_heads)?;
    let head_dim = config.optional_size("head_dim")?.or(defaults.head_dim);
    let heads = Heads::new(hidden_size, num_heads, num_kv_heads.unwrap_or(num_heads), head_dim)?;
    let max_positions = config.or("max_position_embeddings", defaults.max_position_embeddings)?;

    let o_proj = LinearSpec::new("self_attn.o_proj", biases.o_proj);
    let attention = AttentionSpec {
        rope: Some(0),
        dropout: config.dropout("attention_dropout", 0.0)?,
        ..AttentionSpec::new(QkvSpec::separate(biases.qkv), o_proj, heads)
    };
    let mlp = MlpSpec {
        input: LinearSpec::new("mlp.gate_proj", biases.mlp),
        up: Some(LinearSpec::new("mlp.up_proj", biases.mlp)),
        output: LinearSpec::new("mlp.down_proj", biases.mlp),
        intermediate_size: config.size("intermediate_size", defaults.intermediate_size)?,
        activation: config.activation("hidden_act", "silu")?,
    };
    let norm = rms_norm(config, defaults)?;
    let layer = vec![
        SublayerSpec::pre_norm(norm.named("input_layernorm"), MixerSpec::Attention(attention)),
        SublayerSpec::pre_norm(norm.named("post_attention_layernorm"), MixerSpec::Mlp(mlp)),
    ];
    Ok(ModelSpec {
        base_module: "model",
        is_wrapped: false,
        stored_prefixes: &[],
        layers_module: "layers",
        hidden_size,
        embedding: EmbeddingSpec {
            module: "embed_tokens",
            vocab_size,
            embedding_size: hidden_size,
            tied: config.or("tie_word_embeddings", defaults.tie_word_embeddings)?,
            padding_token: config.padding_token(vocab_size, defaults.pad_token_id)?,
            positions: None,
            dropout: 0.0,
        },
        layers: vec![layer; config.layers("num_hidden_layers", defaults.num_hidden_layers)?],
        final_norm: Some(norm),
        ropes: vec![RopeSpec::from_config(config, heads.head_dim, max_positions, defaults.rope_theta)?],
        lora: LoraDefaults::Q_AND_V,
    })
}

/// Returns the final norm, which the others are like.
pub(super) fn rms_norm(config: HfConfig, defaults: Defaults) -> Result<NormSpec> {
    let epsilon = config.positive("rms_norm_eps", Some(defaults.rms_norm_eps))? as f32;
    Ok(NormSpec { module: "norm", kind: NormKind::Rms, epsilon, affine: true })
}

/// Gives the sliding `window` to the layers that `layer_types` marks, or without that list to those whose index
/// `slides_by_default`.
pub(super) fn set_windows(
    config: HfConfig,
    model: &mut ModelSpec,
    window: Option<usize>,
    slides_by_default: impl Fn(usize) -> bool,
) -> Result<()> {
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else {
        for (layer, attention) in model.attentions_mut() {
            attention.window = window.filter(|_| slides_by_default(layer));
        }
        return Ok(());
    };
    let layers = model.layers.len();
    ensure!(types.len() == layers, "`layer_types` has {} entries for {layers} layers", types.len());
    for (layer, attention) in model.attentions_mut() {
        let layer_type = &types[layer];
        attention.window = match (layer_type.as_str(), window) {
            ("full_attention", _) => None,
            ("sliding_attention", Some(_)) => window,
            ("sliding_attention", None) => {
                bail!("`layer_types` has sliding attention, but no window is switched on")
            }
            _ => bail!(
                "`layer_types` has {layer_type:?}, which is not implemented; full_attention and sliding_attention are"
            ),
        };
    }
    Ok(())
}
