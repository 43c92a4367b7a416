//! Tests of whole decoders, and what they share. The parity cases compare the mathematics with transformers'.

mod decode;
mod documents;
mod families;
mod freezing;
mod gradients;
mod lora;
mod provider;
mod rounding;
mod sharing;

use std::rc::Rc;

use kernels::{Backend, Cpu, Isa, Tensor, fold_in};
use serde_json::{Value, json};

use crate::{Decoder, LoraSource, ModelSpec, Parameter};

fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn spec(config: &Value) -> ModelSpec {
    ModelSpec::from_config(config).unwrap()
}

fn count(decoder: &Decoder) -> usize {
    decoder.parameters.iter().filter(|parameter| parameter.trainable).map(Parameter::elements).sum()
}

fn llama_like(
    family: &str,
    [vocab_size, hidden_size, intermediate_size, layers, heads, kv_heads]: [usize; 6],
) -> Value {
    json!({
        "model_type": family, "vocab_size": vocab_size, "hidden_size": hidden_size, "intermediate_size": intermediate_size,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
    })
}

fn tiny(family: &str) -> Value {
    llama_like(family, [100, 32, 48, 3, 4, 2])
}

/// Returns what a family needs beyond its sizes, for all of its mathematics to show in a tiny model of four layers.
fn features(family: &str) -> Value {
    let alternating = |other| json!([other, "full_attention", other, "full_attention"]);
    let sliding = json!({"layer_types": alternating("sliding_attention"), "sliding_window": 3});
    let gemma4 = with(
        sliding.clone(),
        json!({"global_head_dim": 16, "final_logit_softcapping": 2, "num_kv_shared_layers": 2}),
    );
    let granite = json!({"embedding_multiplier": 3, "logits_scaling": 1.5, "residual_multiplier": 0.6, "attention_multiplier": 0.3});
    let qwen3_5 = json!({
        "layer_types": alternating("linear_attention"), "partial_rotary_factor": 0.5, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 5, "linear_value_head_dim": 3,
        // A norm over so few elements magnifies rounding whenever they are all near zero.
        "rms_norm_eps": 1e-3,
    });
    let experts = json!({"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 6});
    let own = match family {
        "gemma2" => with(
            sliding,
            json!({"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2, "query_pre_attn_scalar": 3}),
        ),
        "gemma3_text" | "olmo3" => with(sliding, json!({"query_pre_attn_scalar": 3})),
        "gemma4_text" => with(
            gemma4,
            json!({"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 100, "use_double_wide_mlp": true}),
        ),
        "gemma4_unified_text" => {
            with(gemma4, json!({"attention_k_eq_v": true, "num_global_key_value_heads": 2}))
        }
        "gpt_neox" => json!({"rotary_pct": 0.5}),
        "gpt_oss" => {
            with(sliding, json!({"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 3}))
        }
        "granite" => granite,
        "granitemoehybrid" => with(
            granite,
            json!({"num_local_experts": 0, "layer_types": vec!["attention"; 4], "shared_intermediate_size": 10}),
        ),
        "lfm2" => json!({"layer_types": alternating("conv"), "conv_bias": true, "block_multiple_of": 4}),
        "ministral3" => {
            json!({"rope_parameters": {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 2}})
        }
        "mistral" => json!({"sliding_window": 4}),
        "phi3" => json!({
            "partial_rotary_factor": 0.5, "original_max_position_embeddings": 4,
            "rope_scaling": {"type": "longrope", "short_factor": [1, 2], "long_factor": [3, 5]},
        }),
        "qwen3_5_text" => qwen3_5,
        "qwen3_5_moe_text" => with(qwen3_5, with(experts, json!({"shared_expert_intermediate_size": 7}))),
        "qwen3_moe" => with(experts, json!({"mlp_only_layers": [2]})),
        _ => json!({}),
    };
    with(json!({"num_hidden_layers": 4, "head_dim": 8, "pad_token_id": null}), own)
}

fn gemma4_experts() -> Value {
    json!({
        "enable_moe_block": true, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 6,
        "hidden_size_per_layer_input": 0,
    })
}

/// Yields a tiny model of each family, and those of options that change the way through a model.
fn every_family() -> impl Iterator<Item = ModelSpec> {
    let model = |family, changes| {
        let sizes = json!({"ffn_dim": 48, "max_position_embeddings": 256});
        spec(&with(with(with(tiny(family), sizes), features(family)), changes))
    };
    let options = [
        model("opt", json!({"word_embed_proj_dim": 16, "do_layer_norm_before": false})),
        model("gemma4_text", gemma4_experts()),
    ];
    crate::families::language_models().map(move |family| model(family, json!({}))).chain(options)
}

fn tied(config: Value) -> Value {
    with(config, json!({"tie_word_embeddings": true}))
}

fn opt_350m() -> Value {
    json!({
        "model_type": "opt", "hidden_size": 1024, "word_embed_proj_dim": 512, "ffn_dim": 4096,
        "num_hidden_layers": 24, "num_attention_heads": 16, "do_layer_norm_before": false,
    })
}

fn smollm2() -> Value {
    tied(llama_like("llama", [49152, 576, 1536, 30, 9, 3]))
}

fn adapt(config: &Value, lora: Value) -> anyhow::Result<Decoder> {
    Decoder::with_lora(spec(config), &lora, LoraSource::Flags)
}

#[track_caller]
fn assert_refused<T>(outcome: anyhow::Result<T>, words: &str) {
    let error = format!("{:#}", outcome.err().expect(words));
    assert!(error.contains(words), "no {words:?} in: {error}");
}

fn cpu() -> Rc<dyn Backend> {
    Rc::new(Cpu::new(Isa::choose().unwrap(), 1).unwrap())
}

/// Returns `len` values that are uniform in ±0.5.
fn random(key: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|element| (fold_in(key, element) % 2001) as f32 / 2000.0 - 0.5).collect()
}

fn random_weights(decoder: &Decoder) -> Vec<Vec<f32>> {
    decoder.parameters.iter().zip(0..).map(|(parameter, key)| random(key, parameter.elements())).collect()
}

fn upload(device: &dyn Backend, values: &[f32]) -> Tensor {
    device.floats(values).unwrap()
}
