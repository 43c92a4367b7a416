//! GPT-2, whose weights are stored [in, out] with queries, keys and values in one.

use anyhow::Result;
use kernels::NormKind;

use crate::families::config::Config;
use crate::spec::*;

const NAMES: Names = Names {
    base: "transformer",
    tokens: "wte",
    positions: "wpe",
    blocks: "h",
    final_norm: "ln_f",
    attention_norm: "ln_1",
    qkv: QkvNames::Fused("attn.c_attn"),
    attention_out: "attn.c_proj",
    mlp_norm: "ln_2",
    mlp_in: "mlp.c_fc",
    mlp_up: None,
    mlp_out: "mlp.c_proj",
    input_major: true,
};

pub(super) fn describe(config: Config) -> Result<ModelSpec> {
    // transformers also takes the other families' names for these, and lets them win.
    let either = |common, own| if config.has(common) { common } else { own };
    let hidden_size = config.size(either("hidden_size", "n_embd"), 768)?;
    let head_count = config.size(either("num_attention_heads", "n_head"), 12)?;
    let heads = Heads::new(hidden_size, head_count, head_count, None)?;
    let scale = if config.or("scale_attn_weights", true)? { heads.usual_scale() } else { 1.0 };
    let by_depth = config.or("scale_attn_by_inverse_layer_idx", false)?;
    let span = |depth: usize| AttentionSpan {
        scale: if by_depth { scale / depth as f32 } else { scale },
        window: None,
    };
    Ok(ModelSpec {
        names: &NAMES,
        vocab_size: config.size("vocab_size", 50257)?,
        hidden_size,
        embedding_size: hidden_size,
        tied: config.or("tie_word_embeddings", true)?,
        padding_token: None,
        positions: Positions::Learned {
            count: config.size(either("max_position_embeddings", "n_positions"), 1024)?,
            offset: 0,
        },
        heads,
        attention: (1..=config.layers(either("num_hidden_layers", "n_layer"), 12)?).map(span).collect(),
        intermediate_size: config.size("n_inner", 4 * hidden_size)?,
        activation: config.activation("activation_function", "gelu_new")?,
        norms: Norms {
            kind: NormKind::Layer,
            epsilon: config.positive("layer_norm_epsilon", Some(1e-5))? as f32,
            affine: true,
            after_residual: false,
            before_head: true,
            on_queries_and_keys: false,
        },
        biases: Biases::everywhere(true),
        dropout: DropoutRates {
            embedding: config.rate("embd_pdrop", 0.1)?,
            attention: config.rate("attn_pdrop", 0.1)?,
            residual: config.rate("resid_pdrop", 0.1)?,
        },
    })
}
