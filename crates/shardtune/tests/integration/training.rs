//! A step gives the same numbers however it is split over ranks and micro-batches, and one that is not
//! finite changes no weight.

use std::fs;

use serde_json::{Value, json};

use crate::common::{Sandbox, fixture};

/// Copies a fixture's model to `model`, with some fields of its config changed.
fn model_with(sandbox: &Sandbox, family: &str, changes: Value) {
    for file in fs::read_dir(fixture(family).join("model")).unwrap().map(Result::unwrap) {
        sandbox.write(&format!("model/{}", file.file_name().display()), fs::read(file.path()).unwrap());
    }
    let mut config = sandbox.json("model/config.json");
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    sandbox.write("model/config.json", config.to_string());
}

/// Trains `model` in fp32 into `out`, and returns `key` of each log entry that has it.
fn logged(sandbox: &Sandbox, family: &str, out: &str, flags: &str, key: &str) -> Vec<f64> {
    let flags = format!(
        "--model_name_or_path model --output_dir {out} --bf16 false --logging_steps 1 --learning_rate 3e-3 {flags}"
    );
    sandbox.sft(family, &flags).succeeds();
    let state = sandbox.json(&format!("{out}/trainer_state.json"));
    state["log_history"].as_array().unwrap().iter().filter_map(|entry| entry[key].as_f64()).collect()
}

#[track_caller]
fn assert_close(got: &[f64], want: &[f64], tolerance: f64) {
    let close = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= tolerance * want.abs());
    assert!(close && got.len() == want.len() && !got.is_empty(), "{got:?} is not {want:?}");
}

#[test]
fn dropout_does_not_depend_on_ranks_micro_batches_or_recomputation() {
    let everywhere = [
        ("gpt2", json!({"embd_pdrop": 0.1, "attn_pdrop": 0.2, "resid_pdrop": 0.1})),
        ("opt350", json!({"dropout": 0.1, "attention_dropout": 0.1})),
    ];
    for (family, probabilities) in everywhere {
        let sandbox = Sandbox::new();
        // A step has nine rows, so that each epoch ends on a short one.
        let losses =
            |out, flags| logged(&sandbox, family, out, &format!("--num_train_epochs 2 {flags}"), "loss");
        model_with(&sandbox, family, json!({}));
        let without = losses("without", "--per_device_train_batch_size 9");
        model_with(&sandbox, family, probabilities);
        let alone = losses("alone", "--per_device_train_batch_size 9");
        assert_close(&losses("three", "--per_device_train_batch_size 3 --num_processes 3"), &alone, 1e-5);
        let split = "--per_device_train_batch_size 9 --micro_batch_tokens 50 --gradient_checkpointing";
        assert_close(&losses("split", split), &alone, 1e-5);
        let reseeded = losses("reseeded", "--per_device_train_batch_size 9 --seed 1 --data_seed 42");
        for other in [without, reseeded] {
            assert!((other[0] - alone[0]).abs() > 1e-4, "{other:?} and {alone:?} have the same masks");
        }
    }
}

#[test]
fn a_run_repeats_to_the_bit_even_with_recomputation_or_more_threads() {
    let sandbox = Sandbox::new();
    model_with(&sandbox, "qwen3", json!({"attention_dropout": 0.1}));
    let weights = |out: &str, flags: &str| {
        logged(
            &sandbox,
            "qwen3",
            out,
            &format!("--bf16 true --max_steps 3 --num_processes 2 --micro_batch_tokens 100 {flags}"),
            "loss",
        );
        fs::read(sandbox.path(out).join("model.safetensors")).unwrap()
    };
    let first = weights("first", "");
    assert!(first == weights("again", "") && first == weights("recomputed", "--gradient_checkpointing"));
    assert!(first == weights("threaded", "--num_cpu_threads_per_process 3"));
}

#[test]
fn idle_ranks_add_nothing() {
    let sandbox = Sandbox::new();
    model_with(&sandbox, "opt", json!({}));
    sandbox.write("two.jsonl", "{\"text\": \"the shard of a rank\"}\n{\"text\": \"seven green stones\"}\n");
    let norms =
        |out, flags| logged(&sandbox, "opt", out, &format!("--dataset_name two.jsonl {flags}"), "grad_norm");
    let alone = norms("alone", "");
    assert_close(&norms("sharded", "--num_processes 5"), &alone, 1e-5);
    assert_close(&norms("replicated", "--num_processes 3 --fsdp_sharding_strategy NO_SHARD"), &alone, 1e-5);
}

