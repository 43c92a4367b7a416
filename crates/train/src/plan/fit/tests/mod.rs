//! Plans for Llama 2 7B, on hardware that need not be here.

mod speed;

use std::sync::LazyLock;

use config::options::Strategy;
use cuda::Card;
use fsdp::AdamW;
use kernels::Dtype;
use model::{Decoder, LoraSource, ModelSpec};
use serde_json::json;

use super::{Choices, TokenBounds, TypicalStep, Workload};
use crate::distributed::capacity::{Capacity, Hardware};
use crate::objective::sft::Sft;
use crate::weights::quantization::StoredQuantization;

const GB: usize = 1_000_000_000;
const PARAMETERS: usize = 6_738_415_616;

static UNQUANTIZED: LazyLock<StoredQuantization> = LazyLock::new(StoredQuantization::default);
const ADAMW: AdamW = AdamW { beta1: 0.9, beta2: 0.999, epsilon: 1e-8, weight_decay: 0.0, is_8bit: false };

fn llama() -> ModelSpec {
    ModelSpec::from_config(&json!({"model_type": "llama"})).unwrap()
}

fn gpus(card: &str) -> Hardware {
    Hardware::Gpu { local_ranks: 8, card: Some(Card::named(card).unwrap()) }
}

/// Eight rows of up to 4,096 tokens for each GPU.
fn workload(decoder: &Decoder, ranks: usize, bytes: usize) -> Workload<'_> {
    Workload {
        decoder,
        stored: &UNQUANTIZED,
        objective: &Sft(kernels::TokenLoss::Nll),
        optimizer: Some(&ADAMW),
        compute: Dtype::Bf16,
        tf32: false,
        strategy: Strategy::FullShard,
        ranks,
        hybrid_shards: ranks,
        capacity: Capacity { bytes, max_useful_tokens: 16384, hardware: gpus("h100") },
        offload: false,
        offloaded_units: 0,
        train: TokenBounds {
            longest: 4096,
            longest_document: 4096,
            per_step: 8 * 4096,
            uniform: false,
            shares: false,
        },
        eval: None,
        typical: TypicalStep { tokens: 8 * 4096, sequences: 8, length: 4096, target_share: 1.0 },
        micro_batch_tokens: None,
        recompute: None,
        max_resident_units: None,
        useful_for_sharing: 0,
    }
}

#[test]
fn state_is_eighteen_bytes_a_trained_parameter_and_two_a_frozen_one() {
    let state = |workload: Workload| {
        let usage = workload.fit().unwrap().usage;
        [usage.weights, usage.gradients, usage.moments, usage.offloaded].map(|bytes| bytes * 8 / PARAMETERS)
    };
    let (full, lora) =
        (Decoder::new(llama()), Decoder::with_lora(llama(), &json!({}), LoraSource::Flags).unwrap());
    assert_eq!(state(workload(&full, 8, 80 * GB)), [6, 4, 8, 0]);
    assert_eq!(state(Workload { compute: Dtype::F32, ..workload(&full, 8, 80 * GB) }), [4, 4, 8, 0]);
    assert_eq!(state(Workload { offload: true, ..workload(&full, 8, 80 * GB) }), [2, 4, 0, 12]);
    assert_eq!(state(workload(&lora, 8, 80 * GB)), [2, 0, 0, 0]);
    assert_eq!(state(Workload { strategy: Strategy::NoShard, ..workload(&lora, 8, 80 * GB) }), [16, 0, 0, 0]);
}

#[test]
fn on_a_cpu_micro_batches_shrink_first_and_then_as_few_blocks_as_must_be_are_recomputed() {
    let decoder = Decoder::new(llama());
    let [roomy, shrunk, tight] = [200, 60, 28].map(|gigabytes| {
        let hardware = Hardware::Cpu { local_ranks: 8, threads: 1 };
        let capacity = Capacity { bytes: gigabytes * GB, max_useful_tokens: 16384, hardware };
        let workload = Workload { capacity, ..workload(&decoder, 8, 0) };
        let (fit, usable) = (workload.fit().unwrap(), workload.capacity.usable_bytes());
        assert!(
            fit.usage.total() <= usable && fit.choices.kept_mlp_activations + fit.choices.resident_units == 0
        );
        if let Some(fewer) = fit.choices.recomputed_blocks.checked_sub(1) {
            assert!(workload.usage(Choices::lean(4096, fewer)).unwrap().total() > usable);
        }
        (fit.choices.micro_batch_tokens, fit.choices.recomputed_blocks)
    });
    assert_eq!(roomy, (16384, 0));
    assert!(matches!(shrunk, (4097..16384, 0)), "{shrunk:?}");
    assert!(matches!(tight, (4096..4600, 1..32)), "{tight:?}");
}

