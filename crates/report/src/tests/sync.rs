//! `shardtune sync`, and with it all of online delivery, against the loopback server.

use std::fs;
use std::path::Path;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::page::page_data;
use super::server::{Handling, KEY, Server, embedded};
use super::{Env, finished, log, record, settings, sinks, start, train};
use crate::journal::{JOURNAL_FILE, Run};
use crate::process::sync::sync_with;
use crate::sinks::wandb::Delivery;
use crate::{Event, Histogram, Histograms, Journal, Saved, SinkConfig, Start, WandbRunPath};

impl Server {
    fn env<'a>(&'a self, more: Env<'a>) -> Vec<(&'a str, &'a str)> {
        [&[("WANDB_BASE_URL", self.url.as_str()), ("WANDB_API_KEY", KEY)], more].concat()
    }

    pub(super) fn start_event(&self, env: Env) -> Start {
        start(sinks("wandb", &self.env(env)).unwrap())
    }

    pub(super) fn recorded_run(&self, env: Env, body: impl FnOnce(&mut Journal)) -> TempDir {
        let dir = tempdir().unwrap();
        record(dir.path(), self.start_event(env), 0, body);
        dir
    }

    pub(super) fn sync_to(&self, dir: impl AsRef<Path>, path: &WandbRunPath) -> Result<()> {
        sync_with(dir.as_ref(), path, &settings(&self.env(&[]))?)
    }

    pub(super) fn sync(&self, dir: impl AsRef<Path>, env: Env) -> Result<()> {
        sync_with(dir.as_ref(), &WandbRunPath::default(), &settings(&self.env(env))?)
    }
}

/// Writes a weights file and a config file, and records that.
fn save(dir: &Path, journal: &mut Journal, checkpoint: Option<&str>, weights: &[u8]) {
    let folder = dir.join(checkpoint.unwrap_or_default());
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("model.safetensors"), weights).unwrap();
    fs::write(folder.join("config.json"), "{}").unwrap();
    let files = vec!["model.safetensors".into(), "config.json".into()];
    journal.append(Event::Saved(Saved {
        step: 2,
        epoch: 1.0,
        checkpoint: checkpoint.map(Into::into),
        files,
        ..Saved::default()
    }));
}

#[test]
fn a_run_arrives_under_transformers_names() {
    let server = Server::start();
    let name = "a \"name\" } mutation {\r\nX: y";
    let dir = server.recorded_run(
        &[("WANDB_NAME", name), ("WANDB_TAGS", "a, <b>"), ("WANDB_PROJECT", "my project")],
        |journal| {
            train(journal, 1..=2);
            journal.append(log(2, &[("eval_loss", 0.75), ("epoch", 1.0)]));
            journal.append(log(2, &[("train_runtime", 3.0), ("train_loss", 0.6), ("epoch", 1.0)]));
        },
    );
    server.sync(&dir, &[]).unwrap();
    assert_eq!(server.column("_step"), [0, 1, 2, 3]);
    assert_eq!(server.column("train/global_step"), [1, 2, 2, 2]);
    assert_eq!(json!(server.column("train/loss")), json!([1.0, 0.5, null, null]));
    assert_eq!(json!(server.column("eval/loss")), json!([null, null, 0.75, null]));
    let run = server.run();
    assert!(!run["wandb-history.jsonl"].to_string().contains("train_loss"));
    let summary = embedded(&run["wandb-summary.json"][0]);
    assert_eq!(
        json!([summary["train_loss"], summary["train/loss"], summary["eval/loss"]]),
        json!([0.6, 0.5, 0.75])
    );
    assert_eq!(json!([run["displayName"], run["tags"], run["exitcode"]]), json!([name, ["a", "<b>"], 0]));
    assert_eq!(embedded(&run["config"])["model/num_parameters"]["value"], 7);
    let state = server.state();
    assert!(state.uploads.keys().eq([
        "config.yaml",
        "output.log",
        "wandb-metadata.json",
        "wandb-summary.json"
    ]));
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("api:{KEY}")));
    for (path, authorization, _) in &state.requests {
        assert_eq!(authorization.as_ref(), (!path.starts_with("/upload")).then_some(&basic), "{path}");
    }
}

#[test]
fn a_run_that_stops_early_is_finished() {
    let server = Server::start();
    let dir = server.recorded_run(&[], |journal| {
        train(journal, 1..=4);
        journal.append(log(4, &[("train_runtime", 3.0), ("train_loss", 0.6)]));
    });
    server.sync(&dir, &[]).unwrap();
    let run = server.run();
    let last_line = run["output.log"].as_array().unwrap().last().unwrap().as_str().unwrap();
    assert!(last_line.ends_with("trained  to step 4 in 3.0s, mean loss 0.6000"), "{last_line}");
    assert_eq!(run["exitcode"], 0);
    let (_, page) = page_data(&[dir.path()]);
    assert_eq!([&page[0]["state"], &page[0]["figures"][0][1]], ["finished", "4/10"]);
}

