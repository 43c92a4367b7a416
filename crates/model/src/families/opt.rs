//! OPT. The 350m size alone normalises after each residual sum, and has a narrower embedding.

use anyhow::Result;
use kernels::NormKind;

use crate::families::config::Config;
use crate::spec::*;

const NAMES: Names = Names {
    base: "model.decoder",
    tokens: "embed_tokens",
    positions: "embed_positions",
    blocks: "layers",
    final_norm: "final_layer_norm",
    attention_norm: "self_attn_layer_norm",
    qkv: QkvNames::Separate(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    attention_out: "self_attn.out_proj",
    mlp_norm: "final_layer_norm",
    mlp_in: "fc1",
    mlp_up: None,
    mlp_out: "fc2",
    input_major: false,
};

pub(super) fn describe(config: Config) -> Result<ModelSpec> {
    config.refuse("layerdrop", "set it to 0")?;
    let (vocab_size, hidden_size) = (config.size("vocab_size", 50272)?, config.size("hidden_size", 768)?);
    let head_count = config.size("num_attention_heads", 12)?;
    let heads = Heads::new(hidden_size, head_count, head_count, None)?;
    let norm_before = config.or("do_layer_norm_before", true)?;
    let span = AttentionSpan { scale: heads.usual_scale(), window: None };
    Ok(ModelSpec {
        names: &NAMES,
        vocab_size,
        hidden_size,
        embedding_size: config.size("word_embed_proj_dim", hidden_size)?,
        tied: config.or("tie_word_embeddings", true)?,
        padding_token: config.padding_token(vocab_size, Some(1))?,
        positions: Positions::Learned { count: config.size("max_position_embeddings", 2048)?, offset: 2 },
        heads,
        attention: vec![span; config.layers("num_hidden_layers", 12)?],
        intermediate_size: config.size("ffn_dim", 3072)?,
        activation: config.activation("activation_function", "relu")?,
        norms: Norms {
            kind: NormKind::Layer,
            epsilon: 1e-5,
            affine: config.or("layer_norm_elementwise_affine", true)?,
            after_residual: !norm_before,
            before_head: norm_before && !config.or("_remove_final_layer_norm", false)?,
            on_queries_and_keys: false,
        },
        biases: Biases::everywhere(config.or("enable_bias", true)?),
        dropout: DropoutRates {
            embedding: 0.0,
            attention: config.rate("attention_dropout", 0.0)?,
            residual: config.rate("dropout", 0.1)?,
        },
    })
}
