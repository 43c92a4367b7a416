//! A model and a data set from a Hub on loopback that misbehaves.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;

use crate::common::output::send_signal;
use crate::common::{Sandbox, TestCommand, fixture};
use crate::hub_server::{ALWAYS, Fault, NAME, Server, TOKEN, etag};

const FAILED: i32 = 1;
const WEIGHTS: &str = "/storage/model.safetensors";

/// Starts a Hub that holds the model's files and the rows, and lists them two to a page.
fn hub() -> Server {
    let model = fs::read_dir(fixture("llama").join("model")).unwrap().map(|entry| entry.unwrap().path());
    let files = model.chain([fixture("llama").join("train.jsonl")]);
    let named =
        files.map(|path| (path.file_name().unwrap().to_str().unwrap().into(), fs::read(&path).unwrap()));
    let hub = Server::start(named.collect());
    hub.state().page = 2;
    hub
}

fn sft(sandbox: &Sandbox, hub: &Server) -> TestCommand {
    let flags = format!("--max_steps 1 --model_name_or_path {NAME} --dataset_name {NAME}");
    let command = sandbox.sft("llama", &flags).env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", &hub.endpoint);
    command.words("--num_processes 1")
}

fn entries(sandbox: &Sandbox, folder: &str) -> Vec<PathBuf> {
    let folders =
        ["models", "datasets"].map(|kind| sandbox.path(&format!("hf/hub/{kind}--owner--name/{folder}")));
    folders.iter().flat_map(fs::read_dir).flatten().map(|entry| entry.unwrap().path()).collect()
}

/// Asserts that every complete file in the cache has the Hub's bytes. Returns how many the snapshots hold.
#[track_caller]
fn verified_files(sandbox: &Sandbox, hub: &Server) -> usize {
    let files = &hub.state().files;
    let name = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().to_owned();
    for blob in entries(sandbox, "blobs") {
        let (_, bytes) = files.iter().find(|(file, bytes)| etag(file, bytes) == name(&blob)).unwrap();
        assert!(fs::read(&blob).unwrap() == *bytes, "{blob:?}");
    }
    let snapshots = entries(sandbox, &format!("snapshots/{}", "a".repeat(40)));
    snapshots.iter().for_each(|file| assert!(fs::read(file).unwrap() == files[&name(file)], "{file:?}"));
    snapshots.len()
}

fn with_file_system(command: TestCommand, sandbox: &Sandbox) -> TestCommand {
    let library = sandbox.path("file_system.so");
    if !library.exists() {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/integration/common/file_system.c");
        assert!(
            Command::new("cc")
                .args(["-shared", "-fPIC", source, "-o"])
                .arg(&library)
                .status()
                .unwrap()
                .success()
        );
    }
    command.env("LD_PRELOAD", library)
}

#[test]
fn every_kind_of_fault_at_once_changes_nothing_in_the_model() {
    let (sandbox, hub) = (Sandbox::new(), hub());
    sandbox.write("hf/token", "hf_expired\n");
    hub.inject("/revision/", 1, Fault::Status(429, "ratelimit: \"api\";r=0;t=0"));
    hub.inject("cursor=2", 2, Fault::Status(503, "retry-after: 0"));
    hub.inject("/config.json", 2, Fault::WrongBytes);
    hub.inject("/storage/train.jsonl", ALWAYS, Fault::Disconnect(1000));
    hub.inject(WEIGHTS, 2, Fault::Disconnect(1000));
    hub.inject(WEIGHTS, 1, Fault::WrongBytes);
    hub.inject(WEIGHTS, 1, Fault::Status(500, "retry-after: 0"));
    let stderr = sft(&sandbox, &hub).succeeds().stderr;
    assert!(stderr.contains("Waiting 1.0 s") && stderr.contains("without your Hub token"), "{stderr}");
    assert!(!stderr.contains("hf_expired"));
    assert_eq!((verified_files(&sandbox, &hub), entries(&sandbox, "incomplete")), (6, vec![]));

    sandbox.sft("llama", "--max_steps 1 --num_processes 1 --output_dir local").succeeds();
    sft(&sandbox, &hub).env("HF_HUB_OFFLINE", "1").words("--output_dir offline").succeeds();
    let weights = ["out", "local", "offline"].map(|out| sandbox.bytes(&format!("{out}/model.safetensors")));
    assert!(weights[0] == weights[1] && weights[0] == weights[2]);
}

#[test]
fn a_lasting_fault_fails_with_the_hubs_reason_and_an_intact_cache() {
    let (sandbox, hub) = (Sandbox::new(), hub());
    for (path, fault, reason) in [
        ("/tree/", Fault::Status(429, "retry-after: 0\r\nx-error-message: Slow down"), "Slow down"),
        ("/train.jsonl", Fault::Status(403, "x-error-message: Under review"), "Under review"),
        (WEIGHTS, Fault::WrongBytes, "do not match the hash"),
    ] {
        hub.inject(path, ALWAYS, fault);
        let run = sft(&sandbox, &hub).env("HF_TOKEN", TOKEN).run().failed(FAILED, reason);
        assert!(!run.stderr.contains(TOKEN) && verified_files(&sandbox, &hub) < 6);
        hub.recover();
    }
    sft(&sandbox, &hub).succeeds();
    assert_eq!(verified_files(&sandbox, &hub), 6);
}

