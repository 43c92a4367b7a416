//! Downloads from a failing Hub, and a cache that is shared or damaged.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::fake_hub::{FakeHub, NAME, TOKEN};
use super::server::{ALWAYS, Fault, etag};
use super::{assert_refused, names_in};
use crate::DatasetRepo;
use crate::repo::HubEnv;

const FILES: &[(&str, &str)] = &[("large.jsonl", TEXT), ("small.txt", TEXT)];
const TEXT: &str = "0123456789";

fn fetch(env: &HubEnv, name: &str) -> Result<String> {
    let repo = DatasetRepo::open_with(env, NAME, None)?;
    let path = repo.fetch(name)?;
    repo.remember_revision();
    Ok(fs::read_to_string(path)?)
}

fn in_cache(hub: &FakeHub, path: &str) -> PathBuf {
    hub.cache.path().join("datasets--owner--name").join(path)
}

fn first_bytes(hub: &FakeHub) -> Vec<usize> {
    hub.state().downloads.drain(..).map(|(_, first)| first).collect()
}

#[test]
fn every_request_is_retried_after_a_transient_error() {
    let hub = FakeHub::with(FILES);
    hub.state().page = 1;
    for path in ["/revision/", "cursor=1", "/tree/", "/resolve/", "/storage/"] {
        hub.inject(path, 1, Fault::Status(429, "retry-after: 0"));
    }
    hub.inject("/revision/", 2, Fault::Status(503, "server: x"));
    hub.inject("cursor=1", 1, Fault::Disconnect(5));
    hub.inject("/storage/", 1, Fault::Status(403, "server: x"));
    assert_eq!(fetch(&hub.env(), "large.jsonl").unwrap(), TEXT);
    assert_eq!(hub.requests("/revision/").len(), 4);
}

#[test]
fn waiting_has_limits_and_ends_with_the_hubs_reason() {
    let hub = FakeHub::with(FILES);
    hub.inject("/revision/", 7, Fault::Status(503, "x-error-message: Down for repairs"));
    assert_refused(fetch(&hub.env(), "small.txt"), "\"Down for repairs\"; gave up after 7 tries");
    hub.inject("/revision/", 1, Fault::Status(429, "ratelimit: \"api\";r=0;t=3599"));
    assert_refused(fetch(&hub.env(), "small.txt"), "a wait of 3600 s");
    hub.inject("/resolve/", 1, Fault::Json(451, json!({"error": "Taken\u{1b}down"})));
    assert_refused(fetch(&hub.env(), "small.txt"), "\"Taken down\"");
}

#[test]
fn a_cached_listing_avoids_the_wait_and_missing_files_are_still_fetched() {
    let hub = FakeHub::with(FILES);
    fetch(&hub.env(), "small.txt").unwrap();
    hub.inject("/api/", ALWAYS, Fault::Status(429, "retry-after: 300"));
    assert_eq!(fetch(&hub.env(), "large.jsonl").unwrap(), TEXT);
    assert_eq!(hub.requests("/revision/").len(), 2);
}

#[test]
fn a_request_that_times_out_is_retried() {
    let hub = FakeHub::with(FILES);
    hub.inject("/tree/", 1, Fault::Silence);
    hub.inject("/storage/", 1, Fault::Stall(4));
    let env = HubEnv { timeout: Duration::from_secs(1), ..hub.env() };
    assert_eq!(fetch(&env, "large.jsonl").unwrap(), TEXT);
    assert_eq!(first_bytes(&hub).last(), Some(&4));
}

