//! `shardtune eval` gives what training logged, and finds the rows that a model does worst on.

use serde_json::{Value, json};

use crate::common::{Sandbox, TestCommand, fixture, parity_cases};
use crate::preferences::pairs;
use crate::samples::{PROMPTS, SAMPLING};

const HELD_OUT: &str =
    "--test_split_size 7 --eval_strategy steps --eval_steps 2 --bf16 false --max_length 48";
const TRAINING: &str = "--max_steps 4 --save_steps 2 --learning_rate 3e-3 --per_device_train_batch_size 4";

impl Sandbox {
    /// Returns `shardtune eval WORDS` on a parity case's rows.
    fn eval(&self, family: &str, words: &str) -> TestCommand {
        self.shardtune(&format!("eval {words}")).flag("dataset_name", fixture(family).join("train.jsonl"))
    }

    /// Asserts that each model has all the metrics that the run in `out` logged in one evaluation after another.
    #[track_caller]
    fn assert_as_logged(&self, scored: &[Value]) {
        let logs = self.events_of("out", "log");
        let logged = Vec::from_iter(logs.iter().filter(|log| log["metrics"]["eval_loss"].is_number()));
        assert_eq!(scored.len(), logged.len());
        for (scored, log) in scored.iter().zip(logged) {
            for (key, want) in log["metrics"].as_object().unwrap() {
                if ["second", "runtime", "num_tokens", "epoch"].iter().any(|part| key.contains(part)) {
                    continue;
                }
                let (got, want) = (scored["metrics"][key].as_f64().expect(key), want.as_f64().unwrap());
                let scale = if key == "eval_loss" { 1.0 } else { want.abs().max(1.0) };
                assert!(
                    (got - want).abs() <= 1e-6 * scale,
                    "{key} of {}: {got} is not {want}",
                    scored["model"]
                );
            }
        }
    }
}

fn scores(command: TestCommand) -> Vec<Value> {
    command
        .words("--json")
        .succeeds()
        .stdout
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Samples are checked here too, which saves training every case once more.
#[test]
fn every_case_gets_the_logged_metrics_on_other_ranks_and_samples_as_generate_does() {
    for family in parity_cases() {
        let sandbox = Sandbox::new();
        sandbox.write("prompts.txt", PROMPTS);
        let job = sandbox.sft(&family, HELD_OUT).words(TRAINING).words(SAMPLING);
        job.words("--max_steps 1 --num_processes 3 --per_device_train_batch_size 1").succeeds();
        let eval = sandbox.eval(&family, "out/checkpoint-1 --num_processes 2").words(HELD_OUT);
        sandbox.assert_as_logged(&scores(eval));
        sandbox.assert_samples_as_generated(1, "--prompt_file prompts.txt");
    }
}

#[test]
fn a_base_checkpoints_and_adapters_get_the_logged_metrics_and_nothing_is_written() {
    let methods = [
        "--additional_special_tokens <new> --packing",
        "--use_peft --use_dora --additional_special_tokens <new>",
        "--use_peft --load_in_4bit --label_smoothing_factor 0.1",
    ];
    for (method, ranks) in methods.into_iter().zip(["1", "2 --fsdp_sharding_strategy NO_SHARD", "3"]) {
        let sandbox = Sandbox::with_bases();
        sandbox
            .tune(HELD_OUT)
            .words(TRAINING)
            .words(method)
            .words("--eval_on_start --num_processes 2")
            .succeeds();
        let eval =
            sandbox.eval("llama", "base out/checkpoint-2 out --output_dir out").words(HELD_OUT).words(method);
        let scored = sandbox.assert_untouched("out", || scores(eval.words("--num_processes").words(ranks)));
        sandbox.assert_as_logged(&scored);
    }
}

#[test]
fn preference_losses_are_those_logged_although_the_ranks_make_another_step() {
    for (command, method) in [("dpo", "--loss_type aot"), ("dpo", "--use_peft"), ("kto", "")] {
        let sandbox = Sandbox::with_dropout();
        sandbox.write("pairs.jsonl", pairs(20));
        let job = format!("--dataset_name pairs.jsonl {HELD_OUT} {TRAINING} {method}");
        sandbox.shardtune(&format!("{command} {job} --model_name_or_path model --output_dir out")).succeeds();
        let eval =
            || sandbox.shardtune(&format!("eval {command} out/checkpoint-2 out {job} --num_processes 3"));
        eval().run().failed(2, "give --model_name_or_path");
        sandbox.assert_as_logged(&scores(eval().words("--model_name_or_path model --worst_rows 1")));
    }
}

#[test]
fn do_train_false_and_a_stopped_run_mean_the_same_as_naming_the_model() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("").succeeds();
    let named = sandbox.eval("llama", "out/checkpoint-2 --max_length 48").succeeds().stdout;
    assert!(
        named.contains("eval_loss") && named.lines().any(|line| line.split_whitespace().eq(["rows", "24"]))
    );
    let flags = "--model_name_or_path out/checkpoint-2 --do_train false --do_eval --output_dir unused";
    let by_flags = sandbox.sft("llama", flags).succeeds();
    assert_eq!(by_flags.stdout, named);
    assert!(by_flags.stderr.contains("no effect: --output_dir") && !sandbox.path("unused").exists());

    std::fs::remove_file(sandbox.path("out/config.json")).unwrap();
    let stopped = sandbox.eval("llama", "out --max_length 48").succeeds();
    assert!(stopped.stderr.contains("out/checkpoint-2 is taken"));
    assert!(stopped.stdout.split_whitespace().skip(1).eq(named.split_whitespace().skip(1)));
}

