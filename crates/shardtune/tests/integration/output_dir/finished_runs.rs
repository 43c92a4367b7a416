//! A job that resumes a finished run touches nothing.

use std::fs;

use serde_json::json;

use crate::common::Sandbox;

const RESUME: &str = "--resume_from_checkpoint true";
/// The loss falls and a greater one counts as better, so the first step is the best.
const EVALUATED: &str = "--test_split_size 4 --eval_strategy steps --eval_steps 1 --greater_is_better true \
                         --metric_for_best_model loss";

#[test]
fn a_rerun_says_that_the_run_is_complete_and_leaves_edits_alone() {
    for flags in
        ["", "--use_peft", "--save_strategy no", "--save_only_model", "--num_processes 2 --dtype auto"]
    {
        let sandbox = Sandbox::with_bases();
        let job = || {
            sandbox
                .tune(RESUME)
                .words(flags)
                .words("--report_to wandb tensorboard")
                .env("WANDB_MODE", "offline")
        };
        job().succeeds();
        let config = if flags == "--use_peft" { "out/adapter_config.json" } else { "out/config.json" };
        sandbox.edit_json(config, |config| config["note"] = json!("mine"));
        sandbox.write("out/README.md", [sandbox.bytes("out/README.md"), b"\nMy notes\n".to_vec()].concat());

        let rerun = || sandbox.assert_untouched("wandb", || job().succeeds());
        let printed = sandbox.assert_untouched("out", rerun).stdout;
        assert!(
            printed.contains("The run in out is complete") && !printed.contains("saved the model"),
            "{printed}"
        );
    }
}

#[test]
fn a_change_that_can_no_longer_take_effect_is_refused() {
    let sandbox = Sandbox::with_bases();
    let job =
        |flags: &str| sandbox.tune(RESUME).words(EVALUATED).words("--load_best_model_at_end").words(flags);
    job("").succeeds();
    assert!(sandbox.bytes("out/model.safetensors") == sandbox.bytes("out/checkpoint-1/model.safetensors"));
    for (flags, cause) in [
        ("--learning_rate 0.5", "--learning_rate from 0.003 to 0.5"),
        ("--load_best_model_at_end false", "--load_best_model_at_end from true to false"),
        ("--dtype bfloat16", "--dtype from"),
        ("--max_length 40", "the training data has changed"),
        ("--max_steps 1", "this job would end after step 1"),
        ("--weight_decay 0.1 --resume_from_checkpoint out/checkpoint-2", "--weight_decay from"),
    ] {
        let stderr = sandbox.assert_untouched("out", || job(flags).run()).failed(1, cause).stderr;
        assert!(stderr.contains("To start afresh"), "{stderr}");
    }
    let printed = sandbox.assert_untouched("out", || job("--logging_steps 7").succeeds()).stdout;
    assert!(printed.contains("no effect now: --logging_steps from"), "{printed}");
}

#[test]
fn more_steps_extend_a_finished_run_and_keep_its_model() {
    let sandbox = Sandbox::with_bases();
    let job =
        |flags: &str| sandbox.tune(RESUME).words("--lr_scheduler_type constant").words(flags).succeeds();
    job("");
    sandbox.edit_json("out/config.json", |config| config["note"] = json!("mine"));
    let first = sandbox.model("out");
    job("--max_steps 4");
    job("--max_steps 4 --output_dir uninterrupted");
    assert!(sandbox.model("out/previous-1") == first);
    sandbox.assert_same_result("out", "uninterrupted");
}

#[test]
fn a_model_that_has_gone_is_exported_again_but_not_under_other_flags() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune(RESUME).succeeds();
    let weights = sandbox.bytes("out/model.safetensors");
    fs::remove_file(sandbox.path("out/model.safetensors")).unwrap();
    let changed = || sandbox.tune(RESUME).words("--learning_rate 0.5").run();
    sandbox.assert_untouched("out", changed).failed(1, "can no longer take effect");
    sandbox.tune(RESUME).succeeds();
    assert!(sandbox.bytes("out/model.safetensors") == weights);
}

#[test]
fn other_spellings_of_the_same_job_are_that_job() {
    let sandbox = Sandbox::with_bases();
    sandbox.write("chat.jinja", "{{ messages[0].content }}");
    let flags = "--test_split_size 4 --eval_strategy steps --logging_steps 2 --load_best_model_at_end \
                 --chat_template_path chat.jinja";
    let job = |more: &str| sandbox.tune(RESUME).words(flags).words(more);
    job("").succeeds();
    fs::remove_file(sandbox.path("out/trainer_state.json")).unwrap();
    for same in [
        "--metric_for_best_model loss",
        "--eval_steps 2",
        "--chat_template_path ./chat.jinja",
        "--lora_alpha 3",
    ] {
        assert!(sandbox.assert_untouched("out", || job(same).succeeds()).stdout.contains("is complete"));
    }
    job("--logging_steps 1").run().failed(1, "--eval_steps from 2 to 1");
    sandbox.write("chat.jinja", "{{ messages[1].content }}");
    job("").run().failed(1, "--chat_template_path from");
}

#[test]
fn a_second_stage_is_not_complete_once_the_first_has_been_trained_anew() {
    for (first, second, cause) in [
        ("--use_peft", "--adapter_name_or_path out", "--adapter_name_or_path from"),
        ("", "--model_name_or_path out", "differs from out in weights"),
    ] {
        let sandbox = Sandbox::with_bases();
        let second = || sandbox.tune(RESUME).words(second).words("--output_dir second");
        sandbox.tune(first).succeeds();
        second().succeeds();
        assert!(second().succeeds().stdout.contains("is complete"));
        sandbox.tune(first).words("--learning_rate 1e-3").succeeds();
        sandbox.assert_untouched("second", || second().run()).failed(1, cause);
    }
}

#[test]
fn a_run_without_checkpoints_is_not_reported_as_resumed() {
    let sandbox = Sandbox::with_bases();
    let job = |flags: &str| sandbox.tune(RESUME).words("--save_strategy no").words(flags);
    job("").succeeds();
    job("--learning_rate 0.5").run().failed(1, "start a run from out in another --output_dir");
    assert!(job("--max_steps 3").succeeds().stderr.contains("this job starts afresh"));
}