#[test]
fn histograms_and_non_finite_numbers_are_in_wandbs_own_forms() {
    let server = Server::start();
    let tensor = |name: &str, min, max, counts: &[u64]| Histogram {
        name: name.into(),
        min,
        max,
        counts: counts.into(),
    };
    let tensors = vec![
        tensor("a", -1.0, 1.0, &[3, 4]),
        tensor("flat", 1.0, 1.0, &[0, 5]),
        tensor("none", f64::INFINITY, 0.0, &[0, 0]),
    ];
    let dir = server.recorded_run(&[], |journal| {
        journal.append(Event::Histograms(Histograms { step: 1, tensors }));
        journal.append(log(1, &[("loss", f64::NAN), ("grad_norm", f64::INFINITY)]));
    });
    for _ in 0..2 {
        server.sync(&dir, &[]).unwrap();
    }
    let run = server.run();
    let row = run["wandb-history.jsonl"][0].as_str().unwrap();
    assert!(row.starts_with(r#"{"train/loss":NaN,"train/grad_norm":Infinity,"#), "{row}");
    let a = r#""a":{"_type":"histogram","values":[3,4],"bins":[-1.0,0.0,1.0]}"#;
    assert!(
        row.ends_with(&format!(r#"{a},"flat":{{"_type":"histogram","values":[5],"bins":[0.5,1.5]}}}}"#)),
        "{row}"
    );
}

#[test]
fn everything_arrives_once_despite_random_request_failures() {
    use Handling::{Dropped, Garbage, Hung, Served, Status};
    for seed in 0..12 {
        let (server, dir, mut random) = (Server::start(), tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        record(dir.path(), server.start_event(&[("WANDB_LOG_MODEL", "end")]), 3, |journal| {
            train(journal, 1..=5);
            save(dir.path(), journal, None, b"weights");
        });
        let script =
            [Served, Served, Served, Served, Served, Dropped, Garbage, Status(500), Status(429), Status(401)];
        let later = (0..40).map(|_| random.choice(script).unwrap());
        server.state().script = (seed == 0).then_some(Hung).into_iter().chain(later).collect();
        while let Err(error) = server.sync(&dir, &[("WANDB_HTTP_TIMEOUT", "1")]) {
            assert!(error.to_string().contains("401") && !error.to_string().contains(KEY), "{error}");
        }
        assert_eq!(server.column("train/global_step"), [1, 2, 3, 4, 5], "seed {seed}");
        assert_eq!(server.run()["exitcode"], 3);
        let state = server.state();
        assert_eq!(
            state.artifacts.iter().map(|artifact| &artifact["state"]).collect::<Vec<_>>(),
            ["COMMITTED"]
        );
        assert_eq!((&state.uploads["0/model.safetensors"][..], state.uploads.len()), (&b"weights"[..], 6));
    }
}

#[test]
fn a_backlog_goes_in_bounded_posts_and_is_finished_from_the_bare_journal() {
    let server = Server::start();
    let dir = server.recorded_run(&[("WANDB_PROJECT", "first")], |journal| train(journal, 1..=6500));
    server.sync(&dir, &[]).unwrap();
    let whole = server.run();
    let largest = server.state().requests.iter().map(|request| request.2).max().unwrap();
    assert!((1 << 20..3 << 19).contains(&largest), "{largest}");

    for run in server.state().runs.values_mut() {
        run["wandb-history.jsonl"].as_array_mut().unwrap().truncate(1234);
        run["output.log"].as_array_mut().unwrap().truncate(77);
    }
    let elsewhere = tempdir().unwrap();
    fs::copy(dir.path().join(JOURNAL_FILE), elsewhere.path().join(JOURNAL_FILE)).unwrap();
    server.sync(&elsewhere, &[("WANDB_PROJECT", "second")]).unwrap();
    assert!(server.run() == whole);
}

#[test]
fn a_run_made_with_no_sink_is_sent_and_stays_where_it_went() {
    let (server, dir) = (Server::start(), tempdir().unwrap());
    let mut journal = Journal::begin(dir.path(), start(SinkConfig::default())).unwrap();
    train(&mut journal, 1..=2);
    server.sync(&dir, &[("WANDB_PROJECT", "first")]).unwrap();
    assert_eq!(server.run()["exitcode"], Value::Null, "a running job is left open");
    train(&mut journal, 3..=3);
    drop(journal);
    server.sync(&dir, &[("WANDB_PROJECT", "second")]).unwrap();
    assert_eq!(server.column("_step"), [0, 1, 2]);
    assert_eq!(server.run()["exitcode"], 1, "a job that left no end has failed");
}

#[test]
fn a_resume_continues_the_same_run() {
    let server = Server::start();
    let dir = server.recorded_run(
        &[("WANDB_PROJECT", "p"), ("WANDB_RUN_ID", "mine"), ("WANDB_RESUME", "never")],
        |journal| train(journal, 1..=3),
    );
    server.sync(&dir, &[]).unwrap();
    record(dir.path(), Start { resumed_from: Some(2), ..server.start_event(&[]) }, 0, |journal| {
        train(journal, 3..=4)
    });
    server.sync(&dir, &[]).unwrap();
    assert_eq!(server.column("train/global_step"), [1, 2, 3, 3, 4]);
    assert_eq!(server.column("_step"), [0, 1, 2, 3, 4]);

    // Earlier releases wrote these keys, and later ones must read them.
    let id = Run::newest(dir.path()).unwrap().id().to_owned();
    let state = fs::read_to_string(dir.path().join(format!("wandb-state/{id}.json"))).unwrap();
    assert_eq!(state, r#"{"address":{"entity":"team","project":"p","id":"mine"},"legs":2,"complete":true}"#);
    let segment = json!({"run": id, "at": [0, 0, 0], "from": [0, 0, 0], "step": 0, "runtime": 0.0});
    assert_eq!(embedded(&server.run()["config"])["_shardtune"]["value"], json!([segment]));
}

#[test]
fn jobs_that_share_a_run_id_take_turns_in_any_order() {
    let server = Server::start();
    let env = |resume| [("WANDB_RUN_ID", "shared"), ("WANDB_RESUME", resume)];
    let second = server.recorded_run(&env("must"), |journal| train(journal, 11..=12));
    assert!(server.sync(&second, &[]).unwrap_err().to_string().contains("WANDB_RESUME=must"));
    assert!(server.state().runs.is_empty());

    let first = tempdir().unwrap();
    let mut journal = Journal::begin(first.path(), server.start_event(&env("never"))).unwrap();
    train(&mut journal, 1..=2);
    server.sync(&first, &[]).unwrap();
    train(&mut journal, 3..=3);
    drop(journal);
    for dir in [&second, &first, &second, &first] {
        server.sync(dir, &[]).unwrap();
    }
    assert_eq!(server.column("train/global_step"), [1, 2, 11, 12, 3]);
    assert_eq!(server.column("_step"), [0, 1, 2, 3, 4]);
    let third = server.recorded_run(&env("never"), |_| {});
    assert!(server.sync(&third, &[]).unwrap_err().to_string().contains("WANDB_RESUME=never"));
}

#[test]
fn an_earlier_run_in_the_folder_is_sent_only_if_it_was_meant_to_be() {
    let server = Server::start();
    let dir = server.recorded_run(&[], |journal| train(journal, 1..=2));
    for start in [start(SinkConfig::default()), server.start_event(&[])] {
        record(dir.path(), start, 0, |journal| train(journal, 1..=2));
    }
    server.sync(&dir, &[]).unwrap();
    assert_eq!(server.state().runs.len(), 2);
}

#[test]
fn a_pruned_checkpoint_is_still_uploaded_and_a_large_file_goes_in_parts() {
    let (server, dir) = (Server::start(), tempdir().unwrap());
    let large: Vec<u8> = (0..3500).map(|i| (i % 251) as u8).collect();
    let start =
        Start { run_name: Some("a b/c".into()), ..server.start_event(&[("WANDB_LOG_MODEL", "checkpoint")]) };
    record(dir.path(), start, 0, |journal| {
        save(dir.path(), journal, Some("checkpoint-2"), b"early");
        fs::remove_dir_all(dir.path().join("checkpoint-2")).unwrap();
        save(dir.path(), journal, None, &large);
    });
    for _ in 0..2 {
        server.sync(&dir, &[]).unwrap();
    }
    let state = server.state();
    let aliases = |i: usize| {
        json!(
            state.artifacts[i]["aliases"].as_array().unwrap().iter().map(|a| &a["alias"]).collect::<Vec<_>>()
        )
    };
    assert_eq!(aliases(0), json!(["epoch_1.0", "checkpoint_global_step_2", "latest"]));
    assert_eq!((aliases(1), state.artifacts.len()), (json!(["final_model", "latest"]), 2));
    assert_eq!(state.artifacts[1]["artifactCollectionName"], "model-a-b-c");
    assert_eq!(state.uploads["0/model.safetensors"], b"early");
    assert_eq!(
        [1, 2, 3, 4].map(|part| &state.uploads[&format!("1/model.safetensors/{part}")][..]).concat(),
        large
    );
    assert_eq!(fs::read_dir(dir.path().join("wandb-state")).unwrap().count(), 1, "only the sync state stays");
}

#[test]
fn weights_are_uploaded_only_on_request_and_only_from_the_output_folder() {
    let (server, dir) = (Server::start(), tempdir().unwrap());
    record(dir.path(), server.start_event(&[]), 0, |journal| save(dir.path(), journal, None, b"weights"));
    server.sync(&dir, &[]).unwrap();
    let private = dir.path().join("config.json");
    for name in [private.clone(), "link".into()] {
        let saved = Saved { files: vec![name], ..Saved::default() };
        let other =
            server.recorded_run(&[("WANDB_LOG_MODEL", "end")], |journal| journal.append(Event::Saved(saved)));
        std::os::unix::fs::symlink(&private, other.path().join("link")).unwrap();
        assert!(server.sync(&other, &[]).unwrap_err().to_string().contains("is not a file inside"));
    }
    assert!(server.state().artifacts.is_empty());
}

#[test]
fn credentials_come_from_netrc_or_an_identity_token() {
    let server = Server::start();
    let dir = server.recorded_run(&[], |_| {});
    let (home, token) = (dir.path().to_str().unwrap(), dir.path().join("jwt"));
    let keyless =
        [("WANDB_API_KEY", ""), ("HOME", home), ("WANDB_IDENTITY_TOKEN_FILE", token.to_str().unwrap())];
    assert!(server.sync(&dir, &keyless[..2]).unwrap_err().to_string().contains("no API key"));
    fs::write(dir.path().join(".netrc"), "machine x secret").unwrap();
    assert!(!server.sync(&dir, &keyless[..2]).unwrap_err().to_string().contains("secret"));
    assert!(server.state().requests.is_empty());

    let host = server.url.trim_start_matches("http://");
    let netrc = format!(
        "\u{feff}machine 127.0.0.1 password other\r\nmachine {host}\r\n login user\r\n password mine\r\n"
    );
    fs::write(dir.path().join(".netrc"), netrc).unwrap();
    fs::write(&token, "a.b.c\n").unwrap();
    for (env, header) in [
        (&keyless[..2], format!("Basic {}", BASE64_STANDARD.encode("api:mine"))),
        (&keyless, "Bearer exchanged".into()),
    ] {
        server.sync(&dir, env).unwrap();
        assert_eq!(server.state().requests.last().unwrap().1, Some(header));
    }
}

#[test]
fn a_journal_cannot_redirect_the_api_key() {
    let server = Server::start();
    let dir = server.recorded_run(&[], |_| {});
    let (run, settings) = (Run::newest(dir.path()).unwrap(), settings(&[]).unwrap());
    let refusal = Delivery::new(&run, &settings, &WandbRunPath::default(), &finished()).err().unwrap();
    assert!(refusal.to_string().contains(&format!("set WANDB_BASE_URL={}", server.url)), "{refusal}");
}

#[test]
fn a_settings_file_in_the_output_folder_cannot_redirect_the_api_key() {
    let (mine, planted) = (Server::start(), Server::start());
    let dir = mine.recorded_run(&[], |_| {});
    let root = dir.path().to_str().unwrap();
    for (folder, server) in [(".config/wandb", &mine), ("wandb", &planted)] {
        let folder = dir.path().join(folder);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("settings"), format!("[default]\nbase_url = {}", server.url)).unwrap();
    }
    mine.sync(&dir, &[("WANDB_BASE_URL", ""), ("WANDB_DIR", root), ("HOME", root)]).unwrap();
    assert_eq!((mine.state().runs.len(), planted.state().requests.len()), (1, 0));
}

#[test]
fn a_resume_stays_in_its_sweep_and_a_copy_elsewhere_does_not() {
    let server = Server::start();
    let agent = [("WANDB_SWEEP_ID", "abc"), ("WANDB_PROJECT", "tuning"), ("WANDB_RUN_ID", "trial")];
    let dir = server.recorded_run(&agent, |journal| train(journal, 1..=2));
    let resume = Start { resumed_from: Some(2), ..server.start_event(&[]) };
    record(dir.path(), resume, 0, |journal| train(journal, 3..=3));
    server.sync(&dir, &[]).unwrap();
    assert_eq!(server.run()["sweep"], "abc");

    let elsewhere = WandbRunPath { project: Some("other".into()), ..WandbRunPath::default() };
    server.sync_to(&dir, &elsewhere).unwrap();
    server.sync(&dir, &[]).unwrap();
    assert!(server.state().runs["other/trial"]["sweep"].is_null());
}