#[test]
fn all_pages_of_a_listing_are_read_and_the_token_stays_with_the_hub() {
    let hub = FakeHub::with(&[]);
    hub.state().files = (0..1200).map(|n| (format!("data/{n:04}.jsonl"), TEXT.into())).collect();
    let env = HubEnv { token: Some(TOKEN.into()), ..hub.env() };
    let listing = in_cache(&hub, &format!("listings/{}.json", "a".repeat(40)));
    fs::create_dir_all(listing.parent().unwrap()).unwrap();
    fs::write(listing, r#"["data/0000.jsonl"]"#).unwrap();
    assert_eq!(fetch(&env, "data/1199.jsonl").unwrap(), TEXT);
    for env in [env, hub.offline()] {
        assert_eq!(DatasetRepo::open_with(&env, NAME, None).unwrap().files().len(), 1200);
    }
    assert_eq!(hub.requests("/storage/").len(), 1);
    assert!(
        hub.requests("").iter().all(|sent| sent.headers.contains_key("authorization") != sent.is_to_storage)
    );
}

#[test]
fn a_listing_is_whole_or_refused() {
    let hub = FakeHub::with(FILES);
    hub.state().page = 0;
    assert_refused(fetch(&hub.env(), "small.txt"), "no last page");
    hub.state().page = 1;
    hub.inject("cursor=1", 1, Fault::Status(404, "server: x"));
    assert_refused(fetch(&hub.env(), "small.txt"), "404");
}

#[test]
fn a_mirror_without_trees_serves_small_repositories() {
    let hub = FakeHub::with(FILES);
    hub.inject("/tree/", ALWAYS, Fault::Status(404, "server: x"));
    hub.inject("/storage/", 1, Fault::WrongBytes);
    assert_eq!(fetch(&hub.env(), "large.jsonl").unwrap(), TEXT);
    assert_eq!(fetch(&hub.env(), "small.txt").unwrap(), TEXT);

    let hub = FakeHub::with(&[]);
    hub.state().files = (0..1200).map(|n| (n.to_string(), TEXT.into())).collect();
    hub.inject("/tree/", ALWAYS, Fault::Status(404, "server: x"));
    assert_refused(fetch(&hub.env(), "0"), "404");
}

#[test]
fn an_expired_token_blocks_only_what_needs_one() {
    let hub = FakeHub::with(FILES);
    let expired = HubEnv { token: Some("hf_old".into()), ..hub.env() };
    assert_eq!(fetch(&expired, "large.jsonl").unwrap(), TEXT);
    assert_eq!(hub.requests("").iter().filter(|sent| sent.headers.contains_key("authorization")).count(), 1);
    let private = DatasetRepo::open_with(&expired, "owner/private", None).map(drop);
    assert_refused(private, "\"The token <token> has expired\"; your token may have expired");
}

#[test]
fn a_download_with_the_wrong_hash_is_never_stored() {
    for (name, path) in [("large.jsonl", "/storage/"), ("small.txt", "/resolve/")] {
        let hub = FakeHub::with(FILES);
        hub.inject(path, 5, Fault::WrongBytes);
        assert_refused(fetch(&hub.env(), name), "do not match the hash");
        assert!(["blobs", "incomplete"].iter().all(|folder| names_in(&in_cache(&hub, folder)).is_empty()));
        assert_eq!(fetch(&hub.env(), name).unwrap(), TEXT);
    }
}

#[test]
fn a_later_run_resumes_a_partial_download_unless_it_is_corrupt() {
    for (is_corrupt, expected) in [(false, &[4][..]), (true, &[4, 0])] {
        let hub = FakeHub::with(FILES);
        hub.inject("/storage/", 1, Fault::Disconnect(4));
        hub.inject("/storage/", ALWAYS, Fault::Disconnect(0));
        assert_refused(fetch(&hub.env(), "large.jsonl"), "broke off");
        let parts = in_cache(&hub, "incomplete");
        if is_corrupt {
            fs::write(parts.join(&names_in(&parts)[0]), "oops").unwrap();
        }
        hub.recover();
        first_bytes(&hub);
        assert_eq!(fetch(&hub.env(), "large.jsonl").unwrap(), TEXT);
        assert_eq!((first_bytes(&hub), names_in(&parts)), (expected.to_vec(), vec![]));
    }
}

#[test]
fn a_server_may_ignore_a_range() {
    let hub = FakeHub::with(FILES);
    hub.inject("/storage/", 1, Fault::Disconnect(4));
    hub.inject("/storage/", 1, Fault::IgnoredRange);
    assert_eq!(fetch(&hub.env(), "large.jsonl").unwrap(), TEXT);
    assert_eq!(first_bytes(&hub), [0, 0]);
}

#[test]
fn a_damaged_blob_is_replaced_or_else_refused() {
    let hub = FakeHub::with(FILES);
    for (name, text) in FILES {
        let blob = in_cache(&hub, "blobs").join(etag(name, text.as_bytes()));
        fetch(&hub.env(), name).unwrap();
        fs::write(&blob, "01234012345678956789").unwrap();
        assert_refused(fetch(&hub.offline(), name), "does not match its hash: HF_HUB_OFFLINE");
        assert_eq!(fetch(&hub.env(), name).unwrap(), TEXT);

        // Nor does another commit get a link to it.
        fs::write(&blob, "01234").unwrap();
        hub.state().commit = etag("", name.as_bytes());
        assert_eq!(fetch(&hub.env(), name).unwrap(), TEXT);
    }
}

#[test]
fn a_password_in_the_endpoint_is_sent_and_not_shown() {
    let hub = FakeHub::with(FILES);
    let env = HubEnv { endpoint: hub.endpoint.replace("//", "//me:s3cret@") + "/", ..hub.env() };
    hub.state().page = 1;
    fetch(&env, "large.jsonl").unwrap();
    assert!(
        hub.requests("").iter().all(|sent| sent.headers.contains_key("authorization") != sent.is_to_storage)
    );
    hub.state().down = true;
    let error = format!("{:?}", fetch(&env, "small.txt").unwrap_err());
    assert!(error.contains("cannot reach") && !error.contains("s3cret"), "{error}");
}
