//! Tests of whole decoders, and what they share. The parity cases compare the mathematics with transformers'.

mod decode;
mod families;
mod gradients;
mod lora;
mod rounding;

use std::rc::Rc;

use kernels::{Backend, Cpu, Dtype, Isa, Tensor, fold_in};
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
    let tensor = device.allocate(1, values.len(), Dtype::F32).unwrap();
    device.write(values, &tensor).unwrap();
    tensor
}

/// Makes every layer after the first read the first one's keys and values.
fn with_shared_kv(mut spec: ModelSpec) -> ModelSpec {
    for (layer, attention) in spec.attentions_mut() {
        attention.shares_kv = layer == 0;
        attention.kv_from_layer = (layer > 0).then_some(0);
    }
    spec
}