#[test]
fn steps_that_are_not_finite_are_skipped_and_then_end_the_run() {
    let sandbox = Sandbox::new();
    // The first update throws the weights so far that every later step overflows.
    let finished = sandbox.sft("llama", "--num_processes 2 --max_steps 20 --learning_rate 1e30").run();
    assert!(
        finished
            .failed(1, "in step 6: the loss or its gradient was not finite in 5 steps")
            .stderr
            .contains("skipped step 2")
    );
    let skipped: Vec<_> =
        sandbox.events("out").into_iter().filter(|event| event["event"] == "skipped").collect();
    assert_eq!(
        skipped.iter().map(|event| event["step"].as_u64().unwrap()).collect::<Vec<_>>(),
        [2, 3, 4, 5, 6]
    );
    assert!(!sandbox.path("out/model.safetensors").exists());
}

#[test]
fn a_run_that_ends_diverged_exports_nothing_and_keeps_its_checkpoints() {
    let sandbox = Sandbox::new();
    for (steps, symptom) in [
        (1, "after its last step the loss or its gradient is not finite"),
        (2, "its last step was not finite"),
        (3, "its last 2 steps were not finite"),
    ] {
        let flags =
            format!("--learning_rate 1e30 --num_processes 2 --max_steps {steps} --output_dir {steps}");
        let stderr = sandbox.sft("llama", &flags).run().failed(1, symptom).stderr;
        assert!(stderr.contains(&format!("the last weights are in {steps}/checkpoint-{steps}")), "{stderr}");
        assert!(!sandbox.path(&format!("{steps}/model.safetensors")).exists());
    }
    // The warmup's first step changes nothing.
    let job = || sandbox.sft("llama", "--max_steps 2 --save_steps 1 --warmup_steps 1");
    let back = "--resume_from_checkpoint out/checkpoint-1";
    job().words("--learning_rate 1e30").run().failed(1, back);
    job().words(back).succeeds();

    let weights = |steps: u64| sandbox.bytes(&format!("{steps}/checkpoint-{steps}/model.safetensors"));
    assert!(weights(1) == weights(3), "a skipped step changed the weights");

    sandbox
        .sft("llama", "--learning_rate 1e39 --max_steps 1 --output_dir infinite")
        .run()
        .failed(1, "not finite");
    assert!(!sandbox.path("infinite/model.safetensors").exists());
}

#[test]
fn a_model_that_does_not_match_its_config_is_refused_before_training() {
    let cases = [
        (json!({"num_hidden_layers": 3}), "lack `model.layers.2."),
        (json!({"intermediate_size": 102}), "has the shape [101, 60], not [102, 60]"),
        (json!({"tie_word_embeddings": true}), "differs from it"),
        (json!({"model_type": "mamba"}), "\"mamba\", which is not implemented"),
    ];
    for (changes, message) in cases {
        let sandbox = Sandbox::new();
        model_with(&sandbox, "llama", changes);
        sandbox.sft("llama", "--model_name_or_path model --num_processes 2").run().failed(1, message);
        assert!(sandbox.events("out").is_empty());
    }
}

#[test]
fn an_output_folder_that_cannot_be_made_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    sandbox.sft("llama", "--output_dir file/out").run().failed(1, "choose another --output_dir");
}

#[test]
fn a_run_too_short_for_its_warmup_or_logging_warns() {
    let warnings = |flags: &str| {
        let stdout = Sandbox::new().sft("opt", &format!("--max_steps 2 {flags}")).succeeds().stdout;
        ["is never reached", "logs no step"].map(|warning| stdout.contains(warning))
    };
    assert_eq!(warnings("--warmup_steps 2 --logging_steps 3"), [true, true]);
    assert_eq!(warnings("--warmup_steps 1 --logging_steps 2"), [false, false]);
    assert_eq!(
        warnings("--warmup_steps 9 --lr_scheduler_type constant --logging_first_step"),
        [false, false]
    );
}
