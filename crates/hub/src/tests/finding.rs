use std::fs;

use anyhow::Result;

use super::fake_hub::{FakeHub, NAME, TOKEN};
use super::server::{ALWAYS, Fault};
use super::{assert_refused, find, folder};
use crate::repo::HubEnv;
use crate::{DatasetRepo, ModelFiles, Need};

const MODEL: &[(&str, &str)] = &[
    ("config.json", r#"{"model_type": "llama"}"#),
    ("tokenizer.json", "tokenizer"),
    ("vocab.json", "needed for the export"),
    ("model.safetensors", "0123456789"),
    ("pytorch_model.bin", "not needed beside safetensors"),
    ("onnx/model.onnx", "never needed"),
];

fn find_on(env: &HubEnv, need: Need) -> Result<ModelFiles> {
    ModelFiles::find_with(env, NAME, None, need)
}

fn downloaded(hub: &FakeHub) -> Vec<String> {
    hub.state().downloads.drain(..).map(|(name, _)| name).collect()
}

#[test]
fn only_the_needed_files_are_downloaded_and_each_once() {
    let hub = FakeHub::with(MODEL);
    find_on(&hub.env(), Need::Metadata).unwrap();
    assert_eq!(downloaded(&hub), ["config.json", "tokenizer.json", "vocab.json"]);
    let files = find_on(&hub.env(), Need::Weights).unwrap();
    assert_eq!(downloaded(&hub), ["model.safetensors"]);
    assert_eq!(files.config()["model_type"], "llama");
    assert_eq!(serde_json::from_value::<ModelFiles>(serde_json::to_value(&files).unwrap()).unwrap(), files);

    let repo = hub.cache.path().join("models--owner--name");
    assert_eq!(fs::read_to_string(repo.join("refs/main")).unwrap(), "a".repeat(40));
    assert_eq!(files.weights(), [repo.join("snapshots").join("a".repeat(40)).join("model.safetensors")]);
    assert!(fs::read_link(&files.weights()[0]).unwrap().starts_with("../../blobs"));
    assert_eq!(fs::read_to_string(&files.weights()[0]).unwrap(), "0123456789");
}

#[test]
fn a_processors_files_are_downloaded_with_the_configs() {
    let hub = FakeHub::with(&[("config.json", "{}"), ("video_preprocessor_config.json", "{ }")]);
    let files = find_on(&hub.env(), Need::Metadata).unwrap();
    assert_eq!(files.processor_files()["video_preprocessor_config.json"], b"{ }");
}

#[test]
fn a_new_commit_costs_only_the_files_that_changed() {
    let hub = FakeHub::with(MODEL);
    find_on(&hub.env(), Need::Weights).unwrap();
    downloaded(&hub);
    hub.state().commit = "b".repeat(40);
    hub.state().files.insert("config.json".into(), r#"{"model_type": "qwen3"}"#.into());
    find_on(&hub.env(), Need::Weights).unwrap();
    assert_eq!(downloaded(&hub), ["config.json"]);
    assert_eq!(find_on(&hub.offline(), Need::Weights).unwrap().config()["model_type"], "qwen3");
    let old = ModelFiles::find_with(&hub.offline(), NAME, Some(&"a".repeat(40)), Need::Weights).unwrap();
    assert_eq!(old.config()["model_type"], "llama");
}

#[test]
fn the_cache_serves_when_the_hub_is_down() {
    let hub = FakeHub::with(MODEL);
    let online = find_on(&hub.env(), Need::Metadata).unwrap();
    hub.state().down = true;
    assert_eq!(find_on(&hub.env(), Need::Metadata).unwrap(), online);
    assert_refused(find_on(&hub.env(), Need::Weights), "cannot reach");
    assert_refused(find_on(&hub.offline(), Need::Weights), "HF_HUB_OFFLINE");
}

#[test]
fn an_offline_cache_may_hold_plain_files() {
    let hub = FakeHub::with(&[]);
    assert_refused(find_on(&hub.offline(), Need::Metadata), "HF_HUB_OFFLINE");
    let older = HubEnv { offline_variable: Some("TRANSFORMERS_OFFLINE"), ..hub.env() };
    assert_refused(find_on(&older, Need::Metadata), "TRANSFORMERS_OFFLINE is set");
    let cache = folder(&[
        ("models--owner--name/refs/main", "c0ffee\n"),
        ("models--owner--name/snapshots/c0ffee/config.json", "{}"),
        ("models--owner--name/snapshots/c0ffee/pytorch_model.bin", ""),
    ]);
    let files = find_on(&HubEnv { cache: cache.path().into(), ..hub.offline() }, Need::Weights).unwrap();
    assert!(files.weights()[0].ends_with("c0ffee/pytorch_model.bin"));
}

#[test]
fn an_interrupted_download_resumes_where_it_stopped() {
    let hub = FakeHub::with(MODEL);
    find_on(&hub.env(), Need::Metadata).unwrap();
    downloaded(&hub);
    hub.inject("/storage/", ALWAYS, Fault::Disconnect(4));
    let files = find_on(&hub.env(), Need::Weights).unwrap();
    assert_eq!(fs::read_to_string(&files.weights()[0]).unwrap(), "0123456789");
    assert_eq!(hub.state().downloads.iter().map(|(_, first)| *first).collect::<Vec<_>>(), [0, 4, 8]);
}

#[test]
fn a_failed_download_leaves_the_older_snapshot_in_use() {
    let hub = FakeHub::with(MODEL);
    let before = find_on(&hub.env(), Need::Weights).unwrap();
    hub.state().commit = "b".repeat(40);
    hub.state().files.insert("model.safetensors".into(), "newer".into());
    hub.inject("/storage/", ALWAYS, Fault::Disconnect(0));
    assert_refused(find_on(&hub.env(), Need::Weights), "cannot download model.safetensors");
    assert_eq!(find_on(&hub.offline(), Need::Weights).unwrap(), before);
}

#[test]
fn a_gated_model_needs_a_token_and_no_error_shows_it() {
    let hub = FakeHub::with(MODEL);
    hub.state().gated = true;
    assert_refused(find_on(&hub.env(), Need::Metadata), "gated");
    assert_refused(find_on(&hub.env(), Need::Metadata), "HF_TOKEN");
    for token in ["hf_other", "hf_other\nline"] {
        let error = find_on(&HubEnv { token: Some(token.into()), ..hub.env() }, Need::Metadata).unwrap_err();
        assert!(!format!("{error:?}").contains("hf_other"), "{error:?}");
    }
    find_on(&HubEnv { token: Some(TOKEN.into()), ..hub.env() }, Need::Weights).unwrap();
}

#[test]
fn names_and_revisions_are_checked() {
    let hub = FakeHub::with(MODEL);
    let find = |name, revision| ModelFiles::find_with(&hub.env(), name, revision, Need::Metadata);
    assert_refused(find("owner/other", None), "check the name");
    assert_refused(find(NAME, Some("v9")), "no such revision");
    assert_refused(find(NAME, Some("../main")), "not the name of a branch");
    for path in ["./no/such", "/no/such", "no/such/folder", "two words", ""] {
        assert_refused(find(path, None), "neither a folder nor a Hub name");
    }
    let online = find(NAME, Some("refs/pr/1")).unwrap();
    assert_eq!(
        ModelFiles::find_with(&hub.offline(), NAME, Some("refs/pr/1"), Need::Metadata).unwrap(),
        online
    );
}

#[test]
fn a_data_set_that_is_half_cached_does_not_pass_for_whole() {
    let hub = FakeHub::with(&[("data/train 0.jsonl", "first"), ("data/train 1.jsonl", "second")]);
    let online = DatasetRepo::open_with(&hub.env(), NAME, None).unwrap();
    assert_eq!(fs::read_to_string(online.fetch("data/train 0.jsonl").unwrap()).unwrap(), "first");
    online.remember_revision();
    assert_refused(online.fetch("../refs/main"), "outside itself");

    let cached = DatasetRepo::open_with(&hub.offline(), NAME, None).unwrap();
    assert_eq!(cached.files(), online.files());
    assert_eq!(fs::read_to_string(cached.fetch("data/train 0.jsonl").unwrap()).unwrap(), "first");
    assert_refused(cached.fetch("data/train 1.jsonl"), "not in the cache");
}

#[test]
fn a_data_set_that_huggingface_hub_half_cached_does_not_pass_for_whole() {
    let cache = folder(&[
        ("datasets--owner--name/refs/main", "c0ffee"),
        ("datasets--owner--name/snapshots/c0ffee/a.csv", ""),
        ("datasets--owner--name/trees/c0ffee.json", r#"{"files": {"b.csv": {}, "a.csv": {}}}"#),
    ]);
    let env = HubEnv { cache: cache.path().into(), ..FakeHub::with(&[]).offline() };
    assert_eq!(DatasetRepo::open_with(&env, NAME, None).unwrap().files(), ["a.csv", "b.csv"]);
}

#[test]
fn a_folder_says_what_it_lacks() {
    let dir = folder(&[("adapter_config.json", "{}")]);
    assert_refused(find(dir.path(), Need::Weights), "has no weights");
    assert_refused(find(&dir.path().join("config.json"), Need::Metadata), "name the folder");
    assert_refused(ModelFiles::find(dir.path().to_str().unwrap(), Some("v2"), Need::Metadata), "no revision");
    fs::remove_file(dir.path().join("config.json")).unwrap();
    assert_refused(find(dir.path(), Need::Metadata), "adapter");
    assert_refused(find(folder(&[("config.json", "[]")]).path(), Need::Metadata), "config.json is damaged");
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    for (shard, words) in
        [("../other", "outside itself"), ("/other", "outside itself"), ("absent", "missing")]
    {
        let index = format!(r#"{{"weight_map": {{"w": "{shard}"}}}}"#);
        assert_refused(find(folder(&[("model.safetensors.index.json", index)]).path(), Need::Weights), words);
    }
}
