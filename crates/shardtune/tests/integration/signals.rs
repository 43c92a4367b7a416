//! Signals, dead and stuck ranks, restarts, and the W&B run that continues through them.

use std::fs::{self, File};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::common::output::send_signal;
use crate::common::{Sandbox, TestCommand, wait_for};
use crate::wandb_server::{Handling, KEY, Server};

/// The learning rate does not depend on the length, so a test can end the run wherever it likes.
const ENDLESS: &str = "--max_steps 100000000 --lr_scheduler_type constant --save_steps 100000000";
const RESUME: &str = "--resume_from_checkpoint true";
/// The tests themselves may run under `nohup`.
const WITH_DEFAULT_SIGHUP: &[&str] = &["env", "--default-signal=HUP"];

fn last_step(sandbox: &Sandbox) -> u64 {
    sandbox.events_of("out", "step").last().map_or(0, |step| step["step"].as_u64().unwrap())
}

/// Runs the job in `out` two steps further, and asserts that it ends as an uninterrupted one does.
#[track_caller]
fn assert_resumes_to_the_same_result(sandbox: &Sandbox, flags: &str) {
    let flags = format!("{ENDLESS} {RESUME} {flags} --max_steps {}", last_step(sandbox) + 2);
    sandbox.job(&flags).succeeds();
    sandbox.job(&flags).words("--output_dir uninterrupted").succeeds();
    sandbox.assert_same_result("out", "uninterrupted");
}

fn reported(server: &Server, job: TestCommand) -> TestCommand {
    job.words("--report_to wandb --logging_steps 1")
        .env("WANDB_BASE_URL", &server.url)
        .env("WANDB_API_KEY", KEY)
}

#[test]
fn each_signal_to_the_launcher_or_to_one_rank_saves_and_stops() {
    let sandbox = Sandbox::with_dropout();
    let signals = [
        (Signal::TERM, None, "SIGTERM"),
        (Signal::INT, None, "SIGINT"),
        (Signal::USR1, None, "SIGUSR1"),
        (Signal::TERM, Some(1), "SIGTERM"),
        (Signal::HUP, None, "SIGHUP"),
        (Signal::HUP, Some(0), "SIGHUP"),
    ];
    for ((signal, rank, name), start) in signals.into_iter().zip(1..) {
        let job = sandbox.job(ENDLESS).words(RESUME).words("--save_strategy no --max_restarts 1");
        let mut job = job.under(WITH_DEFAULT_SIGHUP).spawn();
        let ranks = sandbox.wait_past_step(&mut job, start, 0);
        send_signal(rank.map_or(job.pid(), |rank: usize| ranks[rank]), signal);
        let (finished, step) = (job.finish(), last_step(&sandbox));
        let message = format!("stopped by {name} after step {step}, which is saved in out/checkpoint-{step}");
        finished.stopped(128 + signal.as_raw(), &message);
        assert_eq!(sandbox.checkpoints("out").len(), start);
    }
    assert_eq!(sandbox.events_of("out", "step").len() as u64, last_step(&sandbox), "a step was run twice");
    assert_resumes_to_the_same_result(&sandbox, "");
}

