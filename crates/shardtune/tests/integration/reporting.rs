//! The real binary beside a W&B server that behaves, refuses or hangs, and a reporter that is killed.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::common::{RunningCommand, Sandbox, TestCommand, wait_for};
use crate::wandb_server::{Handling, KEY, Server, embedded};

/// This is longer than any test lets a job run.
const ENDLESS: &str = "--max_steps 100000000 --num_processes 2";

impl Server {
    pub(crate) fn attach(&self, command: TestCommand) -> TestCommand {
        command.env("WANDB_BASE_URL", &self.url).env("WANDB_API_KEY", KEY)
    }

    pub(crate) fn sft(&self, sandbox: &Sandbox, flags: &str) -> TestCommand {
        let common = "--max_steps 4 --logging_steps 1 --per_device_train_batch_size 2 --report_to wandb";
        self.attach(sandbox.sft("llama", common).words(flags))
    }

    fn has_a_row(&self) -> Option<()> {
        self.state().runs.values().any(|run| run["wandb-history.jsonl"].is_array()).then_some(())
    }

    /// Asserts that the history is the journal's log entries, each once.
    #[track_caller]
    pub(crate) fn assert_history_matches_journal(&self, sandbox: &Sandbox) {
        let logs: Vec<_> =
            sandbox.events("out").into_iter().filter(|event| event["event"] == "log").collect();
        assert!(!logs.is_empty());
        assert_eq!(
            self.column("train/loss"),
            logs.iter().map(|log| log["metrics"]["loss"].clone()).collect::<Vec<_>>()
        );
        assert_eq!(self.column("_step"), (0..logs.len()).collect::<Vec<_>>());
    }
}

fn command_line(pid: i32) -> String {
    fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default()
}

fn reporter(job: &RunningCommand) -> Option<i32> {
    let is_reporter = |pid: &i32| {
        let line = command_line(*pid);
        matches!(line.split('\0').collect::<Vec<_>>()[..], [_, "reporter", _, parent, ..] if parent == job.pid().to_string())
    };
    fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .find(is_reporter)
}

fn send_signal(signal: Signal, pid: i32) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

fn weights(sandbox: &Sandbox, folder: &str) -> Vec<u8> {
    fs::read(sandbox.path(folder).join("model.safetensors")).unwrap()
}

#[test]
fn a_reported_run_has_the_weights_of_an_unreported_one() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let job = server.sft(&sandbox, "--num_processes 2 --report_to wandb tensorboard trackio");
    let printed = job.env("WANDB_WATCH", "all").env("WANDB_LOG_MODEL", "end").succeeds();
    server.assert_history_matches_journal(&sandbox);
    let run = server.run();
    let link = format!("{}/team/huggingface/runs/{}", server.url, run["name"].as_str().unwrap());
    assert!(printed.stderr.contains(&link) && !printed.stderr.contains("warning"), "{printed:?}");
    assert_eq!(json!([run["exitcode"], embedded(&run["config"])["max_steps"]]), json!([0, {"value": 4}]));
    assert!(embedded(&run["wandb-events.jsonl"][0])["system.memory_percent"].is_number());
    assert!(server.column("perf/peak_memory_gb/rank_1")[0].as_f64().unwrap() > 0.0);
    assert_eq!(server.column("gradients/model.norm.weight")[0]["values"].as_array().unwrap().len(), 64);
    assert!(sandbox.path("out/runs").is_dir() && sandbox.path("hf/trackio/inbox").is_dir());
    let metadata: Value = serde_json::from_slice(&server.state().uploads["wandb-metadata.json"]).unwrap();
    assert_eq!(metadata["args"][0], "sft", "the command that was typed, not a rank's");

    server.sft(&sandbox, "--num_processes 2 --report_to none --output_dir alone").succeeds();
    assert!(weights(&sandbox, "out") == weights(&sandbox, "alone"));
    assert!(server.state().uploads["0/model.safetensors"] == weights(&sandbox, "alone"));
}

