//! LFM2 and LFM2.5: gated short convolutions among layers of Qwen3's attention, under names of their own.

use anyhow::{Result, ensure};
use kernels::{Activation, NormKind};

use super::layer_types;
use super::llama::{self, Biases, Defaults};
use crate::hf_config::{HfConfig, MAX_SIZE};
use crate::layers::conv::ConvSpec;
use crate::layers::head::HeadSpec;
use crate::layers::linear::LinearSpec;
use crate::layers::norm::NormSpec;
use crate::mixers::MixerSpec;
use crate::mixers::mlp::{MlpSpec, Up};
use crate::mixers::short_conv::ShortConvSpec;
use crate::spec::{LoraDefaults, ModelSpec};
use crate::sublayer::SublayerSpec;

const DEFAULTS: Defaults = Defaults {
    vocab_size: 65536,
    hidden_size: 2560,
    intermediate_size: 12288,
    num_key_value_heads: Some(8),
    max_position_embeddings: 128_000,
    rope_theta: 1_000_000.0,
    tie_word_embeddings: true,
    pad_token_id: Some(0),
    ..llama::DEFAULTS
};

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = llama::base(config, DEFAULTS, Biases::default())?;
    model.embedding.tied = config.or("tie_embedding", model.embedding.tied)?;
    let norm = NormSpec::new("embedding_norm", NormKind::Rms, config.factor("norm_eps", 1e-5)?);
    model.head = HeadSpec::new(norm);
    for (_, attention) in model.attentions_mut() {
        attention.output.module = "self_attn.out_proj";
        attention.q_norm = Some(norm.named("self_attn.q_layernorm"));
        attention.k_norm = Some(norm.named("self_attn.k_layernorm"));
        attention.dropout = 0.0;
    }
    let bias = config.or("conv_bias", false)?;
    let width = ConvSpec::width_from(config, "conv_L_cache", 3)?;
    let conv = ShortConvSpec {
        input: LinearSpec::new("conv.in_proj", bias),
        conv: ConvSpec { module: "conv.conv", width, bias, activation: Activation::Identity },
        output: LinearSpec::new("conv.out_proj", bias),
    };
    let mlp = MlpSpec {
        input: LinearSpec::new("feed_forward.w1", false),
        up: Some(Up::Separate(LinearSpec::new("feed_forward.w3", false))),
        output: LinearSpec::new("feed_forward.w2", false),
        intermediate_size: intermediate_size(config)?,
        activation: Activation::Silu,
    };
    let attention_layers: Option<Vec<usize>> = config.optional("full_attn_idxs")?;
    let by_default = |layer| attention_layers.as_ref().is_some_and(|layers| !layers.contains(&layer));
    let is_conv = layer_types::which_are(config, "conv", model.layers.len(), by_default)?;
    for (layer, is_conv) in model.layers.iter_mut().zip(is_conv) {
        let mixer = if is_conv { MixerSpec::ShortConv(conv) } else { layer[0].mixer.clone() };
        *layer = vec![
            SublayerSpec::pre_norm(norm.named("operator_norm"), mixer),
            SublayerSpec::pre_norm(norm.named("ffn_norm"), MixerSpec::Mlp(mlp)),
        ];
    }
    model.lora = LoraDefaults::on(&["q_proj", "v_proj", "in_proj"]);
    Ok(model)
}

fn intermediate_size(config: HfConfig) -> Result<usize> {
    let mut size =
        config.size("block_ff_dim", config.size("intermediate_size", DEFAULTS.intermediate_size)?)?;
    if config.or("block_auto_adjust_ff_dim", true)? {
        size = 2 * size / 3;
        let key = "block_ffn_dim_multiplier";
        if !config.has(key) || config.raw(key).is_some() {
            let multiplied =
                (config.positive(key, Some(1.0))? * size as f64).min(2.0 * MAX_SIZE as f64) as usize;
            size = multiplied.next_multiple_of(config.size("block_multiple_of", 256)?);
        }
    }
    ensure!((1..=MAX_SIZE).contains(&size), "`block_auto_adjust_ff_dim` makes the MLP {size} wide");
    Ok(size)
}
