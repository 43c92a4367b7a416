//! Jobs that `wandb agent` starts as the trials of a sweep.

use std::fs;

use serde_json::json;

use crate::common::{Sandbox, TestCommand};
use crate::wandb_server::{Server, embedded};

/// Returns a job as `wandb agent` starts it.
fn trial(server: &Server, sandbox: &Sandbox) -> TestCommand {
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
    let run = trial(&server, &sandbox).words("--wandb_project other").env("WANDB_RESUME", "never").succeeds();
    assert!(run.stderr.contains("--wandb_project has no effect in a sweep"), "{run:?}");
    assert_eq!(sandbox.events("out")[0]["sinks"]["wandb"]["address"]["project"], "tuning");
    server.assert_history_matches_journal(&sandbox);
    let run = server.run();
    assert_eq!(run["sweep"], "sweep7");
    assert_eq!(embedded(&run["config"])["fsdp_sharding_strategy"]["value"], 2);
    assert!(!String::from_utf8(sandbox.bytes("out/events.jsonl")).unwrap().contains("s3cret"));
}

#[test]
fn a_trial_resumes_from_its_own_checkpoints_and_from_no_others() {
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
fn a_sweep_that_lacks_its_reports_or_its_file_is_a_warning() {
    let (sandbox, server) = (Sandbox::new(), Server::start());
    let stderr = trial(&server, &sandbox).words("--report_to none").succeeds().stderr;
    assert!(stderr.contains("without --report_to wandb the sweep gets no results"), "{stderr}");
    let stderr = trial(&server, &sandbox).env("WANDB_SWEEP_PARAM_PATH", "absent.yaml").succeeds().stderr;
    assert!(stderr.contains("cannot read WANDB_SWEEP_PARAM_PATH=absent.yaml"), "{stderr}");
}