#[test]
fn the_worst_rows_are_named_by_their_lines_whatever_is_dropped_held_out_or_packed() {
    let sandbox = Sandbox::with_bases();
    let row = |line| match line {
        2 => json!({"input_ids": [5, 6, 7], "labels": [-100, -100, -100]}),
        9 => json!({"input_ids": [40, 31, 52, 23, 14]}),
        _ => json!({"input_ids": [5, 6, 7, 5, 6, 7]}),
    };
    let rows = |lines: &[usize]| String::from_iter(lines.iter().map(|&line| format!("{}\n", row(line))));
    sandbox.write("good.jsonl", rows(&[1]));
    sandbox.write("rows.jsonl", rows(&[1, 2, 3]) + "\n" + &rows(&[5, 6, 7, 8, 9, 10]));
    sandbox.tune("--dataset_name good.jsonl --max_steps 20 --save_strategy no").succeeds();
    for flags in ["", "--packing --num_processes 3", "--test_split_size 8", "--dataset_train_split train[2:]"]
    {
        let eval = || sandbox.shardtune("eval out --dataset_name rows.jsonl --worst_rows 2").words(flags);
        let worst = scores(eval()).remove(0)["worst_rows"].take();
        assert_eq!(
            (&worst[0]["place"], &worst[0]["targets"]),
            (&json!("rows.jsonl: line 9"), &json!(4)),
            "{flags}"
        );
        assert!(worst[0]["loss"].as_f64() > worst[1]["loss"].as_f64() && worst[2].is_null());
        assert!(eval().succeeds().stdout.contains("on 4 targets, at rows.jsonl: line 9"));
    }
    let wrapped = "eval out --dataset_name rows.jsonl --worst_rows 2 --packing --packing_strategy wrapped";
    sandbox.shardtune(wrapped).run().failed(2, "--eval_packing false");
}

#[test]
fn a_model_that_cannot_be_scored_is_named() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("--use_peft").succeeds();
    sandbox.eval("llama", "base ./absent --num_processes 2").run().failed(1, "cannot evaluate ./absent");
    sandbox
        .eval("llama", "out --model_name_or_path other --num_processes 2")
        .run()
        .failed(1, "that it was trained on");
    sandbox.eval("llama", "base --max_memory 1MB").run().failed(1, "does not fit in memory");
    sandbox.shardtune("eval base").run().failed(2, "--dataset_name is required");
}

#[test]
fn an_export_that_got_alpacas_prompt_as_its_template_reads_instructions_as_its_run_did() {
    let sandbox = Sandbox::with_bases();
    let row = |index| json!({"instruction": format!("rank {index}"), "input": "green", "output": "stone"});
    sandbox.write("rows.jsonl", String::from_iter((0..9).map(|index| format!("{}\n", row(index)))));
    let job = format!("{HELD_OUT} --dataset_name rows.jsonl --max_length 256");
    sandbox.tune(&job).succeeds();
    sandbox.assert_as_logged(&scores(sandbox.shardtune("eval out").words(&job)));
}

#[test]
fn flags_of_training_are_noted_and_never_refused() {
    let sandbox = Sandbox::with_bases();
    let flags = "base --num_train_epochs 0 --early_stopping_patience 2 --load_best_model_at_end --fp16 \
                 --num_processes 1 --parallelism_config_cp_size 2";
    let notes = sandbox.eval("llama", flags).succeeds().stderr;
    for words in
        ["no effect: --num_train_epochs, --load_best_model_at_end, --early", "bf16", "all of the data"]
    {
        assert!(notes.contains(words), "{notes}");
    }
}
