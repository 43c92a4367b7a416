//! The real binary beside a W&B server that behaves, refuses or hangs, and a reporter that is killed.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::common::{Running, Sandbox, Shardtune, eventually};
use crate::wandb_server::{Handling, KEY, Server, embedded};

/// Longer than any test lets it run.
const ENDLESS: &str = "--max_steps 100000000 --num_processes 2";

impl Server {
    fn attach(&self, command: Shardtune) -> Shardtune {
        command.env("WANDB_BASE_URL", &self.url).env("WANDB_API_KEY", KEY)
    }

    fn sft(&self, sandbox: &Sandbox, flags: &str) -> Shardtune {
        let common = "--max_steps 4 --logging_steps 1 --per_device_train_batch_size 2 --report_to wandb";
        self.attach(sandbox.sft("llama", common).words(flags))
    }

    fn has_a_row(&self) -> Option<()> {
        self.state().runs.values().any(|run| run["wandb-history.jsonl"].is_array()).then_some(())
    }

    /// Asserts that the history is the journal's log entries, each once.
    #[track_caller]
    fn holds_the_journal(&self, sandbox: &Sandbox) {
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

fn reporter(job: &Running) -> Option<i32> {
    let is_reporter = |pid: &i32| {
        let line = command_line(*pid);
        matches!(line.split('\0').collect::<Vec<_>>()[..], [_, "reporter", _, parent, ..] if parent == job.pid().to_string())
    };
    fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .find(is_reporter)
}

fn send(signal: Signal, pid: i32) {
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
    server.holds_the_journal(&sandbox);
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
fn what_a_refusing_or_hanging_server_missed_is_counted_and_sent_by_sync() {
    for (handling, why) in
        [(Handling::Status(401), "rejected the API key"), (Handling::Hung, "WANDB_FINISH_TIMEOUT")]
    {
        let (sandbox, server) = (Sandbox::new(), Server::start());
        server.state().outage = Some(handling);
        let limit = if handling == Handling::Hung { "0.5" } else { "0" };
        let said = server.sft(&sandbox, "").env("WANDB_FINISH_TIMEOUT", limit).succeeds().stderr;
        for words in ["5 of 5 log entries are undelivered", why, "shardtune sync out"] {
            assert!(said.contains(words) && !said.contains(KEY), "{said}");
        }
        server.state().outage = None;
        for _ in 0..2 {
            server.attach(sandbox.shardtune("sync out")).succeeds();
        }
        server.holds_the_journal(&sandbox);
    }
}

#[test]
fn a_trackio_folder_that_cannot_be_written_is_said_and_the_run_goes_on() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    let job = sandbox.sft("llama", "--max_steps 1 --report_to trackio");
    let said = job.env("TRACKIO_DIR", "file").succeeds().stderr;
    assert!(said.contains("Trackio's copy of the run is incomplete: cannot write in file"), "{said}");
}

#[test]
fn a_missing_key_is_said_and_the_run_goes_on() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let said = server.sft(&sandbox, "").env("WANDB_API_KEY", "").succeeds().stderr;
    assert!(said.contains("no API key"), "{said}");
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
    job.until("a row", || server.has_a_row());
    let first = reporter(&job).unwrap();
    send(Signal::KILL, first);
    eventually("another reporter", || reporter(&job).filter(|&pid| pid != first));
    send(Signal::KILL, sandbox.events("out")[0]["rank_pids"][0].as_i64().unwrap() as i32);
    let status = job.finish().status.unwrap();
    assert_ne!(status, 0);
    server.holds_the_journal(&sandbox);
    assert_eq!(server.run()["exitcode"], status);
}

#[test]
fn the_reporter_does_not_outlive_a_killed_launcher() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let mut job = server.sft(&sandbox, ENDLESS).spawn();
    job.until("a row", || server.has_a_row());
    let pid = reporter(&job).unwrap();
    // Stopped, it cannot notice for itself.
    send(Signal::STOP, pid);
    drop(job);
    eventually("the reporter to end", || command_line(pid).is_empty().then_some(()));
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
fn the_terminal_and_the_page_tell_the_run() {
    let sandbox = Sandbox::new();
    let printed = sandbox.sft("llama", "--max_steps 2 --logging_steps 1 --run_name first").succeeds().stdout;
    let labels: Vec<_> = printed.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert!(labels.starts_with(&["model", "ranks", "data", "steps"]), "{printed}");
    assert!(
        printed.contains("2/2") && printed.contains("tok/s") && !printed.contains(['\r', '\x1b']),
        "{printed}"
    );
    sandbox.shardtune("report out").succeeds();
    assert!(fs::read_to_string(sandbox.path("out/report.html")).unwrap().contains(r#""name":"first""#));
    sandbox.shardtune("report nowhere").run().failed(1, "has no events.jsonl");
}

#[test]
fn no_secret_flag_reaches_the_journal_and_no_page_goes_through_a_link() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 1 --env KEY=s3cret --commands=s3cret --hub-token s3cret").succeeds();
    let journal = String::from_utf8(sandbox.bytes("out/events.jsonl")).unwrap();
    assert!(journal.contains("--hub-token") && !journal.contains("s3cret"));

    symlink("../mine", sandbox.path("out/report.html")).unwrap();
    sandbox.shardtune("report out").run().failed(1, "is a link");
    assert!(!sandbox.path("mine").exists());
}

/// The page's figure called `name` for the run in `out`: its name, value and caption.
fn figure(sandbox: &Sandbox, name: &str) -> Value {
    sandbox.shardtune("report out").succeeds();
    let page = fs::read_to_string(sandbox.path("out/report.html")).unwrap();
    let data = page.split_once(r#"id="data">"#).unwrap().1.split_once("</script>").unwrap().0;
    let runs: Value = serde_json::from_str(data).unwrap();
    runs[0]["figures"].as_array().unwrap().iter().find(|figure| figure[0] == name).unwrap().clone()
}

/// A logged metric, as the page writes it.
fn logged(sandbox: &Sandbox, step: u64, key: &str) -> String {
    let logs = sandbox.events_of("out", "log");
    let value = logs.iter().filter(|log| log["step"] == step).find_map(|log| log["metrics"][key].as_f64());
    format!("{:.4}", value.unwrap())
}

#[test]
fn the_page_shows_the_mean_loss_of_the_last_logging_window() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 6 --logging_steps 3 --per_device_train_batch_size 2").succeeds();
    assert_eq!(figure(&sandbox, "loss"), json!(["loss", logged(&sandbox, 6, "loss"), "mean of steps 4–6"]));
}

#[test]
fn the_page_shows_the_evaluation_of_the_exported_weights() {
    let sandbox = Sandbox::new();
    let flags = "--max_steps 4 --learning_rate 1e-3 --test_split_size 2 --eval_strategy steps --eval_steps 2 \
                 --load_best_model_at_end --metric_for_best_model perplexity --greater_is_better";
    sandbox.sft("llama", flags).succeeds();
    let expected = json!(["eval loss", logged(&sandbox, 2, "eval_loss"), "exported, step 2"]);
    assert_eq!(figure(&sandbox, "eval loss"), expected);

    let mut events = sandbox.events("out");
    events.iter_mut().for_each(|event| drop(event.as_object_mut().unwrap().remove("weights_step")));
    sandbox.write("out/events.jsonl", events.iter().map(|event| format!("{event}\n")).collect::<String>());
    assert_eq!(figure(&sandbox, "eval loss"), expected, "a journal without weights_step");
}

#[test]
fn the_page_does_not_replace_a_users_file() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 1").succeeds();
    sandbox.write("out/report.html", "mine");
    sandbox.shardtune("report out").run().failed(1, "give --output");
    sandbox.shardtune("report out --output out/report.html").run().failed(1, "is not a page");
    assert_eq!(sandbox.bytes("out/report.html"), b"mine");

    sandbox.write("out/report.html", "");
    sandbox.shardtune("report out --output out/report.html").succeeds();
    sandbox.shardtune("report out").succeeds();
}

#[test]
fn the_page_replaces_no_journal_under_any_name() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 1").succeeds();
    let journal = sandbox.bytes("out/events.jsonl");
    symlink("out/events.jsonl", sandbox.path("soft.html")).unwrap();
    fs::hard_link(sandbox.path("out/events.jsonl"), sandbox.path("hard.html")).unwrap();
    sandbox.write("kept.jsonl", &journal);
    for name in ["out/events.jsonl", "soft.html", "hard.html", "kept.jsonl"] {
        sandbox.shardtune("report out --output").words(name).run().failed(1, "give --output another name");
        assert!(sandbox.bytes(name) == journal, "{name}");
    }
    symlink("events.jsonl", sandbox.path("broken.html")).unwrap();
    sandbox.shardtune("report out --output broken.html").run().failed(1, "is a broken link");
}

