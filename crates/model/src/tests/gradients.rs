//! Every parameter's gradient against finite differences of the loss.
//!
//! A layer joins with one line in the list below: a small decoder that has it. Each parameter is judged by its own
//! gradient's norm, so a wrong scale on a small tensor, which Adam would hide, fails here. Dropout is on, since no
//! other program draws our masks.

use std::rc::Rc;

use kernels::{Backend, Dtype, Gradient, TARGET_STATS, Tensor};
use serde_json::{Value, json};

use super::provider::Provider;
use super::{cpu, features, gemma4_experts, random, random_weights, spec, upload, with};
use crate::{Decoder, Dora, Keep, LoraSource, ModelSpec, Recomputation, Sequence};

macro_rules! gradient_tests {
    ($($name:ident: $decoder:expr;)+) => {
        $(#[test]
        fn $name() {
            check($decoder);
        })+
    };
}

gradient_tests! {
    gqa_rope_rms_norm_and_swiglu: full(small("llama", json!({})));
    biases: full(small("llama", json!({"attention_bias": true, "mlp_bias": true})));
    tied_head: full(small("llama", json!({"tie_word_embeddings": true})));
    attention_dropout: full(small("llama", json!({"attention_dropout": 0.3})));
    sliding_window: full(small("mistral", json!({"sliding_window": 3})));
    qk_norm: full(small("qwen3", json!({})));
    delta_net_and_gated_attention: full(featured("qwen3_5_text"));
    short_convolution: full(featured("lfm2"));
    scaled_embedding_and_zero_centered_norms: full(featured("gemma"));
    soft_caps_and_branch_norms: full(featured("gemma2"));
    per_layer_embeddings_and_shared_kv: full(featured("gemma4_text"));
    keys_as_values: full(featured("gemma4_unified_text"));
    fused_gate_and_partial_long_rope: full(featured("phi3"));
    norms_over_all_heads_and_none_before_a_mixer: full(featured("olmo3"));
    scaled_branches_and_logits: full(featured("granitemoehybrid"));
    growing_queries: full(featured("ministral3"));
    parallel_sublayers: full(featured("gpt_neox"));
    parallel_sublayers_with_dropout: full(small("gpt_neox", json!({"rotary_pct": 0.5, "hidden_dropout": 0.2})));
    experts_beside_a_dense_layer: full(small("qwen3_moe", all_chosen(features("qwen3_moe"))));
    shared_expert: full(featured("qwen3_5_moe_text"));
    sinks_and_experts_with_biases: full(featured("gpt_oss"));
    experts_with_norms_and_scales: full(small("gemma4_text", all_chosen(with(features("gemma4_text"), gemma4_experts()))));
    lora_on_experts_and_the_router: lora_on(featured("qwen3_moe"), json!({"lora_dropout": 0}));
    lora_on_transposed_experts: lora_on(featured("gpt_oss"), on_parameters(&["gate_up_proj", "down_proj"]));
    lora_on_one_projection_of_experts: lora_on(featured("qwen3_5_moe_text"), on_parameters(&["experts.down_proj"]));
    lora_beside_frozen_experts: lora_on(featured("qwen3_5_moe_text"), json!({}));
    lora_on_a_delta_net: lora_on(featured("qwen3_5_text"), json!({}));
    lora_on_a_short_convolution: lora_on(featured("lfm2"), json!({}));
    lora_on_per_layer_embeddings: lora_on(featured("gemma4_text"), json!({}));
    lora_on_a_reader_of_shared_kv: lora_on(featured("gemma4_text"), json!({"layers_to_transform": 3}));
    lora_on_scaled_tables: lora_on(featured("granite"), on_tables());
    scaled_trainable_tokens: lora_on(featured("gemma2"), tokens(json!([9, 2, 3])));
    fused_qkv_layer_norm_and_learned_positions: full(small("gpt2", json!({})));
    narrow_embedding: full(small("opt", json!({"word_embed_proj_dim": 6})));
    norm_after_sum: full(small("opt", json!({"do_layer_norm_before": false})));
    lora_on_some_parts_of_a_gemm: lora_on(small("qwen2", json!({})), json!({"target_modules": ["q_proj", "v_proj", "up_proj"]}));
    one_part_of_a_gemm_trains: lora_on(small("qwen2", json!({})), json!({"target_modules": ["q_proj"], "modules_to_save": ["k_proj"]}));
    lora: lora_on(small("llama", json!({})), json!({}));
    lora_on_fused_qkv: lora_on(small("gpt2", json!({})), json!({}));
    lora_on_narrow_embedding: lora_on(small("opt", json!({"word_embed_proj_dim": 6})), json!({}));
    lora_on_the_last_layer: lora_on(small("llama", json!({})), json!({"layers_to_transform": 1}));
    lora_on_tables: lora_on(small("llama", json!({})), on_tables());
    lora_on_tied_tables: lora_on(small("opt", json!({"word_embed_proj_dim": 6})), on_tables());
    dora: lora_on(small("qwen2", json!({})), json!({"use_dora": true, "target_modules": ["q_proj", "v_proj", "down_proj"]}));
    dora_on_transposed_weights: lora_on(small("gpt2", json!({})), json!({"use_dora": true, "lora_dropout": 0}));
    dora_on_tables: lora_on(featured("granite"), with(on_tables(), json!({"use_dora": true})));
    trainable_tokens: lora_on(small("llama", json!({})), tokens(json!({"embed_tokens": [7, 3], "lm_head": [9, 10, 2]})));
    tied_trainable_tokens: lora_on(small("opt", json!({"word_embed_proj_dim": 6})), tokens(json!([9, 2, 3])));
}

