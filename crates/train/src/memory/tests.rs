//! Plans for Llama 2 7B, on hardware that need not be here.

use kernels::Dtype;
use model::{Decoder, Description, Origin};
use serde_json::json;

use super::{Capacity, Hardware, Job, Tokens};
use crate::options::Strategy;

const GB: usize = 1_000_000_000;
const PARAMETERS: usize = 6_738_415_616;

fn llama() -> Description {
    Description::from_config(&json!({"model_type": "llama"})).unwrap()
}

/// Eight rows of up to 4,096 tokens for each GPU.
fn job(decoder: &Decoder, ranks: usize, bytes: usize) -> Job<'_> {
    Job {
        decoder,
        compute: Dtype::Bf16,
        strategy: Strategy::FullShard,
        ranks,
        hybrid_shards: ranks,
        capacity: Capacity { bytes, ample_tokens: 16384, hardware: Hardware::Gpu },
        offload: false,
        train: Tokens { longest: 4096, in_all: 8 * 4096, uniform: false },
        eval: None,
        micro_batch_tokens: None,
        recompute: None,
    }
}

#[test]
fn state_is_eighteen_bytes_a_trained_parameter_and_two_a_frozen_one() {
    let state = |job: Job| {
        let usage = job.fit().unwrap().usage;
        [usage.weights, usage.gradients, usage.moments, usage.offloaded].map(|bytes| bytes * 8 / PARAMETERS)
    };
    let (full, lora) =
        (Decoder::new(llama()), Decoder::with_lora(llama(), &json!({}), Origin::Flags).unwrap());
    assert_eq!(state(job(&full, 8, 80 * GB)), [6, 4, 8, 0]);
    assert_eq!(state(Job { compute: Dtype::F32, ..job(&full, 8, 80 * GB) }), [4, 4, 8, 0]);
    assert_eq!(state(Job { offload: true, ..job(&full, 8, 80 * GB) }), [2, 4, 0, 12]);
    assert_eq!(state(job(&lora, 8, 80 * GB)), [2, 0, 0, 0]);
    assert_eq!(state(Job { strategy: Strategy::NoShard, ..job(&lora, 8, 80 * GB) }), [16, 0, 0, 0]);
}

#[test]
fn micro_batches_are_cut_first_and_then_as_few_blocks_as_must_be_are_recomputed() {
    let decoder = Decoder::new(llama());
    let [roomy, cut, tight] = [200, 80, 32].map(|gigabytes| {
        let job = job(&decoder, 8, gigabytes * GB);
        let (fit, usable) = (job.fit().unwrap(), job.capacity.usable_bytes());
        assert!(fit.usage.total() <= usable);
        if let Some(fewer) = fit.recomputed_blocks.checked_sub(1) {
            assert!(job.usage(4096, fewer).unwrap().total() > usable);
        }
        (fit.micro_batch_tokens, fit.recomputed_blocks)
    });
    assert_eq!(roomy, (16384, 0));
    assert!(matches!(cut, (4097..16384, 0)), "{cut:?}");
    assert!(matches!(tight, (4096..4600, 1..32)), "{tight:?}");
}

#[test]
fn a_flag_wins_and_the_plan_fits_around_it() {
    let decoder = Decoder::new(llama());
    let fit = Job { micro_batch_tokens: Some(20000), ..job(&decoder, 8, 80 * GB) }.fit().unwrap();
    assert!(matches!((fit.micro_batch_tokens, fit.recomputed_blocks), (20000, 1..32)), "{fit:?}");
    let fit = Job { recompute: Some(true), ..job(&decoder, 8, 200 * GB) }.fit().unwrap();
    assert_eq!((fit.micro_batch_tokens, fit.recomputed_blocks), (16384, 32));
    let refusal = Job { recompute: Some(false), ..job(&decoder, 8, 32 * GB) }.fit().unwrap_err().to_string();
    assert!(
        refusal.contains("--activation_checkpointing left out") && refusal.contains("--max_length"),
        "{refusal}"
    );
}

#[test]
fn a_refusal_names_the_fewest_ranks_that_fit_and_nothing_that_would_not() {
    let decoder = Decoder::new(llama());
    let refusal = job(&decoder, 1, 24 * GB).fit().unwrap_err().to_string();
    let ranks = refusal.lines().find_map(|line| line.trim().strip_prefix("--num_processes ")).unwrap();
    let ranks: usize = ranks.parse().unwrap();
    assert!(job(&decoder, ranks, 24 * GB).fit().is_ok() && job(&decoder, ranks - 1, 24 * GB).fit().is_err());
    assert!(
        refusal.contains("--use_peft") && !refusal.contains("--max_length") && !refusal.contains("offload"),
        "{refusal}"
    );
}

#[test]
fn on_a_cpu_the_remedy_is_fewer_ranks() {
    let (decoder, hardware) = (Decoder::new(llama()), Hardware::Cpu { local_ranks: 8, threads: 1 });
    let capacity = Capacity { bytes: 150 * GB / 8, ample_tokens: 2048, hardware };
    let refusal = Job { capacity, ..job(&decoder, 8, 0) }.fit().unwrap_err().to_string();
    assert!(refusal.contains("--num_processes 2\n"), "{refusal}");
}