#[test]
fn ctrl_c_stops_a_wait_and_a_download_which_then_resumes() {
    let (sandbox, hub) = (Sandbox::new(), hub());
    hub.inject(WEIGHTS, 1, Fault::Status(429, "retry-after: 600"));
    hub.inject(WEIGHTS, 1, Fault::Stall(1000));
    for (requests, bytes) in [(1, 0), (2, 1000)] {
        let mut job = sft(&sandbox, &hub).env("HF_HUB_DOWNLOAD_TIMEOUT", "600").spawn();
        let has_part =
            || entries(&sandbox, "incomplete").iter().flat_map(fs::metadata).any(|part| part.len() == bytes);
        job.wait_for("the fault", || (hub.requests(WEIGHTS).len() == requests && has_part()).then_some(()));
        send_signal(job.pid(), Signal::INT);
        job.finish().with_status(130);
    }
    sft(&sandbox, &hub).succeeds();
    assert_eq!(hub.state().downloads.last().unwrap(), &("model.safetensors".to_owned(), 1000));
    assert_eq!((verified_files(&sandbox, &hub), entries(&sandbox, "incomplete")), (6, vec![]));
}

#[test]
fn a_timeout_that_is_no_number_is_refused() {
    let (sandbox, hub) = (Sandbox::new(), hub());
    let job = sft(&sandbox, &hub);
    job.env("HF_HUB_DOWNLOAD_TIMEOUT", "10m").run().failed(FAILED, "a whole number of seconds");
}

#[test]
fn two_jobs_share_a_cache_whose_locks_exclude_nobody() {
    let (sandbox, hub) = (Sandbox::new(), hub());
    hub.inject(WEIGHTS, 1, Fault::Disconnect(1000));
    hub.inject(WEIGHTS, 1, Fault::Status(429, "retry-after: 600"));
    let mut first = with_file_system(sft(&sandbox, &hub), &sandbox).spawn();
    first.wait_for("its pause", || (hub.requests(WEIGHTS).len() == 2).then_some(()));
    // These two overtake it, and each other.
    hub.inject(WEIGHTS, ALWAYS, Fault::Disconnect(2000));
    let others =
        ["a", "b"].map(|out| with_file_system(sft(&sandbox, &hub), &sandbox).flag("output_dir", out).spawn());
    for job in others {
        job.finish().with_status(0);
    }
    assert_eq!(verified_files(&sandbox, &hub), 6);
}

#[test]
fn a_cache_needs_neither_locks_nor_links() {
    let (sandbox, hub) = (Sandbox::new(), hub());
    let plan = |offline| {
        let plan = sandbox
            .shardtune(&format!("plan --model_name_or_path {NAME} --dataset_name {NAME} --max_length 48"));
        let plan = plan.env("HF_ENDPOINT", &hub.endpoint).env("HF_HUB_OFFLINE", offline);
        with_file_system(plan, &sandbox).env("NO_LOCKS", "1").env("NO_LINKS", "1").succeeds()
    };
    plan("0");
    plan("1");
    assert_eq!((verified_files(&sandbox, &hub), entries(&sandbox, "blobs")), (5, vec![]));
}

#[test]
fn a_proxy_is_used_unless_the_hub_is_exempt() {
    let (hub, proxy) = (hub(), hub());
    proxy.inject("", ALWAYS, Fault::Status(407, "x-error-message: From the proxy"));
    let through = proxy.endpoint.replace("//", "//me:s3cret@");
    let sandbox = Sandbox::new();
    for name in ["http_proxy", "ALL_PROXY"] {
        let command = sft(&sandbox, &hub).env(name, &through).env("no_proxy", "127.0.0.1:9");
        assert!(!command.run().failed(FAILED, "From the proxy").stderr.contains("s3cret"));
    }
    assert_eq!(proxy.requests(&hub.endpoint)[0].headers["proxy-authorization"], "Basic bWU6czNjcmV0");
    sft(&sandbox, &hub)
        .env("https_proxy", &through)
        .env("all_proxy", &through)
        .env("NO_PROXY", "*")
        .succeeds();
    assert_eq!(proxy.requests("").len(), 2);
}

#[test]
fn wandb_goes_through_the_same_proxy_and_plain_http_needs_no_certificates() {
    let (sandbox, hub, proxy) = (Sandbox::new(), hub(), hub());
    proxy.inject("", ALWAYS, Fault::Status(403, "server: proxy"));
    let command = sft(&sandbox, &hub).words("--report_to wandb").env("WANDB_API_KEY", "k".repeat(40));
    let command = command.env("WANDB_BASE_URL", "http://127.0.0.2:9").env("SSL_CERT_FILE", "/dev/null");
    command.env("all_proxy", &proxy.endpoint).env("no_proxy", "127.0.0.1/32").succeeds();
    assert_eq!(proxy.requests("")[0].path, "http://127.0.0.2:9/graphql");
}

#[test]
fn an_adapter_records_the_revision_of_its_base() {
    let (sandbox, hub) = (Sandbox::new(), hub());
    sft(&sandbox, &hub).words("--use_peft --model_revision main").succeeds();
    assert_eq!(sandbox.json("out/adapter_config.json")["revision"], "main");
}