#[test]
fn samples_reach_the_terminal_the_page_and_wandb_and_add_no_row() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    sandbox.write("prompts.txt", "The lighthouse\n");
    let flags = "--test_split_size 2 --eval_strategy steps --eval_steps 2 --sample_prompts prompts.txt \
                 --sample_max_new_tokens 3";
    let printed = server.sft(&sandbox, flags).succeeds().stdout;
    assert!(printed.contains("samples  2/4  The lighthouse → "), "{printed}");
    server.assert_history_matches_journal(&sandbox);

    let last = &sandbox.events_of("out", "samples")[1]["samples"][0];
    let table = &embedded(&server.run()["wandb-summary.json"][0])["samples"];
    let uploaded: Value =
        serde_json::from_slice(&server.state().uploads[table["path"].as_str().unwrap()]).unwrap();
    assert_eq!(uploaded["data"], json!([[4, "The lighthouse", last["text"], last["ending"]]]));
    sandbox.shardtune("report out").succeeds();
    let page = fs::read_to_string(sandbox.path("out/report.html")).unwrap();
    assert!(page.contains(r#"{"step":4,"samples":[["The lighthouse","#));
}

#[test]
fn what_a_refusing_or_hanging_server_missed_is_counted_and_sent_by_sync() {
    for (handling, why) in
        [(Handling::Status(401), "rejected the API key"), (Handling::Hung, "WANDB_FINISH_TIMEOUT")]
    {
        let (sandbox, server) = (Sandbox::new(), Server::start());
        server.state().outage = Some(handling);
        let limit = if handling == Handling::Hung { "0.5" } else { "0" };
        let stderr = server.sft(&sandbox, "").env("WANDB_FINISH_TIMEOUT", limit).succeeds().stderr;
        for words in ["5 of 5 log entries are undelivered", why, "shardtune sync out"] {
            assert!(stderr.contains(words) && !stderr.contains(KEY), "{stderr}");
        }
        server.state().outage = None;
        for _ in 0..2 {
            server.attach(sandbox.shardtune("sync out")).succeeds();
        }
        server.assert_history_matches_journal(&sandbox);
    }
}

#[test]
fn a_trackio_folder_that_cannot_be_written_is_a_warning_and_training_continues() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    let job = sandbox.sft("llama", "--max_steps 1 --report_to trackio");
    let stderr = job.env("TRACKIO_DIR", "file").succeeds().stderr;
    assert!(stderr.contains("Trackio's copy of the run is incomplete: cannot write in file"), "{stderr}");
}

#[test]
fn a_missing_key_is_a_warning_and_training_continues() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let stderr = server.sft(&sandbox, "").env("WANDB_API_KEY", "").succeeds().stderr;
    assert!(stderr.contains("no API key"), "{stderr}");
    assert!(server.state().requests.is_empty());
}

#[test]
fn disabled_sends_and_writes_nothing() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    server.sft(&sandbox, "").env("WANDB_MODE", "disabled").succeeds();
    assert!(server.state().requests.is_empty());
    assert!(!sandbox.path("wandb").exists() && !sandbox.path("out/wandb-state").exists());
}

#[test]
fn a_killed_reporter_is_replaced_and_a_killed_rank_is_reported() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let mut job = server.sft(&sandbox, ENDLESS).spawn();
    job.wait_for("a row", || server.has_a_row());
    let first = reporter(&job).unwrap();
    send_signal(Signal::KILL, first);
    wait_for("another reporter", || reporter(&job).filter(|&pid| pid != first));
    send_signal(Signal::KILL, sandbox.events("out")[0]["rank_pids"][0].as_i64().unwrap() as i32);
    let status = job.finish().status.unwrap();
    assert_ne!(status, 0);
    server.assert_history_matches_journal(&sandbox);
    assert_eq!(server.run()["exitcode"], status);
}

#[test]
fn the_reporter_does_not_outlive_a_killed_launcher() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let mut job = server.sft(&sandbox, ENDLESS).spawn();
    job.wait_for("a row", || server.has_a_row());
    let pid = reporter(&job).unwrap();
    // A stopped reporter cannot notice the launcher's death itself.
    send_signal(Signal::STOP, pid);
    drop(job);
    wait_for("the reporter to end", || command_line(pid).is_empty().then_some(()));
}

#[test]
fn the_stop_button_interrupts_the_run() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    server.state().stopped = true;
    let stopped = server.sft(&sandbox, ENDLESS).run();
    assert!(stopped.stderr.contains("Stop was pressed") && stopped.status != Some(0), "{stopped:?}");
    assert_eq!(server.run()["exitcode"], Value::from(stopped.status));
}

#[test]
fn the_user_is_named_in_headers_and_not_in_the_journal() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let user = ["zoë", "zoe@example.invalid"];
    for command in [server.sft(&sandbox, ""), server.attach(sandbox.shardtune("sync out"))] {
        command.env("WANDB_USERNAME", user[0]).env("WANDB_USER_EMAIL", user[1]).succeeds();
        let users = std::mem::take(&mut server.state().users);
        assert!(
            !users.is_empty() && users.iter().all(|sent| *sent == user.map(|text| Some(text.into()))),
            "{users:?}"
        );
    }
    assert!(!String::from_utf8(sandbox.bytes("out/events.jsonl")).unwrap().contains(user[1]));
}
