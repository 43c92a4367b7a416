//! Llama 2 and 3, and the base of the families that descend from them.

use anyhow::Result;
use kernels::NormKind;

use crate::hf_config::HfConfig;
use crate::layers::embedding::EmbeddingSpec;
use crate::layers::head::HeadSpec;
use crate::layers::linear::LinearSpec;
use crate::layers::norm::NormSpec;
use crate::mixers::MixerSpec;
use crate::mixers::attention::{AttentionSpec, Heads, QkvSpec};
use crate::mixers::mlp::{MlpSpec, Up};
use crate::rope::{RopeParameters, RopeSpec};
use crate::spec::{LoraDefaults, ModelSpec};
use crate::sublayer::SublayerSpec;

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
    /// The field that names the MLP's activation, and its default.
    pub(super) activation: (&'static str, &'static str),
    pub(super) max_position_embeddings: usize,
    pub(super) rms_norm_eps: f32,
    /// Whether the norms multiply by 1 + weight, which no field says.
    pub(super) zero_centered_norms: bool,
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
    activation: ("hidden_act", "silu"),
    max_position_embeddings: 2048,
    rms_norm_eps: 1e-6,
    zero_centered_norms: false,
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
    let mut model = without_ropes(config, defaults, biases)?;
    let (head_dim, max_positions) = rope_sizes(config, defaults)?;
    let rope = RopeParameters::flat(config)?.or("rope_theta", defaults.rope_theta);
    model.ropes.push(RopeSpec::new(&rope, head_dim, max_positions)?);
    Ok(model)
}

/// Returns the same for a family that reads its RoPE in its own way. Every attention refers to the first of `ropes`.
pub(super) fn without_ropes(config: HfConfig, defaults: Defaults, biases: Biases) -> Result<ModelSpec> {
    let vocab_size = config.size("vocab_size", defaults.vocab_size)?;
    let hidden_size = config.size("hidden_size", defaults.hidden_size)?;
    let tied = config.or("tie_word_embeddings", defaults.tie_word_embeddings)?;
    let o_proj = LinearSpec::new("self_attn.o_proj", biases.o_proj);
    let attention = AttentionSpec {
        q_rope: Some(0),
        k_rope: Some(0),
        dropout: config.dropout("attention_dropout", 0.0)?,
        ..AttentionSpec::new(QkvSpec::separate(biases.qkv), o_proj, heads(config, defaults)?)
    };
    let mlp = MlpSpec {
        input: LinearSpec::new("mlp.gate_proj", biases.mlp),
        up: Some(Up::Separate(LinearSpec::new("mlp.up_proj", biases.mlp))),
        output: LinearSpec::new("mlp.down_proj", biases.mlp),
        intermediate_size: config.size("intermediate_size", defaults.intermediate_size)?,
        activation: config.activation(defaults.activation.0, defaults.activation.1)?,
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
            padding_token: config.padding_token(vocab_size, defaults.pad_token_id)?,
            ..EmbeddingSpec::new("embed_tokens", vocab_size, hidden_size, tied)
        },
        layers: vec![layer; config.layers("num_hidden_layers", defaults.num_hidden_layers)?],
        head: HeadSpec::new(norm),
        ropes: Vec::new(),
        lora: LoraDefaults::Q_AND_V,
        router_aux_loss_coef: 0.0,
    })
}

/// Returns the final norm, which the others are like.
pub(super) fn rms_norm(config: HfConfig, defaults: Defaults) -> Result<NormSpec> {
    let epsilon = config.factor("rms_norm_eps", defaults.rms_norm_eps)?;
    Ok(NormSpec {
        zero_centered: defaults.zero_centered_norms,
        ..NormSpec::new("norm", NormKind::Rms, epsilon)
    })
}

/// Gives each attention a norm over each head of its queries and of its keys.
pub(super) fn add_qk_norms(model: &mut ModelSpec, norm: NormSpec) {
    for (_, attention) in model.attentions_mut() {
        attention.q_norm = Some(norm.named("self_attn.q_norm"));
        attention.k_norm = Some(norm.named("self_attn.k_norm"));
    }
}

/// Returns the size of a head and the length of the context.
pub(super) fn rope_sizes(config: HfConfig, defaults: Defaults) -> Result<(usize, usize)> {
    Ok((
        heads(config, defaults)?.head_dim,
        config.or("max_position_embeddings", defaults.max_position_embeddings)?,
    ))
}

fn heads(config: HfConfig, defaults: Defaults) -> Result<Heads> {
    let num_heads = config.size("num_attention_heads", defaults.num_attention_heads)?;
    let num_kv_heads = config.nullable_size("num_key_value_heads", defaults.num_key_value_heads)?;
    let head_dim = config.optional_size("head_dim")?.or(defaults.head_dim);
    Heads::new(
        config.size("hidden_size", defaults.hidden_size)?,
        num_heads,
        num_kv_heads.unwrap_or(num_heads),
        head_dim,
    )
}
