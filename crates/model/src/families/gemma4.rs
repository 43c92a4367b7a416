//! Gemma 4: Gemma 3 with plain norms, a norm on the values, and wider heads in its full layers. Late layers may share
//! the keys and values of earlier ones, the small sizes give every layer an embedding of its own, and one size has experts.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kernels::Glu;
use serde_json::Value;

use super::llama::{self, Biases, Defaults};
use super::{gemma, layer_types};
use crate::hf_config::{HfConfig, MAX_SIZE};
use crate::layers::linear::LinearSpec;
use crate::layers::norm::NormSpec;
use crate::layers::per_layer_embedding::PerLayerSpec;
use crate::mixers::MixerSpec;
use crate::mixers::attention::{Heads, QkvSpec};
use crate::mixers::mlp::{MlpSpec, Up};
use crate::mixers::moe::{MoeSpec, SharedSpec};
use crate::rope::{PARTIAL_FACTOR, RopeParameters, RopeSpec};
use crate::spec::ModelSpec;
use crate::sublayer::{BranchSpec, SublayerSpec};

const DEFAULTS: Defaults =
    Defaults { vocab_size: 262_144, num_hidden_layers: 30, zero_centered_norms: false, ..gemma::GEMMA3 };

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    let mut model = base(config, DEFAULTS, 512)?;
    if config.or("enable_moe_block", false)? {
        add_experts(config, &mut model)?;
    }
    if config.or("hidden_size_per_layer_input", 256)? != 0 {
        add_per_layer_embeddings(config, &mut model)?;
    }
    Ok(with_layer_scalars(model))
}

pub(super) fn unified_spec(config: HfConfig) -> Result<ModelSpec> {
    base(config, Defaults { max_position_embeddings: 262_144, ..DEFAULTS }, 1024).map(with_layer_scalars)
}

fn base(config: HfConfig, defaults: Defaults, default_window: usize) -> Result<ModelSpec> {
    gemma::refuse_bidirectional(config)?;
    let mut model = llama::without_ropes(config, defaults, Biases::of_attention(config)?)?;
    let norm = llama::rms_norm(config, defaults)?;
    gemma::add_branch_norms(&mut model, norm);
    llama::add_qk_norms(&mut model, norm);
    model.head.softcap = gemma::softcap(config, "final_logit_softcapping", None)?;
    let window = Some(config.size("sliding_window", default_window)?);
    layer_types::set_windows(config, &mut model, window, |layer| (layer + 1) % 6 != 0)?;

    let (last, hidden_size) = (model.layers.len() - 1, model.hidden_size);
    let keys_are_values = config.or("attention_k_eq_v", false)?;
    let overrides = config.optional("per_layer_config")?.map(by_layer).transpose()?;
    for (layer, attention) in model.attentions_mut() {
        // transformers makes the last layer a full one, whatever the config says.
        attention.window = attention.window.filter(|_| layer < last);
        let (is_full, Heads { num_heads, num_kv_heads, head_dim }) =
            (attention.window.is_none(), attention.heads);
        let (num_kv_heads, head_dim) = match &overrides {
            Some(overrides) => {
                let own = HfConfig(overrides.get(&layer).unwrap_or(&Value::Null));
                (own.size("num_key_value_heads", num_kv_heads)?, own.size("head_dim", head_dim)?)
            }
            None if is_full => {
                let global = config.optional_size("num_global_key_value_heads")?.filter(|_| keys_are_values);
                (global.unwrap_or(num_kv_heads), config.size("global_head_dim", 512)?)
            }
            None => (num_kv_heads, head_dim),
        };
        attention.heads = Heads::new(hidden_size, num_heads, num_kv_heads, Some(head_dim))?;
        attention.scale = 1.0;
        attention.v_norm = Some(NormSpec { affine: false, ..norm.named("self_attn.v_norm") });
        if is_full
            && keys_are_values
            && let QkvSpec::Separate { v, .. } = &mut attention.qkv
        {
            *v = None;
        }
    }
    set_ropes(config, defaults, &mut model)?;
    share_keys_and_values(config, &mut model)?;
    Ok(model)
}

/// Reads transformers 5's `per_layer_config`, whose keys are the layers' indices.
fn by_layer(overrides: BTreeMap<String, BTreeMap<String, Value>>) -> Result<BTreeMap<usize, Value>> {
    let entry = |(key, fields): (String, BTreeMap<String, Value>)| {
        for field in fields.keys() {
            ensure!(
                ["head_dim", "num_key_value_heads"].contains(&field.as_str()),
                "`per_layer_config` sets `{field}`; only `head_dim` and `num_key_value_heads` may differ by layer"
            );
        }
        let layer = key
            .parse()
            .with_context(|| format!("`per_layer_config` has {key:?}, which is no layer's index"))?;
        Ok((layer, fields.into_iter().collect()))
    };
    overrides.into_iter().map(entry).collect()
}