const VOCAB_SIZE: usize = 11;

/// The config has every family's names for its sizes. Its activations are smooth, as finite differences need.
fn small(family: &str, changes: Value) -> ModelSpec {
    let config = json!({
        "model_type": family, "vocab_size": VOCAB_SIZE, "hidden_size": 8, "intermediate_size": 12, "ffn_dim": 12,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 6,
        "max_position_embeddings": 8, "activation_function": "gelu",
    });
    spec(&with(config, changes))
}

fn featured(family: &str) -> ModelSpec {
    small(family, features(family))
}

/// In some models a finite difference would step over a tie between experts. With all of them chosen there is none.
fn all_chosen(config: Value) -> Value {
    with(config, json!({"num_experts": 3, "num_experts_per_tok": 3, "top_k_experts": 3}))
}

fn full(spec: ModelSpec) -> Decoder {
    Decoder::new(spec)
}

fn lora_on(spec: ModelSpec, changes: Value) -> Decoder {
    let config = json!({"r": 3, "lora_alpha": 2, "lora_dropout": 0.4, "target_modules": "all-linear"});
    Decoder::with_lora(spec, &with(config, changes), LoraSource::Flags).unwrap()
}

fn on_tables() -> Value {
    json!({"target_modules": ["embed_tokens", "lm_head", "q_proj"]})
}

fn on_parameters(names: &[&str]) -> Value {
    json!({"target_modules": null, "target_parameters": names, "lora_dropout": 0})
}

fn tokens(indices: Value) -> Value {
    json!({"trainable_token_indices": indices})
}

/// The furthest that a parameter moves each way, along a unit direction.
const STEP: f32 = 1e-2;
const RANDOM_DIRECTIONS: u64 = 3;
/// The weights differ, and one is negative, as under a preference loss.
const TARGET_WEIGHTS: [f32; 5] = [1.0, 0.5, -0.75, 1.25, 0.25];

