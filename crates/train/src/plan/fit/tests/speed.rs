//! What a step costs on GPUs, and which plan that makes the fastest.

use config::options::Strategy;
use cuda::Cost;
use model::{Decoder, LoraSource, ModelSpec};
use serde_json::{Value, json};

use super::{GB, gpus, llama, workload};
use crate::distributed::capacity::Capacity;
use crate::plan::fit::{Choices, TokenBounds, TypicalStep, Workload};

const TOKENS: usize = 8192;
const HIDDEN: usize = 1536;
const INTERMEDIATE: usize = 8960;

/// Qwen2.5-1.5B, with some fields changed.
fn qwen(changes: Value) -> ModelSpec {
    let mut config = json!({
        "model_type": "qwen2", "vocab_size": 151_936, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": 28, "num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": true,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelSpec::from_config(&config).unwrap()
}

/// Each H100 has `rows` full rows of 1,024 tokens in a step.
fn full_rows(decoder: &Decoder, ranks: usize, rows: usize) -> Workload<'_> {
    Workload {
        train: TokenBounds {
            longest: 1024,
            longest_document: 1024,
            per_step: rows * 1024,
            uniform: true,
            shares: false,
        },
        typical: TypicalStep { tokens: rows * 1024, sequences: rows, length: 1024, target_share: 1.0 },
        ..workload(decoder, ranks, 85 * GB)
    }
}

fn cost(workload: Workload) -> Cost {
    workload.estimate(workload.fit().unwrap().choices).unwrap().unwrap().cost
}

fn gemms(cost: &Cost) -> usize {
    cost.gemms.values().sum()
}

/// Returns the launches, the GEMMs, and our kernels' bytes for each token that one more block adds to a step.
fn of_a_block(cost_with: impl Fn(ModelSpec) -> Cost, mut changes: Value) -> [usize; 3] {
    let [fewer, more] = [4, 5].map(|layers| {
        changes["num_hidden_layers"] = layers.into();
        cost_with(qwen(changes.clone()))
    });
    [
        more.launches - fewer.launches,
        gemms(&more) - gemms(&fewer),
        (more.kernel_bytes - fewer.kernel_bytes) / TOKENS,
    ]
}

#[test]
fn a_block_stays_within_its_budget() {
    let on_one = |spec| cost(full_rows(&Decoder::new(spec), 1, 8));
    let [launches, gemms, bytes] = of_a_block(on_one, json!({}));
    assert_eq!((launches, gemms), (35, 12));
    // The activation moves 16 bytes an element. The norms move 40, and RoPE, V's copies and the biases' sum 14.
    assert!(bytes <= 16 * INTERMEDIATE + 55 * HIDDEN, "{bytes}");

    let [launches, gemms, _] = of_a_block(on_one, json!({"model_type": "qwen3", "head_dim": 128}));
    assert!(launches <= 41 && gemms == 12, "with QK norm, {launches} launches and {gemms} GEMMs");
}

#[test]
fn sharding_adds_only_the_sum_into_the_gradient_shard() {
    let bytes =
        |ranks| of_a_block(|spec| cost(full_rows(&Decoder::new(spec), ranks, 8)), json!({}))[2] * TOKENS;
    let parameters = HIDDEN * (3 * INTERMEDIATE + 2 * HIDDEN + 2 * 256);
    // A rank reads its eighth of the sum in bf16, and writes it in fp32.
    let added = bytes(8) - bytes(1);
    assert!(added <= 6 * parameters / 8 + TOKENS, "{added}");
}

#[test]
fn lora_keeps_the_fused_gemms_and_recomputation_skips_the_last_one() {
    let with_lora =
        |spec| cost(full_rows(&Decoder::with_lora(spec, &json!({}), LoraSource::Flags).unwrap(), 1, 8));
    // The four frozen layers have two GEMMs each, and the adapters on Q and V six each.
    assert_eq!(of_a_block(with_lora, json!({}))[1], 4 * 2 + 2 * 6);
    let recomputing = |spec| cost(Workload { recompute: Some(true), ..full_rows(&Decoder::new(spec), 1, 8) });
    assert_eq!(of_a_block(recomputing, json!({}))[1], 12 + 3);
}

#[test]
fn a_whole_step_stays_within_its_budget() {
    let cost = cost(full_rows(&Decoder::new(qwen(json!({}))), 1, 8));
    assert!(cost.launches <= 1100 && cost.kernel_bytes <= 60 * GB && cost.host_waits == 2, "{cost:?}");
}

#[test]
fn heads_that_cudnn_refuses_cost_less_than_twice_what_it_would() {
    let seconds = |heads: usize, head_dim: usize| {
        let changes = json!({"num_attention_heads": heads, "num_key_value_heads": 512 / head_dim, "head_dim": head_dim});
        cost(full_rows(&Decoder::new(qwen(changes)), 1, 8)).seconds
    };
    let (fused, tiled) = (seconds(12, 256), seconds(6, 512));
    assert!(
        tiled.attention == 0.0 && tiled.total() - fused.total() < fused.attention,
        "{fused:?}, {tiled:?}"
    );
}

#[test]
fn resident_weights_are_gathered_once_a_step_and_frozen_ones_never_again() {
    let (full, lora) =
        (Decoder::new(qwen(json!({}))), Decoder::with_lora(qwen(json!({})), &json!({}), LoraSource::Flags));
    let sent = |decoder| {
        cost(Workload { micro_batch_tokens: Some(2048), ..full_rows(decoder, 8, 8) }).collective_bytes as f64
    };
    let one_pass = 2.0 * 1.544e9 * 7.0 / 8.0;
    // Each of the four micro-batches reduces the gradients.
    assert_eq!((sent(&full) / one_pass).round(), 1.0 + 4.0);
    assert!(sent(&lora.unwrap()) < 0.01 * one_pass);
}

#[test]
fn replicas_reduce_in_bf16_and_mostly_behind_the_backward_pass() {
    let decoder = Decoder::new(qwen(json!({})));
    let cost = cost(Workload { strategy: Strategy::NoShard, ..full_rows(&decoder, 8, 8) });
    assert_eq!((cost.collective_bytes as f64 / (2.0 * 7.0 / 8.0 * 1.544e9)).round(), 2.0);
    let alone = cost.collective_bytes as f64 / 360e9;
    assert!(cost.seconds.communication < 0.4 * alone, "{:?} against {alone}", cost.seconds);
}

#[test]
fn a_slow_link_is_worth_recomputing_blocks_and_a_fast_one_is_not() {
    let decoder = Decoder::new(llama());
    let [nvlink, pcie] = ["a100-80gb", "a100-80gb-pcie"].map(|card| {
        let capacity = Capacity { bytes: 45 * GB, max_useful_tokens: 16384, hardware: gpus(card) };
        let workload = Workload { capacity, ..full_rows(&decoder, 8, 16) };
        let fit = workload.fit().unwrap();
        assert!(fit.usage.total() <= capacity.usable_bytes());

        let seconds = |choices| workload.estimate(choices).unwrap().unwrap().step_seconds;
        let chosen = seconds(fit.choices);
        for tokens in [1024, 2048, 4096, 8192, 16384] {
            for other in [0, 8, 16, 24, 32].map(|blocks| Choices::lean(tokens, blocks)) {
                assert!(
                    !workload.fits(other).unwrap() || chosen <= 1.005 * seconds(other),
                    "{other:?} beats {fit:?}"
                );
            }
        }
        fit.choices
    });
    assert!(nvlink.recomputed_blocks == 0 && pcie.recomputed_blocks > 0, "{nvlink:?}, {pcie:?}");
    assert!(pcie.micro_batch_tokens > nvlink.micro_batch_tokens);
}

#[test]
fn a_flag_bounds_the_resident_units() {
    let decoder = Decoder::new(qwen(json!({"num_hidden_layers": 4})));
    let resident = |max_resident_units| {
        Workload { max_resident_units, ..full_rows(&decoder, 8, 1) }.fit().unwrap().choices.resident_units
    };
    assert_eq!([None, Some(100), Some(5), Some(0)].map(resident), [6, 6, 5, 0]);
}