#[test]
fn a_new_page_takes_the_old_ones_place_in_one_step() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 1").succeeds();
    sandbox.shardtune("report out").succeeds();
    let old = [sandbox.bytes("out/report.html"), b"<!-- old -->".into()].concat();
    sandbox.write("site/page.html", &old);
    symlink("site/page.html", sandbox.path("link.html")).unwrap();
    let reader = fs::File::open(sandbox.path("site/page.html")).unwrap();
    sandbox.shardtune("report out --output link.html").succeeds();
    assert!(std::io::read_to_string(reader).unwrap().as_bytes() == old, "the page was written in place");
    assert!(sandbox.bytes("site/page.html") == sandbox.bytes("out/report.html"));
    assert_eq!(sandbox.names("site"), ["page.html"]);
}

/// A job as `wandb agent` starts it.
fn trial(server: &Server, sandbox: &Sandbox) -> Shardtune {
    let parameters = "wandb_version: 1\n\nlearning_rate:\n  value: 1.0e-05\nfsdp_sharding_strategy:\n  value: 2\n\
                      hub_token:\n  value: s3cret\n";
    sandbox.write("config-trial.yaml", parameters);
    let job = server.sft(sandbox, "--learning_rate=1e-05 --fsdp_sharding_strategy=2 --hub_token=s3cret");
    let job = job.env("WANDB_SWEEP_ID", "sweep7").env("WANDB_SWEEP_PARAM_PATH", "config-trial.yaml");
    job.env("WANDB_ENTITY", "team").env("WANDB_PROJECT", "tuning").env("WANDB_RUN_ID", "trial")
}