#[test]
fn a_flag_wins_and_the_plan_fits_around_it() {
    let decoder = Decoder::new(llama());
    let fit = Workload { micro_batch_tokens: Some(20000), ..workload(&decoder, 8, 80 * GB) }.fit().unwrap();
    assert!(
        matches!((fit.choices.micro_batch_tokens, fit.choices.recomputed_blocks), (20000, 1..32)),
        "{fit:?}"
    );
    let fit = Workload { recompute: Some(true), ..workload(&decoder, 8, 200 * GB) }.fit().unwrap();
    assert_eq!((fit.choices.micro_batch_tokens, fit.choices.recomputed_blocks), (16384, 32));
    let refusal =
        Workload { recompute: Some(false), ..workload(&decoder, 8, 32 * GB) }.fit().unwrap_err().to_string();
    assert!(
        refusal.contains("--activation_checkpointing left out") && refusal.contains("--max_length"),
        "{refusal}"
    );
}

#[test]
fn a_refusal_names_the_fewest_ranks_that_fit_and_nothing_that_would_not() {
    let decoder = Decoder::new(llama());
    let refusal = workload(&decoder, 1, 24 * GB).fit().unwrap_err().to_string();
    let ranks = refusal.lines().find_map(|line| line.trim().strip_prefix("--num_processes ")).unwrap();
    let ranks: usize = ranks.parse().unwrap();
    assert!(
        workload(&decoder, ranks, 24 * GB).fit().is_ok()
            && workload(&decoder, ranks - 1, 24 * GB).fit().is_err()
    );
    assert!(
        refusal.contains("--use_peft") && !refusal.contains("--max_length") && !refusal.contains("offload"),
        "{refusal}"
    );
}

#[test]
fn eight_bit_moments_and_frozen_parameters_save_their_share() {
    let (full, eight_bit) = (Decoder::new(llama()), AdamW { is_8bit: true, ..ADAMW });
    let state = |workload: Workload| {
        let usage = workload.usage(Choices::lean(4096, 0)).unwrap();
        [usage.gradients, usage.moments].map(|bytes| bytes * 80 / PARAMETERS)
    };
    // These are tenths of a byte. The embedding keeps fp32 moments.
    assert_eq!(state(Workload { optimizer: Some(&eight_bit), ..workload(&full, 8, 80 * GB) }), [40, 21]);
    let attention = Decoder::partly_frozen(llama(), &[], &["self_attn".to_owned()]).unwrap();
    assert_eq!(state(workload(&attention, 8, 80 * GB)), [12, 25]);
}

#[test]
fn four_bits_are_offered_where_they_would_do_and_never_chosen() {
    let (full, mut lora) =
        (Decoder::new(llama()), Decoder::with_lora(llama(), &json!({}), LoraSource::Flags).unwrap());
    let refusal = |decoder: &Decoder| workload(decoder, 1, 12 * GB).fit().unwrap_err().to_string();
    assert!(refusal(&full).contains("\n  --use_peft --load_in_4bit\n"), "{}", refusal(&full));
    assert!(refusal(&lora).contains("\n  --load_in_4bit\n"), "{}", refusal(&lora));
    UNQUANTIZED.choose(&mut lora, Some(quant::Scheme::ALL[0]));
    assert_eq!(workload(&lora, 1, 12 * GB).fit().unwrap().usage.weights / (GB / 10), 41);
}

