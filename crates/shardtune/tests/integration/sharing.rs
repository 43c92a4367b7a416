//! Shared prefixes, as a user meets them. `interop/checks/sharing.py` compares every gradient on random trees.

use serde_json::{Value, json};

use crate::common::Sandbox;
use crate::common::output::assert_close;

const JOB: &str = "--dataset_name rows.jsonl --bf16 false --learning_rate 1e-2 --max_steps 2 --logging_steps 1 \
                   --per_device_train_batch_size 8 --save_strategy no";
const EVALUATED: &str = "--dataset_test_split train --eval_strategy steps --eval_steps 2";
const LORA: &str = "--use_peft --lora_target_modules all-linear";

/// Writes eight rows of 41 tokens, whose first `common` are the same.
fn with_rows(common: u32) -> Sandbox {
    let sandbox = Sandbox::new();
    let row = |index: u32| {
        let token = |position: u32| 10 + position + if position < common { 0 } else { 20 * (index + 1) };
        json!({"input_ids": Vec::from_iter((0..41).map(token))}).to_string()
    };
    sandbox.write("rows.jsonl", Vec::from_iter((0..8).map(row)).join("\n"));
    sandbox
}

fn plan(sandbox: &Sandbox, flags: &str) -> String {
    sandbox.shardtune("plan").on_case("llama").words(JOB).words(flags).succeeds().stdout
}

fn tokens_computed(sandbox: &Sandbox, out: &str) -> Value {
    sandbox.events_of(out, "step")[0]["tokens_computed"].clone()
}

#[test]
fn a_run_reports_what_it_computes_and_logs_what_separate_rows_would() {
    let sandbox = with_rows(30);
    let train = |out: &str, flags: &str| {
        sandbox.sft("llama", JOB).words(EVALUATED).flag("output_dir", out).words(flags).succeeds();
        let keys = [
            "num_tokens",
            "loss",
            "grad_norm",
            "entropy",
            "mean_token_accuracy",
            "eval_loss",
            "eval_entropy",
        ];
        keys.map(|key| sandbox.logged(out, key)).concat()
    };
    let separate = train("separate", "--share_prefixes false");
    assert_eq!(tokens_computed(&sandbox, "separate"), 8 * 41);
    assert!(sandbox.events_of("separate", "log")[0].get("tokens_computed_per_second").is_none());
    for (flags, copies) in
        [("", 1), ("--micro_batch_tokens 80", 2), ("--num_processes 2 --per_device_train_batch_size 4", 2)]
    {
        let out = format!("shared{}", flags.len());
        assert_close(&train(&out, flags), &separate);
        assert_eq!(tokens_computed(&sandbox, &out), copies * 30 + 8 * 11, "{flags}");
        let saved = serde_json::from_str::<Value>(&plan(&sandbox, &format!("--json {flags}"))).unwrap();
        assert_close(
            &[saved["sharing"]["tokens_saved"].as_f64().unwrap()],
            &[f64::from((8 - copies) * 30) / 320.0],
        );
    }
    let log = &sandbox.events_of("shared0", "log")[0];
    let [trained, computed] =
        ["tokens_per_second", "tokens_computed_per_second"].map(|key| log[key].as_f64().unwrap());
    assert_close(&[computed / trained], &[118.0 / 328.0]);
    assert!(plan(&sandbox, "").contains("shared prefixes save about 215 tokens an epoch, or 66%"));
}

#[test]
fn a_run_with_dropout_or_noise_stays_as_it_is_and_the_plan_says_what_that_costs() {
    let sandbox = with_rows(30);
    for (name, flags, remedy) in
        [("lora", LORA, "with --lora_dropout 0"), ("neftune", "--neftune_noise_alpha 5", "without NEFTune")]
    {
        let text = plan(&sandbox, flags);
        assert!(text.contains(remedy) && text.contains("would save about 215 tokens"), "{text}");
        let [default, separate] = ["true", "false"].map(|shares| {
            let out = format!("{name}-{shares}");
            sandbox
                .sft("llama", JOB)
                .words(flags)
                .flag("share_prefixes", shares)
                .flag("output_dir", &out)
                .succeeds();
            (tokens_computed(&sandbox, &out), sandbox.step_losses(&out))
        });
        assert_eq!(default, separate);
    }
    sandbox.sft("llama", JOB).words(LORA).words("--lora_dropout 0").succeeds();
    assert_eq!(tokens_computed(&sandbox, "out"), 30 + 8 * 11);
}

#[test]
fn rows_with_nothing_in_common_have_the_plan_of_a_run_that_does_not_share() {
    let sandbox = with_rows(0);
    assert_eq!(plan(&sandbox, "--json"), plan(&sandbox, "--json --share_prefixes false"));
}

#[test]
fn a_job_without_room_to_share_runs_as_it_would_with_sharing_off() {
    let sandbox = with_rows(30);
    let total = |flags: &str| {
        let planned: Value = serde_json::from_str(&plan(&sandbox, &format!("--json {flags}"))).unwrap();
        planned["memory"]["total"].as_u64().unwrap()
    };
    let lean = "--micro_batch_tokens 320 --activation_checkpointing";
    let least = total(&format!("{lean} --share_prefixes false"));
    assert!(total(lean) > least + 100);
    for flags in
        [format!("{lean} --max_memory {}", least * 10 / 9 + 10), "--micro_batch_tokens 20".to_owned()]
    {
        assert!(plan(&sandbox, &flags).contains("it takes more memory or larger micro-batches"), "{flags}");
        assert_eq!(total(&flags), total(&format!("{flags} --share_prefixes false")));
    }
}

#[test]
fn rows_whose_labels_are_not_their_tokens_share_nothing() {
    let sandbox = Sandbox::new();
    let row = |label: u32| json!({"input_ids": vec![7; 20], "labels": vec![label; 20]}).to_string();
    sandbox.write("rows.jsonl", Vec::from_iter((10..18).map(row)).join("\n"));
    sandbox.sft("llama", JOB).succeeds();
    assert_eq!(tokens_computed(&sandbox, "out"), 8 * 20);
}
