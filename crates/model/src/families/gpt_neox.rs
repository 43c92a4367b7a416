//! GPT-NeoX and Pythia: attention and the MLP in parallel, QKV grouped by head, and RoPE on part of a head.

use anyhow::Result;
use kernels::NormKind;

use crate::hf_config::HfConfig;
use crate::layers::embedding::EmbeddingSpec;
use crate::layers::head::HeadSpec;
use crate::layers::linear::LinearSpec;
use crate::layers::norm::NormSpec;
use crate::mixers::MixerSpec;
use crate::mixers::attention::{AttentionSpec, Heads, QkvSpec};
use crate::mixers::mlp::MlpSpec;
use crate::rope::{PARTIAL_FACTOR, RopeParameters, RopeSpec};
use crate::spec::{LoraDefaults, ModelSpec};
use crate::sublayer::{BranchSpec, SublayerSpec};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let (hidden_size, num_heads) =
        (config.size("hidden_size", 6144)?, config.size("num_attention_heads", 64)?);
    let heads = Heads::new(hidden_size, num_heads, num_heads, None)?;
    let bias = config.or("attention_bias", true)?;
    let qkv = QkvSpec::FusedByHead(LinearSpec::new("attention.query_key_value", bias));
    let mut attention = AttentionSpec::new(qkv, LinearSpec::new("attention.dense", bias), heads);
    attention.dropout = config.dropout("attention_dropout", 0.0)?;
    attention.set_rope(Some(0));
    let mlp = MlpSpec {
        input: LinearSpec::new("mlp.dense_h_to_4h", true),
        up: None,
        output: LinearSpec::new("mlp.dense_4h_to_h", true),
        intermediate_size: config.size("intermediate_size", 24576)?,
        activation: config.activation("hidden_act", "gelu")?,
    };
    let norm = NormSpec::new("final_layer_norm", NormKind::Layer, config.factor("layer_norm_eps", 1e-5)?);
    let dropout = config.dropout("hidden_dropout", 0.0)?;
    let sublayer = |module, mixer, is_parallel| SublayerSpec {
        branch: BranchSpec::Dropout(dropout),
        is_parallel,
        ..SublayerSpec::pre_norm(norm.named(module), mixer)
    };
    let layer = vec![
        sublayer("input_layernorm", MixerSpec::Attention(attention), false),
        sublayer("post_attention_layernorm", MixerSpec::Mlp(mlp), config.or("use_parallel_residual", true)?),
    ];

    let rope =
        RopeParameters::flat(config)?.or_field("rope_theta", config, "rotary_emb_base").or("rope_theta", 1e4);
    let rope = rope.or_field(PARTIAL_FACTOR, config, "rotary_pct").or(PARTIAL_FACTOR, 0.25);
    let (vocab_size, tied) = (config.size("vocab_size", 50432)?, config.or("tie_word_embeddings", false)?);
    Ok(ModelSpec {
        base_module: "gpt_neox",
        is_wrapped: false,
        stored_prefixes: &[("lm_head.", "embed_out.")],
        layers_module: "layers",
        hidden_size,
        embedding: EmbeddingSpec { dropout, ..EmbeddingSpec::new("embed_in", vocab_size, hidden_size, tied) },
        layers: vec![layer; config.layers("num_hidden_layers", 44)?],
        head: HeadSpec::new(norm),
        ropes: vec![RopeSpec::partial(&rope, heads.head_dim, config.or("max_position_embeddings", 2048)?)?],
        lora: LoraDefaults::on(&["query_key_value"]),
        router_aux_loss_coef: 0.0,
    })
}