fn check(mut decoder: Decoder) {
    let device = cpu();
    let mut weights = random_weights(&decoder);
    for tokens in &decoder.trainable_tokens {
        tokens.clear(decoder.parameters[tokens.table].shape[1], 0, &mut weights[tokens.table]);
    }
    // DoRA's backward pass takes the norms as constants, which they nearly are when the base's are this large.
    for Dora { magnitudes, base_norms } in decoder.adapters.iter().filter_map(|adapter| adapter.dora) {
        weights[base_norms].fill(200.0);
        weights[magnitudes].iter_mut().for_each(|magnitude| *magnitude = 200.0 * (1.0 + *magnitude));
    }
    let in_one_chunk = Run::new(&decoder, &device).loss(&weights);
    decoder.head.chunk_logits = 2 * VOCAB_SIZE;
    let run = Run::new(&decoder, &device);
    assert!((run.loss(&weights) - in_one_chunk).abs() < 1e-5, "the loss depends on the head's chunks");

    let gradients = run.gradients(&weights, f32::NAN, false);
    for (recomputed_blocks, kept_mlp_activations) in [(decoder.num_blocks(), 0), (0, 1)] {
        let other = Run { recomputation: Recomputation { recomputed_blocks, kept_mlp_activations }, ..run };
        assert_eq!(
            other.gradients(&weights, f32::NAN, false),
            gradients,
            "recomputation changes the gradients"
        );
    }
    for (other, what) in [
        (Run { fused: false, ..run }, "which GEMMs are fused"),
        (Run { is_sharded: true, ..run }, "how tables are reduced, or experts grouped"),
    ] {
        for ((index, usual), (_, other)) in gradients.iter().zip(other.gradients(&weights, f32::NAN, false)) {
            let is_close = usual.iter().zip(other).all(|(a, b)| (a - b).abs() < 1e-5);
            assert!(is_close, "{} depends on {what}", decoder.parameters[*index].name);
        }
    }
    let accumulated = run.gradients(&weights, 1.0, true);

    for ((index, gradient), (_, accumulated)) in gradients.iter().zip(&accumulated) {
        let name = &decoder.parameters[*index].name;
        let is_added = gradient.iter().zip(accumulated).all(|(new, sum)| (1.0 + new - sum).abs() < 1e-5);
        assert!(is_added, "{name} does not add to the gradient of an earlier micro-batch");

        // The gradient's own direction shows a wrong scale, and the others show a part that is missing.
        let random_directions = (0..RANDOM_DIRECTIONS).map(|key| random(u64::MAX - key, gradient.len()));
        for direction in random_directions.chain([gradient.clone()]).filter(|direction| norm(direction) > 0.0)
        {
            let expected = dot(gradient, &direction) / norm(&direction);
            // A steep loss also curves sharply, and there a shorter step still stands out from the rounding.
            let slope = run.slope(&weights, *index, &direction, STEP / (10.0 * norm(gradient)).max(1.0));
            // An fp32 loss near 5 is off by some 1e-6, which the division by the step makes 1e-4.
            let tolerance = 5e-3 * norm(gradient) + 1e-4;
            assert!((slope - expected).abs() <= tolerance, "{name}: the slope is {slope}, not {expected}");
        }
    }
}

/// Runs one micro-batch of two sequences.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    decoder: &'a Decoder,
    device: &'a Rc<dyn Backend>,
    dropout_key: Option<u64>,
    recomputation: Recomputation,
    /// Whether parameters lie end to end, as under FSDP, so that they share GEMMs.
    fused: bool,
    is_sharded: bool,
}

impl<'a> Run<'a> {
    pub(super) fn new(decoder: &'a Decoder, device: &'a Rc<dyn Backend>) -> Self {
        Self {
            decoder,
            device,
            dropout_key: Some(1),
            recomputation: Recomputation::default(),
            fused: true,
            is_sharded: false,
        }
    }

    fn loss(self, weights: &[Vec<f32>]) -> f64 {
        self.pass(weights, Vec::new())
    }

    /// Returns the central difference of the loss as one parameter moves along `direction`.
    fn slope(self, weights: &[Vec<f32>], parameter: usize, direction: &[f32], step: f32) -> f32 {
        let loss_at = |step: f32| {
            let mut moved = weights.to_vec();
            let scale = step / norm(direction);
            moved[parameter].iter_mut().zip(direction).for_each(|(value, along)| *value += scale * along);
            self.loss(&moved)
        };
        (loss_at(step) - loss_at(-step)) as f32 / (2.0 * step)
    }

    /// Returns each trainable parameter's index and gradient. The gradients hold `earlier` before the pass.
    pub(super) fn gradients(
        self,
        weights: &[Vec<f32>],
        earlier: f32,
        accumulate: bool,
    ) -> Vec<(usize, Vec<f32>)> {
        let device = &**self.device;
        let parameters = &self.decoder.parameters;
        let values: Vec<_> = parameters.iter().map(|parameter| vec![earlier; parameter.elements()]).collect();
        let tensors = parameters.iter().zip(self.upload_all(&values));
        let gradients: Vec<_> = tensors
            .map(|(parameter, tensor)| parameter.trainable.then_some(Gradient { tensor, accumulate }))
            .collect();
        self.pass(weights, gradients.clone());
        let read = |(index, gradient): (usize, Option<Gradient>)| {
            Some((index, device.read(&gradient?.tensor).unwrap()))
        };
        gradients.into_iter().enumerate().filter_map(read).collect()
    }

