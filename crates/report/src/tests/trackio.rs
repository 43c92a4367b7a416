//! What Trackio finds in its inbox. `cargo xtask interop trackio_inbox` has Trackio itself read it.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::tempdir;

use super::{finished, log, record, samples, sinks, start, train};
use crate::journal::Run;
use crate::sinks::sink::Sink;
use crate::sinks::trackio::Trackio;
use crate::{SinkConfig, Start};

/// The start of a run whose Trackio folder is `dir`.
fn start_in(dir: &Path) -> Start {
    start(sinks("trackio", &[("TRACKIO_DIR", dir.to_str().unwrap())]).unwrap())
}

/// Runs the sink, and returns the rows of each file in Trackio's order. Like Trackio, this empties the inbox.
fn delivered(dir: &Path) -> Vec<Vec<Value>> {
    Trackio.follow(&Run::all(dir).unwrap()[0], &finished()).unwrap();
    let mut paths: Vec<_> =
        fs::read_dir(dir.join("inbox")).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let texts: Vec<_> = paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    fs::remove_dir_all(dir.join("inbox")).unwrap();
    texts.iter().map(|text| text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()).collect()
}

#[test]
fn a_backlog_goes_in_bounded_files_and_a_restart_repeats_the_same_rows() {
    let dir = tempdir().unwrap();
    record(dir.path(), start_in(dir.path()), 0, |journal| train(journal, 1..=2001));
    let files = delivered(dir.path());
    assert_eq!(files.iter().map(Vec::len).collect::<Vec<_>>(), [1000, 1000, 1]);
    assert!(files.iter().flatten().map(|row| row["step"].as_u64().unwrap()).eq(1..=2001));
    assert_eq!(delivered(dir.path()), files);
}

#[test]
fn a_resumed_run_keeps_its_id_and_each_start_brings_its_config() {
    let dir = tempdir().unwrap();
    let moved = Start { original_run_id: Some("first".into()), ..start_in(dir.path()) };
    record(dir.path(), moved, 137, |journal| train(journal, 1..=2));
    let renamed = Start { resumed_from: Some(1), run_name: Some("later".into()), ..start_in(dir.path()) };
    record(dir.path(), renamed, 0, |journal| {
        journal.append(log(2, &[("eval_loss", f64::NAN), ("grad_norm", f64::INFINITY), ("train_loss", 1.0)]));
    });
    let rows = delivered(dir.path()).concat();
    let column = |pointer| rows.iter().map(|row| row.pointer(pointer)).collect::<Vec<_>>();
    assert_eq!(json!([column("/run"), column("/run_id")]), json!([vec!["first"; 3], vec!["first"; 3]]));
    assert_eq!(json!(column("/config/model~1num_parameters")), json!([7, null, 7]));
    assert_ne!(rows[1]["log_id"], rows[2]["log_id"]);
    let expected = json!({"eval/loss": "NaN", "train/grad_norm": "Infinity", "train/global_step": 2});
    assert_eq!(rows[2]["metrics"], expected);
}

#[test]
fn samples_are_a_table() {
    let dir = tempdir().unwrap();
    record(dir.path(), start_in(dir.path()), 0, |journal| journal.append(samples(3, &[("Why?", "So.")])));
    let rows = json!([{"step": 3, "prompt": "Why?", "completion": "So.", "ending": "end_token"}]);
    let row = &delivered(dir.path())[0][0];
    assert_eq!(row["metrics"]["samples"], json!({"_type": "trackio.table", "_value": rows}));
    assert_eq!(row["step"], 3);
}

#[test]
fn a_project_name_that_trackio_cannot_use_is_refused() {
    for project in ["", &"x".repeat(201), "registry-models"] {
        let configure = |sink: &str| SinkConfig::new(&[sink.into()], project, Path::new("unused"), &[]);
        assert!(configure("trackio").unwrap_err().to_string().contains("--project"));
        assert!(configure("tensorboard").is_ok());
    }
}
