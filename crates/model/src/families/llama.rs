//! Llama 2 and 3, and the base of the families that descend from them.

use anyhow::{Result, bail, ensure};
use kernels::NormKind;

use crate::families::config::Config;
use crate::rope::Rope;
use crate::spec::*;

const NAMES: Names = Names {
    base: "model",
    tokens: "embed_tokens",
    positions: "",
    blocks: "layers",
    final_norm: "norm",
    attention_norm: "input_layernorm",
    qkv: QkvNames::Separate(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    attention_out: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    mlp_in: "mlp.gate_proj",
    mlp_up: Some("mlp.up_proj"),
    mlp_out: "mlp.down_proj",
    input_major: false,
};

/// The values of absent fields, where the families disagree.
pub(super) struct Defaults {
    pub(super) vocab_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) max_positions: usize,
    pub(super) kv_heads: Option<usize>,
    pub(super) head_dim: Option<usize>,
}

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab_size: 32000,
    intermediate_size: 11008,
    max_positions: 2048,
    kv_heads: None,
    head_dim: None,
};

pub(super) fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases {
        mlp: config.or("mlp_bias", false)?,
        ..Biases::everywhere(config.or("attention_bias", false)?)
    };
    Ok(ModelSpec { biases, ..base(config, DEFAULTS)? })
}

/// With no biases and no window.
pub(super) fn base(config: Config, defaults: Defaults) -> Result<ModelSpec> {
    let (vocab_size, hidden_size) =
        (config.size("vocab_size", defaults.vocab_size)?, config.size("hidden_size", 4096)?);
    let query_heads = config.size("num_attention_heads", 32)?;
    let kv_heads = config.nullable_size("num_key_value_heads", defaults.kv_heads)?.unwrap_or(query_heads);
    let heads = Heads::new(
        hidden_size,
        query_heads,
        kv_heads,
        config.optional_size("head_dim")?.or(defaults.head_dim),
    )?;
    let max_positions = config.or("max_position_embeddings", defaults.max_positions)?;
    let span = AttentionSpan { scale: heads.usual_scale(), window: None };
    Ok(ModelSpec {
        names: &NAMES,
        vocab_size,
        hidden_size,
        embedding_size: hidden_size,
        tied: config.or("tie_word_embeddings", false)?,
        padding_token: config.padding_token(vocab_size, None)?,
        positions: Positions::Rope(Rope::from_config(config, heads.dim, max_positions)?),
        heads,
        attention: vec![span; config.layers("num_hidden_layers", 32)?],
        intermediate_size: config.size("intermediate_size", defaults.intermediate_size)?,
        activation: config.activation("hidden_act", "silu")?,
        norms: Norms {
            kind: NormKind::Rms,
            epsilon: config.positive("rms_norm_eps", Some(1e-6))? as f32,
            affine: true,
            after_residual: false,
            before_head: true,
            on_queries_and_keys: false,
        },
        biases: Biases::default(),
        dropout: DropoutRates {
            attention: config.rate("attention_dropout", 0.0)?,
            ..DropoutRates::default()
        },
    })
}

/// Gives `window` to the blocks that `layer_types` marks, or without that list to those from `first` on.
pub(super) fn set_windows(
    config: Config,
    blocks: &mut [AttentionSpan],
    window: Option<usize>,
    first: usize,
) -> Result<()> {
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else {
        blocks.iter_mut().skip(first).for_each(|block| block.window = window);
        return Ok(());
    };
    ensure!(
        types.len() == blocks.len(),
        "`layer_types` has {} entries for {} layers",
        types.len(),
        blocks.len()
    );
    for (block, kind) in blocks.iter_mut().zip(types) {
        block.window = match (kind.as_str(), window) {
            ("full_attention", _) => None,
            ("sliding_attention", Some(_)) => window,
            ("sliding_attention", None) => {
                bail!("`layer_types` has sliding attention, but no window is switched on")
            }
            _ => bail!(
                "`layer_types` has {kind:?}, which is not implemented; full_attention and sliding_attention are"
            ),
        };
    }
    Ok(())
}
