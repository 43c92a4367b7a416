//! GPT-2, whose weights are stored [in, out], with the queries, keys and values in one.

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
    // transformers also takes the other families' names for these fields, and lets them win.
    let either = |common, own| if config.has(common) { common } else { own };
    let hidden_size = config.size(either("hidden_size", "n_embd"), 768)?;
    let num_heads = config.size(either("num_attention_heads", "n_head"), 12)?;
    let num_layers = config.layers(either("num_hidden_layers", "n_layer"), 12)?;
    let max_positions = config.size(either("max_position_embeddings", "n_positions"), 1024)?;

    let conv1d = |module| LinearSpec { module, bias: true, fan_in_fan_out: true };
    let heads = Heads::new(hidden_size, num_heads, num_heads, None)?;
    let mut attention =
        AttentionSpec::new(QkvSpec::Fused(conv1d("attn.c_attn")), conv1d("attn.c_proj"), heads);
    attention.dropout = config.dropout("attn_pdrop", 0.1)?;
    if !config.or("scale_attn_weights", true)? {
        attention.scale = 1.0;
    }
    let mlp = MlpSpec {
        input: conv1d("mlp.c_fc"),
        up: None,
        output: conv1d("mlp.c_proj"),
        intermediate_size: config.size("n_inner", 4 * hidden_size)?,
        activation: config.activation("activation_function", "gelu_new")?,
    };

    let epsilon = config.factor("layer_norm_epsilon", 1e-5)?;
    let norm = |module| NormSpec::new(module, NormKind::Layer, epsilon);
    let branch = BranchSpec::Dropout(config.dropout("resid_pdrop", 0.1)?);
    let sublayer = |module, mixer| SublayerSpec { branch, ..SublayerSpec::pre_norm(norm(module), mixer) };
    let scales_by_depth = config.or("scale_attn_by_inverse_layer_idx", false)?;
    let layer = |depth: usize| {
        let scale = if scales_by_depth { attention.scale / depth as f32 } else { attention.scale };
        let attention = AttentionSpec { scale, ..attention };
        vec![sublayer("ln_1", MixerSpec::Attention(attention)), sublayer("ln_2", MixerSpec::Mlp(mlp))]
    };
    let (vocab_size, tied) = (config.size("vocab_size", 50257)?, config.or("tie_word_embeddings", true)?);
    Ok(ModelSpec {
        base_module: "transformer",
        is_wrapped: false,
        stored_prefixes: &[],
        layers_module: "h",
        hidden_size,
        embedding: EmbeddingSpec {
            positions: Some(LearnedPositions { module: "wpe", max_positions, offset: 0 }),
            dropout: config.dropout("embd_pdrop", 0.1)?,
            ..EmbeddingSpec::new("wte", vocab_size, hidden_size, tied)
        },
        layers: (1..=num_layers).map(layer).collect(),
        head: HeadSpec::new(norm("ln_f")),
        ropes: Vec::new(),
        lora: LoraDefaults { fan_in_fan_out: true, ..LoraDefaults::on(&["c_attn"]) },
        router_aux_loss_coef: 0.0,
    })
}