#[test]
fn qlora_fits_14b_on_16_gb_and_with_offloading_70b_on_two_of_24() {
    let fit = |sizes: serde_json::Value, ranks, bytes, offload| {
        let spec = ModelSpec::from_config(&sizes).unwrap();
        let all_linear = json!({"r": 16, "lora_dropout": 0.05, "target_modules": "all-linear"});
        let mut decoder = Decoder::with_lora(spec, &all_linear, LoraSource::Flags).unwrap();
        decoder.grow_logit_chunks(bytes / 128);
        UNQUANTIZED.choose(&mut decoder, Some(quant::Scheme::ALL[0]));
        let train = TokenBounds {
            longest: 1024,
            longest_document: 1024,
            per_step: 1024,
            uniform: true,
            shares: false,
        };
        let typical = TypicalStep { tokens: 1024, sequences: 1, length: 1024, target_share: 1.0 };
        Workload { train, typical, offload, ..workload(&decoder, ranks, bytes) }.fit()
    };
    let qwen = json!({
        "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 17408,
        "num_hidden_layers": 40, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128,
    });
    let offloaded =
        [16, 24].map(|gigabytes| fit(qwen.clone(), 1, gigabytes * GB, false).unwrap().usage.offloaded);
    assert_eq!(offloaded, [2 * 151936 * 5120, 0]);

    let llama = json!({
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
    });
    let refusal = fit(llama.clone(), 2, 24 * GB, false).unwrap_err().to_string();
    assert!(refusal.contains("--fsdp_offload_params true"), "{refusal}");
    assert!((2..60).contains(&fit(llama, 2, 24 * GB, true).unwrap().offloaded_units));
}

#[test]
fn on_a_cpu_the_remedy_is_fewer_ranks() {
    let (decoder, hardware) = (Decoder::new(llama()), Hardware::Cpu { local_ranks: 8, threads: 1 });
    let capacity = Capacity { bytes: 150 * GB / 8, max_useful_tokens: 2048, hardware };
    let refusal = Workload { capacity, ..workload(&decoder, 8, 0) }.fit().unwrap_err().to_string();
    assert!(refusal.contains("--num_processes 2\n"), "{refusal}");
}

#[test]
fn adapters_keep_little_more_and_layers_below_the_first_of_them_nothing() {
    let kept =
        |decoder: Decoder| workload(&decoder, 8, 80 * GB).usage(Choices::lean(4096, 0)).unwrap().activations;
    let adapted = |config| Decoder::with_lora(llama(), &config, LoraSource::Flags).unwrap();
    let full = kept(Decoder::new(llama()));
    let queries_and_values = kept(adapted(json!({})));
    let last_layer = kept(adapted(json!({"layers_to_transform": 31})));
    assert!(queries_and_values < full + full / 1000, "{queries_and_values} of {full}");
    assert!(last_layer < queries_and_values / 20, "{last_layer} of {queries_and_values}");
}

#[test]
fn memory_is_linear_in_the_tokens_and_holds_one_chunk_of_logits() {
    let bytes = |vocab_size: usize, tokens: usize| {
        let decoder = Decoder::new(llama().with_vocab_size(vocab_size));
        // On one rank the head's gradient needs no buffer, which would grow with the vocabulary.
        let usage = workload(&decoder, 1, 80 * GB).usage(Choices::lean(tokens, 32)).unwrap();
        usage.activations + usage.workspace
    };
    assert!(bytes(32000, 16384) <= 4 * bytes(32000, 4096));
    assert!(bytes(1 << 20, 16384) <= bytes(32000, 16384) * 21 / 20);
}

#[test]
fn every_strategy_is_refused_with_a_remedy_on_any_mesh() {
    let decoder = Decoder::new(llama());
    for strategy in [
        Strategy::FullShard,
        Strategy::ShardGradOp,
        Strategy::NoShard,
        Strategy::HybridShard,
        Strategy::HybridShardZero2,
    ] {
        for (ranks, local_ranks, hybrid_shards) in [(2, 2, 2), (4, 4, 2), (4, 2, 2), (6, 3, 6)] {
            for hardware in [Hardware::Cpu { local_ranks, threads: 1 }, gpus("h100")] {
                let capacity = Capacity { bytes: GB, max_useful_tokens: 2048, hardware };
                let job = Workload { strategy, hybrid_shards, capacity, ..workload(&decoder, ranks, 0) };
                let refusal = job.fit().unwrap_err().to_string();
                assert!(refusal.contains("It would fit with"), "{refusal}");
            }
        }
    }
}

#[test]
fn replicas_on_other_machines_all_reduce_through_buffers_of_their_own() {
    let decoder = Decoder::new(llama());
    let buffers = |local_ranks| {
        let hardware = Hardware::Cpu { local_ranks, threads: 1 };
        let capacity = Capacity { bytes: 200 * GB, max_useful_tokens: 2048, hardware };
        let job = Workload {
            strategy: Strategy::HybridShard,
            hybrid_shards: 2,
            capacity,
            ..workload(&decoder, 4, 0)
        };
        job.usage(Choices::lean(4096, 0)).unwrap().gathered_units
    };
    assert!(buffers(2) > buffers(4));
}
