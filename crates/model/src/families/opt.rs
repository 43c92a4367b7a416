//! OPT. The 350m size alone normalises after each residual sum, and has a narrower embedding.

use anyhow::Result;
use kernels::NormKind;

use crate::hf_config::HfConfig;
use crate::layers::embedding::{EmbeddingSpec, LearnedPositions};
use crate::layers::head::HeadSpec;
use crate::layers::linear::LinearSpec;
use crate::layers::norm::NormSpec;
use crate::mixers::MixerSpec;
use crate::mixers::attention::{AttentionSpec, Heads, QkvSpec};
use crate::mixers::mlp::MlpSpec;
use crate::spec::{LoraDefaults, ModelSpec};
use crate::sublayer::{BranchSpec, SublayerSpec};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    config.refuse("layerdrop", "set it to 0")?;
    let vocab_size = config.size("vocab_size", 50272)?;
    let hidden_size = config.size("hidden_size", 768)?;
    let num_heads = config.size("num_attention_heads", 12)?;
    let max_positions = config.size("max_position_embeddings", 2048)?;

    let bias = config.or("enable_bias", true)?;
    let heads = Heads::new(hidden_size, num_heads, num_heads, None)?;
    let output = LinearSpec::new("self_attn.out_proj", bias);
    let mut attention = AttentionSpec::new(QkvSpec::separate(bias), output, heads);
    attention.dropout = config.dropout("attention_dropout", 0.0)?;
    let mlp = MlpSpec {
        input: LinearSpec::new("fc1", bias),
        up: None,
        output: LinearSpec::new("fc2", bias),
        intermediate_size: config.size("ffn_dim", 3072)?,
        activation: config.activation("activation_function", "relu")?,
    };

    let affine = config.or("layer_norm_elementwise_affine", true)?;
    let norm = |module| NormSpec { affine, ..NormSpec::new(module, NormKind::Layer, 1e-5) };
    let norm_before = config.or("do_layer_norm_before", true)?;
    let has_final_norm = norm_before && !config.or("_remove_final_layer_norm", false)?;
    let dropout = config.dropout("dropout", 0.1)?;
    let sublayer = |module, mixer| SublayerSpec {
        pre_norm: norm_before.then_some(norm(module)),
        norm_after_sum: (!norm_before).then_some(norm(module)),
        ..SublayerSpec::new(mixer, BranchSpec::Dropout(dropout))
    };
    let layer = vec![
        sublayer("self_attn_layer_norm", MixerSpec::Attention(attention)),
        sublayer("final_layer_norm", MixerSpec::Mlp(mlp)),
    ];
    let embedding_size = config.size("word_embed_proj_dim", hidden_size)?;
    Ok(ModelSpec {
        base_module: "model.decoder",
        is_wrapped: false,
        stored_prefixes: &[],
        layers_module: "layers",
        hidden_size,
        embedding: EmbeddingSpec {
            padding_token: config.padding_token(vocab_size, Some(1))?,
            positions: Some(LearnedPositions { module: "embed_positions", max_positions, offset: 2 }),
            ..EmbeddingSpec::new(
                "embed_tokens",
                vocab_size,
                embedding_size,
                config.or("tie_word_embeddings", true)?,
            )
        },
        layers: vec![layer; config.layers("num_hidden_layers", 12)?],
        head: HeadSpec { norm: has_final_norm.then_some(norm("final_layer_norm")), ..HeadSpec::default() },
        ropes: Vec::new(),
        lora: LoraDefaults::Q_AND_V,
        router_aux_loss_coef: 0.0,
    })
}
