//! A job touches only what a run has recorded as its own, and never an input.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::common::{Sandbox, fixture};

const OVERWRITE: &str = "--overwrite_output_dir";

#[test]
fn data_under_the_journals_name_is_not_appended_to() {
    let sandbox = Sandbox::with_bases();
    sandbox.copy_in(&fixture("llama").join("train.jsonl"), "out/events.jsonl");
    for flags in ["", OVERWRITE, "--resume_from_checkpoint true"] {
        let job = sandbox.tune("--dataset_name out/events.jsonl").words(flags);
        sandbox.assert_untouched("out", || job.run()).failed(1, "is not a journal of shardtune");
    }
}

#[test]
fn a_users_files_under_a_runs_names_outlast_an_overwrite() {
    let sandbox = Sandbox::with_bases();
    let mine =
        ["report.html", "runs/notes.txt", "wandb-state/notes.txt", "checkpoint-7/notes.txt", "README.md"];
    mine.iter().chain(&["events.jsonl"]).for_each(|name| sandbox.write(&format!("out/{name}"), "mine"));
    let job = || sandbox.tune(OVERWRITE).words("--report_to tensorboard --save_total_limit 1");
    sandbox.assert_untouched("out", || job().run()).failed(1, "move it away");

    sandbox.rename("out/events.jsonl", "out/my-events.jsonl");
    for _ in 0..2 {
        job().succeeds();
        assert!(mine.iter().all(|name| sandbox.bytes(&format!("out/{name}")) == b"mine"));
    }
}

#[test]
fn what_was_added_to_a_run_or_edited_in_it_outlasts_an_overwrite() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("").succeeds();
    sandbox.write("out/checkpoint-2/scores.txt", "mine");
    sandbox.edit_json("out/config.json", |config| config["note"] = json!("mine"));
    sandbox.tune(OVERWRITE).words("--max_steps 1").succeeds();
    assert_eq!(sandbox.names("out/checkpoint-2"), ["scores.txt"]);
    assert_eq!(sandbox.names("out/previous-1"), ["config.json"]);
    assert_eq!(sandbox.json("out/previous-1/config.json")["note"], "mine");
}

#[test]
fn a_model_that_no_trainer_saved_is_left_where_it_is() {
    let sandbox = Sandbox::with_bases();
    for name in ["config.json", "pytorch_model.bin"] {
        sandbox.write(&format!("out/{name}"), "mine");
        for flags in ["", OVERWRITE] {
            sandbox
                .assert_untouched("out", || sandbox.tune(flags).run())
                .failed(1, "would replace config.json");
        }
    }
}

#[test]
fn a_model_of_trl_is_moved_and_never_deleted() {
    let sandbox = Sandbox::with_bases();
    sandbox.copy_in(&sandbox.path("other"), "out");
    sandbox.write("out/training_args.bin", "a pickle");
    let theirs = sandbox.files("out");
    sandbox.tune(OVERWRITE).succeeds();
    assert!(sandbox.files("out/previous-1") == theirs);
}

#[test]
fn a_base_that_is_linked_into_the_output_folder_is_not_overwritten() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("").succeeds();
    for (links, target) in
        [("to-export", "out"), ("to-checkpoint", "out/checkpoint-1"), ("to-links", "to-export")]
    {
        fs::create_dir(sandbox.path(links)).unwrap();
        for name in sandbox.model("out").keys() {
            symlink(format!("../{target}/{name}"), sandbox.path(links).join(name)).unwrap();
        }
    }
    symlink("out/checkpoint-2", sandbox.path("to-folder")).unwrap();
    for base in ["to-export", "to-checkpoint", "to-links", "to-folder"] {
        for flags in [OVERWRITE, ""] {
            let job = sandbox.tune(flags).flag("model_name_or_path", base);
            sandbox
                .assert_untouched("out", || job.run())
                .failed(1, &format!("the starting model, {base}, needs"));
        }
    }
}

#[test]
fn pruning_keeps_a_checkpoint_that_is_an_input() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("").succeeds();
    let flags = "--resume_from_checkpoint true --max_steps 4 --save_total_limit 1";
    sandbox.tune(flags).words("--model_name_or_path out/checkpoint-1").succeeds();
    assert_eq!(sandbox.checkpoints("out"), [1, 4]);
}

#[test]
fn runs_inside_the_data_folder_are_not_read_as_data() {
    let sandbox = Sandbox::with_bases();
    sandbox.copy_in(&fixture("llama").join("train.jsonl"), "data/rows.jsonl");
    for (out, flags) in [
        ("data/out", "--report_to tensorboard"),
        ("data/out", ""),
        ("data/out", "--resume_from_checkpoint true --max_steps 3"),
        ("data/train", "--use_peft"),
        ("data", ""),
        ("data", OVERWRITE),
    ] {
        sandbox.tune("--dataset_name data").flag("output_dir", out).words(flags).succeeds();
        assert_eq!(sandbox.events_of(out, "start").pop().unwrap()["plan"]["rows"], 24, "{out} {flags}");
    }
}

#[test]
fn offline_runs_of_wandb_are_not_read_as_data() {
    let sandbox = Sandbox::with_bases();
    sandbox.copy_in(&fixture("llama").join("train.jsonl"), "data/rows.jsonl");
    for _ in 0..2 {
        let job = sandbox.tune("--dataset_name data --report_to wandb");
        job.env("WANDB_MODE", "offline").env("WANDB_DIR", "data").succeeds();
    }
    assert!(sandbox.path("data/wandb/latest-run").exists());
}

#[test]
fn a_model_that_supplies_the_chat_template_is_not_overwritten() {
    let sandbox = Sandbox::with_bases();
    sandbox.write("base/chat_template.jinja", "{{ messages[0].content }}");
    sandbox.tune("").succeeds();
    let job = sandbox.tune("--chat_template_path out").words(OVERWRITE);
    sandbox.assert_untouched("out", || job.run()).failed(1, "the chat template, out, needs");
}
