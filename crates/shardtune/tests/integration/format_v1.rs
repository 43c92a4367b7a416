//! What released versions stored still resumes, reports and syncs.
//!
//! The folders of `fixtures/format-1` were written once, by [`JOB`], and are never written anew. `out` is what a kill
//! after step 2 would leave, beside the whole journal. `full` and `lora` are finished runs from `out/checkpoint-2`.

use std::fs;

use crate::common::output::assert_close;
use crate::common::{Sandbox, TestCommand, fixture};
use crate::wandb_server::{KEY, Server};

const JOB: &str = "sft --model_name_or_path model --dataset_name train.jsonl --per_device_train_batch_size 2 \
                   --bf16 false --learning_rate 0.05 --logging_steps 1 --max_steps 4 --resume_from_checkpoint true";
const FULL: &str = "--output_dir full --save_steps 4";
const LORA: &str = "--output_dir lora --save_steps 2 --use_peft --lora_r 2";

fn format_v1_runs() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture("format-1"), ".");
    sandbox.copy_in(&sandbox.path("out/checkpoint-2"), "model");
    sandbox
}

fn job(sandbox: &Sandbox, flags: &str) -> TestCommand {
    sandbox.shardtune(JOB).words(flags)
}

/// Asserts that the journal is one run's, and that all of its log entries are on the page and reach W&B.
#[track_caller]
fn assert_reports_and_syncs(sandbox: &Sandbox, folder: &str) {
    let (events, server) = (sandbox.events(folder), Server::start());
    assert!(
        events.iter().zip(0..).all(|(event, seq)| event["seq"] == seq && event["run"] == events[0]["run"])
    );
    let losses: Vec<_> =
        sandbox.events_of(folder, "log").iter().map(|log| log["metrics"]["loss"].clone()).collect();

    sandbox.shardtune("report").argument(folder).succeeds();
    let last = losses.iter().rev().find_map(|loss| loss.as_f64()).unwrap();
    let page = String::from_utf8(sandbox.bytes(&format!("{folder}/report.html"))).unwrap();
    assert!(page.contains(&format!("{last:.4}")), "{folder}: {last}");

    let sync = sandbox.shardtune("sync").argument(folder);
    sync.env("WANDB_BASE_URL", &server.url).env("WANDB_API_KEY", KEY).succeeds();
    assert_eq!(server.column("train/loss"), losses);
}

#[test]
fn an_unfinished_run_resumes_to_the_same_losses() {
    let sandbox = format_v1_runs();
    for name in sandbox.model("lora").keys() {
        fs::remove_file(sandbox.path("lora").join(name)).unwrap();
    }
    fs::remove_dir_all(sandbox.path("lora/checkpoint-4")).unwrap();
    for (folder, flags) in [("out", "--output_dir out --model_name_or_path out/checkpoint-2"), ("lora", LORA)]
    {
        let written = sandbox.step_losses(folder);
        job(&sandbox, flags).succeeds();
        assert_close(&sandbox.step_losses(folder)[4..], &written[2..]);
        let history = sandbox.json(&format!("{folder}/trainer_state.json"))["log_history"].take();
        assert_eq!(history.as_array().unwrap().len(), 4);
        assert_reports_and_syncs(&sandbox, folder);
    }
}

#[test]
fn a_finished_run_is_complete_and_can_be_extended() {
    let sandbox = format_v1_runs();
    for (folder, flags) in [("full", FULL), ("lora", LORA)] {
        assert_reports_and_syncs(&sandbox, folder);
        let model = sandbox.model(folder);
        sandbox.assert_untouched(folder, || {
            assert!(job(&sandbox, flags).succeeds().stdout.contains("is complete"));
            job(&sandbox, flags).words("--learning_rate 0.5").run().failed(1, "--learning_rate from");
            job(&sandbox, flags)
                .words("--model_name_or_path out/checkpoint-2")
                .run()
                .failed(1, "--model_name_or_path from");
        });
        job(&sandbox, flags).words("--max_steps 6").succeeds();
        assert_eq!(sandbox.step_losses(folder).len(), 6);
        assert!(sandbox.model(&format!("{folder}/previous-1")) == model);
        assert_reports_and_syncs(&sandbox, folder);
    }
}

#[test]
fn a_fresh_job_knows_a_finished_runs_files_from_its_journal() {
    let sandbox = format_v1_runs();
    let fresh = |flags: &str| job(&sandbox, flags).words("--resume_from_checkpoint false");
    let files = sandbox.files("full");
    fresh(FULL).succeeds();
    assert!(sandbox.files("full/previous-1") == files);
    fresh(LORA).words("--overwrite_output_dir").succeeds();
    assert_eq!(sandbox.folder_and_previous("lora"), ["lora"]);
}

#[test]
fn an_adapter_without_a_record_of_its_base_merges_generates_and_trains_on() {
    let sandbox = format_v1_runs();
    for line in ["merge lora --output_dir merged", "generate lora --prompt the --max_new_tokens 2"] {
        sandbox.shardtune(line).words("--model_name_or_path model").succeeds();
    }
    job(&sandbox, "--adapter_name_or_path lora --output_dir further").succeeds();
    job(&sandbox, LORA).words("--max_steps 6 --lora_alpha 256").run().failed(1, "--lora_alpha from");
}
