//! No other program draws our dropout masks, so the adapters' gradients under dropout are checked by differences.

use std::rc::Rc;

use kernels::{Backend, Cpu, Dtype, Gradient, Isa, TARGET_STATS, fold_in};
use serde_json::json;

use crate::{Context, Decoder, LoraSource, ModelSpec, Runtime, Sequence};

/// The summed loss, and the gradient of each trainable parameter.
fn train(decoder: &Decoder, values: &[Vec<f32>], dropout_key: Option<u64>) -> (f64, Vec<Option<Vec<f32>>>) {
    let device = Rc::new(Cpu::new(Isa::choose().unwrap(), 1).unwrap());
    let runtime = Runtime::new(device.clone(), Dtype::F32, &decoder.spec, 8).unwrap();
    let upload = |values: &Vec<f32>| {
        let tensor = device.allocate(1, values.len(), Dtype::F32).unwrap();
        device.write(values, &tensor).unwrap();
        tensor
    };
    let weights: Vec<_> = values.iter().map(|values| Some(upload(values))).collect();
    let stale = |values| Gradient { tensor: upload(values), accumulate: false };
    let gradients: Vec<_> =
        decoder.parameters.iter().zip(values).map(|(p, values)| p.trainable.then(|| stale(values))).collect();
    let sequence =
        Sequence { tokens: &[3, 5, 7, 2, 9, 4], targets: vec![(1, 7), (3, 9), (5, 2)], dropout_key };
    let batch = decoder.batch(&runtime, &[sequence]).unwrap();
    let cx = Context { runtime: &runtime, batch: &batch, weights: &weights, gradients: &gradients };

    let (x, embedded) = decoder.embedding.forward(cx).unwrap();
    let (x, kept) = decoder.blocks[0].forward(cx, &x, false).unwrap();
    let (stats, d_x) = decoder.head.train(cx, &x, 1.0).unwrap();
    decoder.blocks[0].backward(cx, kept, &d_x).unwrap();
    decoder.embedding.backward(cx, embedded, d_x).unwrap();
    let loss = device.read(&stats).unwrap().into_iter().step_by(TARGET_STATS).map(f64::from).sum();
    (loss, gradients.into_iter().map(|gradient| Some(device.read(&gradient?.tensor).unwrap())).collect())
}

#[test]
fn gradients_under_dropout_are_the_slopes_of_the_loss() {
    const STEP: f32 = 1e-2;
    let on_tables = json!({"target_modules": ["embed_tokens", "lm_head", "q_proj"]});
    for (family, embedding_size, fields) in [
        ("opt", 6, json!({})),
        ("gpt2", 8, json!({})),
        ("llama", 8, json!({})),
        ("opt", 6, on_tables.clone()),
        ("llama", 8, on_tables),
        ("opt", 6, json!({"trainable_token_indices": [9, 2, 3]})),
        ("llama", 8, json!({"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [9, 10, 2]}})),
    ] {
        let config = json!({
            "model_type": family, "vocab_size": 11, "hidden_size": 8, "word_embed_proj_dim": embedding_size,
            "num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 12, "intermediate_size": 12,
            "activation_function": "gelu", "dropout": 0, "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0,
        });
        let mut lora = json!({"r": 3, "lora_alpha": 2, "lora_dropout": 0.4, "target_modules": "all-linear"});
        lora.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let mut decoder =
            Decoder::with_lora(ModelSpec::from_config(&config).unwrap(), &lora, LoraSource::Flags).unwrap();
        let noise = |key, len| (0..len as u64).map(|i| (fold_in(key, i) % 1000) as f32 / 1e3 - 0.5).collect();
        let mut values: Vec<Vec<f32>> =
            decoder.parameters.iter().zip(0..).map(|(p, key)| noise(key, p.elements())).collect();
        decoder.token_rows.iter().for_each(|rows| rows.clear(embedding_size, 0, &mut values[rows.table]));
        let (in_one_chunk, _) = train(&decoder, &values, Some(1));
        decoder.head.chunk_logits = 2 * 11;
        let (loss, gradients) = train(&decoder, &values, Some(1));
        assert!((loss - in_one_chunk).abs() < 1e-5, "{family}: the masks depend on the chunks");
        assert!((loss - train(&decoder, &values, None).0).abs() > 1e-3, "{family} dropped nothing");

        for (index, gradient) in gradients.iter().enumerate().filter_map(|(i, g)| Some((i, g.as_ref()?))) {
            let norm = gradient.iter().map(|g| g * g).sum::<f32>().sqrt();
            let loss_at = |step: f32| {
                let mut moved = values.clone();
                moved[index].iter_mut().zip(gradient).for_each(|(value, g)| *value += step * g / norm);
                train(&decoder, &moved, Some(1)).0
            };
            let slope = (loss_at(STEP) - loss_at(-STEP)) as f32 / (2.0 * STEP);
            // An fp32 loss near 7 is off by some 1e-6, which the division makes 1e-4.
            let name = &decoder.parameters[index].name;
            assert!((slope - norm).abs() <= 5e-3 * norm + 1e-4, "{name}: {slope} is not {norm}");
        }
    }
}
