//! `--push_to_hub`, to a Hub on loopback. `cargo xtask interop upload` compares the bytes with huggingface_hub's.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::common::output::send_signal;
use crate::common::{Sandbox, TestCommand};
use crate::hub_server::{ALWAYS, Fault, NAME, Server, TOKEN, etag};

const FAILED: i32 = 1;

/// After the answers in `first`, it takes the weights by Xet and the rest in the commit itself.
fn hub(first: &[(&'static str, usize, Fault)]) -> Server {
    let hub = Server::start([].into());
    first.iter().for_each(|(path, times, fault)| hub.inject(path, *times, fault.clone()));
    for (path, answer) in [
        ("/repos/create", json!({"url": format!("{}/{NAME}", hub.endpoint)})),
        ("/whoami-v2", json!({"name": "owner"})),
        ("/revision/", json!({"sha": "a", "private": true})),
        ("/branch/", json!({})),
        ("/preupload/", json!({"files": [{"path": "model.safetensors", "uploadMode": "lfs"}]})),
        ("/objects/batch", json!({"transfer": "xet"})),
        (
            "/xet-write-token/",
            json!({"accessToken": "for_xet", "exp": 4_000_000_000_u64, "casUrl": hub.endpoint}),
        ),
        ("/v1/xorbs/", json!({"was_inserted": true})),
        ("/v2/shards", json!({"type": "result"})),
        ("/commit/", json!({})),
    ] {
        hub.inject(path, ALWAYS, Fault::Json(200, answer));
    }
    hub.inject("", ALWAYS, Fault::Json(404, json!({})));
    hub
}

fn push(sandbox: &Sandbox, hub: &Server, flags: &str) -> TestCommand {
    let command = sandbox.sft("opt", &format!("--max_steps 1 --push_to_hub --hub_token {TOKEN} {flags}"));
    command.env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", &hub.endpoint)
}

/// The lines of JSON in the last request to `path`.
fn sent(hub: &Server, path: &str) -> Vec<Value> {
    let body = hub.requests(path).pop().expect(path).body;
    serde_json::Deserializer::from_slice(&body).into_iter().map(Result::unwrap).collect()
}

#[test]
fn the_export_is_uploaded_and_nothing_else() {
    let sandbox = Sandbox::new();
    let no_branch = Fault::Status(404, "x-error-code: RevisionNotFound");
    let hub = hub(&[("/revision/", 1, no_branch), ("/commit/", 1, Fault::Status(429, "retry-after: 0"))]);
    sandbox.write("out/training_args.bin", "of another trainer");
    let flags = format!("--hub_model_id {NAME} --hub_private_repo true --hub_revision b");
    let run = push(&sandbox, &hub, &flags).succeeds();
    let made = json!({"type": "model", "organization": "owner", "name": "name", "visibility": "private"});
    assert_eq!(sent(&hub, "/repos/create"), [made]);
    assert_eq!(hub.requests("/owner/name/branch/b").len(), 1);

    let commit = sent(&hub, "/owner/name/commit/b");
    let mut files: Vec<_> = commit.iter().filter_map(|line| line["value"]["path"].as_str()).collect();
    files.sort_unstable();
    let export =
        "README.md config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json";
    assert_eq!(files.join(" "), export);
    let weights = commit.iter().find(|line| line["key"] == "lfsFile").unwrap();
    assert_eq!(weights["value"]["oid"], etag("model.safetensors", &sandbox.bytes("out/model.safetensors")));
    assert_eq!(hub.requests("/v1/xorbs/")[0].headers["authorization"], "Bearer for_xet");

    assert!(run.stdout.contains("/owner/name/tree/b"), "{}", run.stdout);
    assert!(fs::read_to_string(sandbox.path("out/README.md")).unwrap().contains("| Base model | model |"));
    let journal = fs::read_to_string(sandbox.path("out/events.jsonl")).unwrap();
    assert!(![run.stdout, run.stderr, journal].concat().contains(TOKEN));
}

#[test]
fn a_saved_model_can_be_uploaded_later() {
    let (sandbox, hub) = (Sandbox::new(), hub(&[]));
    let upload = || {
        let flags = format!("--hub_model_id {NAME} --hub_private_repo --commit_message later");
        let command = sandbox.shardtune("upload out").words(&flags).env("HF_TOKEN", TOKEN);
        command.env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", &hub.endpoint)
    };
    sandbox.write("out/model.safetensors", "of another trainer");
    upload().run().failed(FAILED, "holds no model that shardtune saved");
    assert!(hub.requests("/repos/create").is_empty());

    fs::remove_file(sandbox.path("out/model.safetensors")).unwrap();
    sandbox.sft("opt", "--max_steps 1").succeeds();
    assert!(upload().succeeds().stdout.ends_with("/owner/name/tree/main\n"));
    assert_eq!(sent(&hub, "/repos/create")[0]["visibility"], "private");
    let commit = sent(&hub, "/owner/name/commit/main");
    assert_eq!(commit[0]["value"]["summary"], "later");
    assert!(commit.iter().any(|line| line["value"]["path"] == "model.safetensors"));
}

#[test]
fn a_repository_that_exists_is_used_and_visibility_is_left_to_its_owner() {
    for status in [409, 403] {
        let hub = hub(&[("/repos/create", ALWAYS, Fault::Json(status, json!({})))]);
        push(&Sandbox::new(), &hub, "--hub_model_id None").succeeds();
        assert_eq!(
            sent(&hub, "/repos/create"),
            [json!({"type": "model", "organization": null, "name": "out"})]
        );
        assert_eq!(hub.requests("/api/models/owner/out/commit/main").len(), 1);
    }
}

#[test]
fn an_upload_that_cannot_work_starts_nothing() {
    let sandbox = Sandbox::new();
    for (path, fault, reason) in [
        ("", Fault::Status(401, "x-error-message: Invalid credentials"), "Invalid credentials"),
        ("/preupload/", Fault::Json(403, json!({"error": "A token for reading"})), "A token for reading"),
        ("/revision/", Fault::Json(200, json!({"sha": "a", "private": false})), "exists and is public"),
        ("/objects/batch", Fault::Json(200, json!({"transfer": "basic"})), "by Xet"),
    ] {
        let hub = hub(&[(path, ALWAYS, fault)]);
        push(&sandbox, &hub, "--hub_private_repo true").run().failed(FAILED, reason);
    }
    push(&sandbox, &hub(&[]), "--hub_model_id a/b/c").run().failed(FAILED, "not a Hub name");
    push(&sandbox, &hub(&[]), "").env("HF_HUB_OFFLINE", "1").run().failed(FAILED, "HF_HUB_OFFLINE");
    assert!(!sandbox.path("out").exists());
}

#[test]
fn a_failed_upload_keeps_the_model() {
    for (path, reason) in [("/commit/", "Over the quota"), ("/v1/xorbs/", "Xet")] {
        let sandbox = Sandbox::new();
        let hub = hub(&[(path, ALWAYS, Fault::Status(400, "x-error-message: Over the quota"))]);
        let stderr = push(&sandbox, &hub, "").run().with_status(FAILED).stderr;
        assert!(stderr.contains("but it was not uploaded") && stderr.contains(reason), "{stderr}");
        assert!(sandbox.path("out/model.safetensors").exists());
    }
}

#[test]
fn a_job_that_is_stopped_during_its_upload_publishes_nothing() {
    let (sandbox, hub) = (Sandbox::new(), hub(&[("/v1/xorbs/", ALWAYS, Fault::Silence)]));
    let mut job = push(&sandbox, &hub, "").spawn();
    job.wait_for("the transfer", || hub.requests("/v1/xorbs/").pop());
    send_signal(job.pid(), Signal::INT);
    assert_eq!(job.finish().status, None);
    assert!(hub.requests("/commit/").is_empty());
}