    /// Takes values for each parameter.
    fn upload_all(self, values: &[Vec<f32>]) -> Vec<Tensor> {
        let device = &**self.device;
        if !self.fused {
            return values.iter().map(|values| upload(device, values)).collect();
        }
        let mut order: Vec<usize> = (0..values.len()).collect();
        let parameters = &self.decoder.parameters;
        order.sort_by_key(|&index| (parameters[index].trainable, parameters[index].decays()));
        let flat = upload(device, &order.iter().flat_map(|&index| values[index].clone()).collect::<Vec<_>>());
        let view = |index: usize| {
            let first: usize =
                order.iter().take_while(|&&other| other != index).map(|&other| values[other].len()).sum();
            flat.col_range(first..first + values[index].len())
        };
        (0..values.len()).map(view).collect()
    }

    /// Returns the loss. The backward pass runs unless `gradients` is empty.
    fn pass(self, weights: &[Vec<f32>], gradients: Vec<Option<Gradient>>) -> f64 {
        let Self { decoder, device, dropout_key, recomputation, .. } = self;
        let sequences = [
            Sequence { dropout_key, ..Sequence::new(&[3, 5, 7, 2, 9, 4], vec![(1, 7), (3, 9), (5, 2)]) },
            Sequence {
                dropout_key: dropout_key.map(|key| key + 1),
                ..Sequence::new(&[7, 7, 10], vec![(0, 7), (2, 6)])
            },
        ];
        let runtime = decoder.runtime(device.clone(), Dtype::F32, 8).unwrap();
        let batch = decoder.batch(&runtime, &sequences).unwrap();
        let weights = self.upload_all(weights).into_iter().map(Some).collect();
        let is_forward_only = gradients.is_empty();
        let mut provider = Provider::new(decoder, weights, gradients, self.is_sharded);
        let keep = if is_forward_only { Keep::Nothing } else { Keep::ForBackward(recomputation) };
        let mut activations = decoder.forward(&mut provider, &runtime, &batch, keep).unwrap();
        // With its counts held fixed, an auxiliary loss is linear in the experts' probabilities.
        let mut aux_loss = 0.0;
        if let Some(stats) = &activations.router_stats {
            let slopes = random(0, stats.cols() / 2);
            let of_layer = |stats: &[f32]| f64::from(dot(&stats[slopes.len()..], &slopes));
            aux_loss = device.read(stats).unwrap().chunks(stats.cols()).map(of_layer).sum();
            activations.d_router_probabilities = Some(upload(&**device, &slopes));
        }
        let stats = if is_forward_only {
            decoder.score(&mut provider, &activations)
        } else {
            decoder.backward(&mut provider, activations, &TARGET_WEIGHTS)
        };
        let losses = device.read(&stats.unwrap()).unwrap().into_iter().step_by(TARGET_STATS);
        aux_loss
            + losses
                .zip(TARGET_WEIGHTS)
                .map(|(loss, weight)| f64::from(loss) * f64::from(weight))
                .sum::<f64>()
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn norm(values: &[f32]) -> f32 {
    dot(values, values).sqrt()
}

#[test]
fn the_cases_with_dropout_do_drop() {
    let device = cpu();
    for decoder in [
        full(small("gpt2", json!({}))),
        full(small("llama", json!({"attention_dropout": 0.3}))),
        lora_on(small("llama", json!({})), json!({})),
    ] {
        let (run, weights) = (Run::new(&decoder, &device), random_weights(&decoder));
        let without = Run { dropout_key: None, ..run };
        assert!((run.loss(&weights) - without.loss(&weights)).abs() > 1e-3);
    }
}

#[test]
fn a_norm_weight_of_zero_has_its_gradient() {
    let (decoder, device) = (full(small("llama", json!({}))), cpu());
    let index =
        decoder.parameters.iter().position(|parameter| parameter.name.contains("input_layernorm")).unwrap();
    let (run, mut weights) = (Run::new(&decoder, &device), random_weights(&decoder));
    let [at_zero, nearby] = [0.0, 1e-5].map(|weight| {
        weights[index][2] = weight;
        run.gradients(&weights, f32::NAN, false)[index].1[2]
    });
    assert!(nearby != 0.0 && (at_zero - nearby).abs() < 1e-2 * nearby.abs(), "{at_zero}, not {nearby}");
}