#[test]
fn an_agents_run_is_in_its_sweep_with_the_sweeps_values() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    server.state().runs.insert("tuning/trial".into(), json!({"config": "{}"}));
    trial(&server, &sandbox).env("WANDB_RESUME", "never").succeeds();
    server.holds_the_journal(&sandbox);
    let run = server.run();
    assert_eq!(run["sweep"], "sweep7");
    assert_eq!(embedded(&run["config"])["fsdp_sharding_strategy"]["value"], 2);
    assert!(!String::from_utf8(sandbox.bytes("out/events.jsonl")).unwrap().contains("s3cret"));
}

#[test]
fn a_trial_goes_on_from_its_own_checkpoints_and_from_no_others() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let further = "--resume_from_checkpoint true --max_steps 5";
    trial(&server, &sandbox).succeeds();
    let next = trial(&server, &sandbox).words(further).env("WANDB_RUN_ID", "next");
    sandbox.assert_untouched("out", || next.run()).failed(1, "not this trial of the sweep");
    trial(&server, &sandbox).words(further).succeeds();

    server.sft(&sandbox, further).words("--max_steps 6 --fsdp_sharding_strategy 2").succeeds();
    assert_eq!(embedded(&server.run()["config"])["fsdp_sharding_strategy"]["value"], 2, "outside the agent");
}

#[test]
fn an_offline_run_keeps_its_sweep_for_either_sync() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    trial(&server, &sandbox).env("WANDB_MODE", "offline").succeeds();
    let field = b"\x62\x06sweep7";
    let log = sandbox.bytes("wandb/latest-run/run-trial.wandb");
    assert!(log.windows(field.len()).any(|bytes| bytes == field), "field 12 of the run's record");

    fs::remove_file(sandbox.path("config-trial.yaml")).unwrap();
    server.attach(sandbox.shardtune("sync out")).succeeds();
    let run = server.run();
    assert_eq!(run["sweep"], "sweep7");
    assert_eq!(embedded(&run["config"])["fsdp_sharding_strategy"]["value"], 2);
}

#[test]
fn a_sweep_that_lacks_its_reports_or_its_file_is_said() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let said = trial(&server, &sandbox).words("--report_to none").succeeds().stderr;
    assert!(said.contains("without --report_to wandb the sweep gets no results"), "{said}");
    let said = trial(&server, &sandbox).env("WANDB_SWEEP_PARAM_PATH", "absent.yaml").succeeds().stderr;
    assert!(said.contains("cannot read WANDB_SWEEP_PARAM_PATH=absent.yaml"), "{said}");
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