fn set_ropes(config: HfConfig, defaults: Defaults, model: &mut ModelSpec) -> Result<()> {
    let [mut sliding, mut full] = RopeParameters::by_layer_type(config)?;
    if config.raw("rope_parameters").is_none() {
        sliding = sliding.with("rope_theta", 1e4);
        full = full.with("rope_type", "proportional").with(PARTIAL_FACTOR, 0.25).with("rope_theta", 1e6);
    }
    let (_, max_positions) = llama::rope_sizes(config, defaults)?;
    let mut ropes: Vec<RopeSpec> = Vec::new();
    for (_, attention) in model.attentions_mut() {
        let parameters = if attention.window.is_some() { &sliding } else { &full };
        let rope = RopeSpec::new(parameters, attention.heads.head_dim, max_positions)?;
        let index = ropes.iter().position(|known| *known == rope).unwrap_or(ropes.len());
        if index == ropes.len() {
            ropes.push(rope);
        }
        attention.set_rope(Some(index));
    }
    model.ropes = ropes;
    Ok(())
}

/// Each of the last `num_kv_shared_layers` reads the last layer of its own type that is not one of them.
fn share_keys_and_values(config: HfConfig, model: &mut ModelSpec) -> Result<()> {
    let shared = config.or("num_kv_shared_layers", 0)?;
    let first_reader = model.layers.len().saturating_sub(shared);
    let mut attentions: Vec<_> = model.attentions_mut().map(|(_, attention)| attention).collect();
    let (makers, readers) = attentions.split_at_mut(first_reader);
    for reader in readers {
        let layer =
            makers.iter().rposition(|maker| maker.window == reader.window && maker.heads == reader.heads);
        let layer = layer.with_context(|| {
            format!(
                "`num_kv_shared_layers` is {shared}, which leaves one of them no earlier layer of its type"
            )
        })?;
        (reader.kv_from_layer, makers[layer].shares_kv) = (Some(layer), true);
    }
    if config.or("use_double_wide_mlp", false)? {
        model.mlps_mut().skip(first_reader).for_each(|mlp| mlp.intermediate_size *= 2);
    }
    Ok(())
}

/// Puts experts beside each layer's MLP. The router and both branches read the residual stream through norms of their own.
fn add_experts(config: HfConfig, model: &mut ModelSpec) -> Result<()> {
    let size = |key| config.optional_size(key)?.with_context(|| format!("`enable_moe_block` needs `{key}`"));
    let mut moe = MoeSpec::new(
        ("router.proj", size("top_k_experts")?),
        ("experts", size("num_experts")?),
        size("moe_intermediate_size")?,
        Glu::Halves(config.activation(DEFAULTS.activation.0, DEFAULTS.activation.1)?),
    )?;
    let norm = llama::rms_norm(config, DEFAULTS)?;
    moe.router.scaling_norm = Some(norm.named("router"));
    let mlp_norms =
        ["pre_feedforward_layernorm", "post_feedforward_layernorm_1"].map(|name| norm.named(name));
    let expert_norms =
        ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"].map(|name| norm.named(name));
    for sublayer in model.layers.iter_mut().flatten() {
        let MixerSpec::Mlp(mlp) = sublayer.mixer else { continue };
        moe.shared = Some(SharedSpec::Normed { mlp, mlp_norms, expert_norms });
        (sublayer.pre_norm, sublayer.mixer) = (None, MixerSpec::Moe(moe));
    }
    Ok(())
}

/// Ends each layer with a small MLP, whose gate is multiplied by the layer's embedding of the token.
fn add_per_layer_embeddings(config: HfConfig, model: &mut ModelSpec) -> Result<()> {
    let (size, layers) = (config.size("hidden_size_per_layer_input", 256)?, model.layers.len());
    let vocab_size = config.size("vocab_size_per_layer_input", 262_144)?;
    ensure!(size * layers <= MAX_SIZE, "`hidden_size_per_layer_input` is {size}, which is too large");
    ensure!(
        vocab_size >= model.vocab_size(),
        "`vocab_size_per_layer_input` is {vocab_size}, which leaves some of the {} tokens without a row",
        model.vocab_size()
    );
    let norm = llama::rms_norm(config, DEFAULTS)?;
    model.embedding.per_layer =
        Some(PerLayerSpec { vocab_size, layers, size, norm: norm.named("per_layer_projection_norm") });
    let mlp = MixerSpec::Mlp(MlpSpec {
        input: LinearSpec::new("per_layer_input_gate", false),
        up: Some(Up::PerLayerInput),
        output: LinearSpec::new("per_layer_projection", false),
        intermediate_size: size,
        activation: config.activation(DEFAULTS.activation.0, DEFAULTS.activation.1)?,
    });
    let sublayer = SublayerSpec::new(mlp, BranchSpec::Norm(norm.named("post_per_layer_input_norm")));
    model.layers.iter_mut().for_each(|layer| layer.push(sublayer.clone()));
    Ok(())
}

fn with_layer_scalars(mut model: ModelSpec) -> ModelSpec {
    for last in model.layers.iter_mut().filter_map(|layer| layer.last_mut()) {
        last.scalar = Some("layer_scalar");
    }
    model
}