#[test]
fn a_terminal_that_closes_leaves_a_checkpoint() {
    let sandbox = Sandbox::with_dropout();
    // Every process of the job gets the signal, and can no longer print.
    let wrapper =
        [WITH_DEFAULT_SIGHUP, &["setsid", "sh", "-c", r#"exec "$@" >/dev/full 2>&1"#, "sh"]].concat();
    let mut job = sandbox.job(ENDLESS).words("--report_to tensorboard").under(&wrapper).spawn();
    sandbox.wait_past_step(&mut job, 1, 0);
    kill_process_group(Pid::from_raw(job.pid() as i32).unwrap(), Signal::HUP).unwrap();
    job.finish().with_status(129);
    assert_eq!(sandbox.checkpoints("out"), [last_step(&sandbox)]);
}

#[test]
fn under_nohup_a_hangup_changes_nothing() {
    let sandbox = Sandbox::with_dropout();
    let mut job = sandbox.job(ENDLESS).under(&["nohup"]).spawn();
    let ranks = sandbox.wait_past_step(&mut job, 1, 0);
    ranks.into_iter().chain([job.pid()]).for_each(|pid| send_signal(pid, Signal::HUP));
    sandbox.wait_past_step(&mut job, 1, last_step(&sandbox) + 5);
    assert!(sandbox.checkpoints("out").is_empty());
}

#[test]
fn a_stop_saves_everything_even_where_only_the_model_was_due() {
    let (sandbox, flags) = (Sandbox::with_dropout(), "--save_steps 1 --save_only_model --save_total_limit 1");
    let mut job = sandbox.job(ENDLESS).words(flags).spawn();
    sandbox.wait_past_step(&mut job, 1, 1);
    send_signal(job.pid(), Signal::TERM);
    job.finish().with_status(143);
    assert_eq!(
        sandbox.names("out"),
        [".lock", &format!("checkpoint-{}", last_step(&sandbox)), "events.jsonl"]
    );
    assert_resumes_to_the_same_result(&sandbox, flags);
}

#[test]
fn a_second_ctrl_c_ends_the_job_at_once() {
    let sandbox = Sandbox::with_dropout();
    let mut job = sandbox.job(ENDLESS).spawn();
    let ranks = sandbox.wait_past_step(&mut job, 1, 0);
    // With a rank frozen, the first Ctrl-C can never be carried out.
    send_signal(ranks[1], Signal::STOP);
    for _ in 0..2 {
        send_signal(job.pid(), Signal::INT);
        sleep(Duration::from_millis(1000));
    }
    job.finish().stopped(130, "without waiting for a checkpoint");
    assert!(ranks.iter().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()));
}

#[test]
fn under_another_launcher_all_ranks_stop_and_one_says_so() {
    let sandbox = Sandbox::with_dropout();
    let [mut first, second] = [0, 1].map(|rank| sandbox.job(ENDLESS).into_rank(rank, 2, &sandbox).spawn());
    sandbox.wait_past_step(&mut first, 1, 0);
    send_signal(second.pid(), Signal::USR1);
    first.finish().stopped(138, "stopped by SIGUSR1 after step");
    assert_eq!(second.finish().with_status(138).stderr, "");
    assert_resumes_to_the_same_result(&sandbox, "");
}

#[test]
fn a_stuck_rank_is_named_with_the_step_and_the_operation() {
    let sandbox = Sandbox::with_dropout();
    let mut job = sandbox.job(ENDLESS).words("--num_processes 4 --ddp_timeout 5").spawn();
    send_signal(sandbox.wait_past_step(&mut job, 1, 0)[2], Signal::STOP);
    let stderr = job.finish().failed(1, "rank 2 did not reach ").stderr;
    assert!(stderr.contains("error: in step ") && stderr.contains("--ddp_timeout"), "{stderr}");
}

#[test]
fn ranks_in_different_collectives_end_the_job() {
    let sandbox = Sandbox::with_dropout();
    let job = |rank, flags| sandbox.job(ENDLESS).words(flags).into_rank(rank, 2, &sandbox).spawn();
    let jobs = [job(0, "--logging_steps 2"), job(1, "--logging_steps 9")];
    let stderr = jobs.map(|job| job.finish().stderr).concat();
    assert!(
        stderr.contains("in step 2: rank 0 is in an exchange of 1 values while rank 1 is in an all-gather"),
        "{stderr}"
    );
}

#[test]
fn slow_preparation_of_the_data_is_no_stall_and_a_signal_ends_it_at_once() {
    let sandbox = Sandbox::with_dropout();
    let job = |flags: &str| sandbox.job(flags).env("SHARDTUNE_CACHE", "cache");
    job("--max_steps 1 --output_dir first").succeeds();
    // A job waits for whoever holds the lock of a file that it needs from the cache.
    let hold = |name: &String| {
        let path = sandbox.path("cache/data").join(name);
        fs::remove_file(&path).unwrap();
        File::create(path.with_extension("lock")).inspect(|file| file.lock().unwrap()).unwrap()
    };
    let locks: Vec<File> = sandbox.names("cache/data").iter().map(hold).collect();
    let [patient, stopped] = ["--ddp_timeout 3", "--output_dir stopped"].map(|flags| job(flags).spawn());
    wait_for("both to start", || {
        (sandbox.path("out/.lock").exists() && sandbox.path("stopped/.lock").exists()).then_some(())
    });
    send_signal(stopped.pid(), Signal::TERM);
    stopped.finish().stopped(143, "stopped by SIGTERM");
    sleep(Duration::from_secs(4));
    assert_eq!(sandbox.events("out").len(), 0);
    drop(locks);
    patient.finish().with_status(0);
}

#[test]
fn restarts_resume_from_the_last_checkpoint_until_they_are_used_up() {
    let sandbox = Sandbox::with_dropout();
    let mut job =
        sandbox.job(ENDLESS).words("--save_steps 2 --max_restarts 2 --overwrite_output_dir").spawn();
    for start in 1..=3 {
        let ranks = sandbox.wait_past_step(&mut job, start, last_step(&sandbox) + 2);
        send_signal(ranks[start % 2], Signal::KILL);
    }
    let stderr = job.finish().failed(3, "rank 1 ").stderr;
    assert!(stderr.contains("(restart 1 of 2)") && stderr.contains("(restart 2 of 2)"), "{stderr}");
    let starts = sandbox.events_of("out", "start");
    assert!(starts[1]["resumed_from"].as_u64() >= Some(2) && starts[2]["resumed_from"].as_u64() >= Some(4));
    assert_resumes_to_the_same_result(&sandbox, "");

    let bad_input = sandbox.job("--max_restarts 5 --dataset_text_field absent").run().failed(1, "absent");
    assert!(!bad_input.stderr.contains("restart"));
}

#[test]
fn the_stop_button_saves_and_the_wandb_run_resumes_in_any_folder() {
    let (sandbox, server) = (Sandbox::with_dropout(), Server::start());
    server.state().stopped = true;
    reported(&server, sandbox.job(ENDLESS)).run().stopped(130, "which is saved in");
    server.state().stopped = false;
    let end = last_step(&sandbox) + 4;
    reported(&server, sandbox.job(ENDLESS).words(&format!("{RESUME} --max_steps {}", end - 2))).succeeds();
    let elsewhere =
        format!("--resume_from_checkpoint out/checkpoint-{} --max_steps {end} --output_dir next", end - 2);
    reported(&server, sandbox.job(ENDLESS).words(&elsewhere)).succeeds();

    let history = sandbox.json("next/trainer_state.json")["log_history"].take();
    let logged: Vec<Value> =
        history.as_array().unwrap().iter().map(|entry| entry["num_tokens"].clone()).collect();
    let charted: Vec<Value> =
        server.column("train/num_tokens").into_iter().filter(Value::is_number).collect();
    let numbers = |values: &[Value]| values.iter().map(|value| value.as_f64().unwrap()).collect::<Vec<_>>();
    assert_eq!(numbers(&charted), numbers(&logged));
    assert!(logged.len() as u64 == end && numbers(&logged).is_sorted());
}

#[test]
fn every_checkpoint_is_uploaded_even_if_it_is_pruned_first() {
    let (sandbox, server) = (Sandbox::with_dropout(), Server::start());
    server.state().outage = Some(Handling::Status(503));
    let job = reported(&server, sandbox.job("--max_steps 6 --save_total_limit 1"));
    let mut job = job.env("WANDB_LOG_MODEL", "checkpoint").spawn();
    job.wait_for("the export", || sandbox.path("out/trainer_state.json").exists().then_some(()));
    assert_eq!(sandbox.checkpoints("out"), [6]);
    server.state().outage = None;
    job.finish().with_status(0);
    let state = server.state();
    let step = |artifact: usize| {
        let file = &state.uploads[&format!("{artifact}/trainer_state.json")];
        serde_json::from_slice::<Value>(file).unwrap()["global_step"].take()
    };
    assert_eq!([0, 1, 2, 3].map(step), [2, 4, 6, 6].map(|step| json!(step)));
    assert!(state.uploads.contains_key("0/exp_avg_sq.safetensors"));
}
