//! Samples in the terminal's lines, on the page and in W&B.

use std::collections::HashSet;

use serde_json::{Value, json};
use tempfile::tempdir;

use super::page::page_data;
use super::server::{Handling, Server, embedded};
use super::{log, record, samples, start, train};
use crate::journal::Run;
use crate::sinks::wandb::count_rows;
use crate::text::EventFormatter;
use crate::{Event, Journal, SinkConfig, Start, WandbRunPath};

/// Trains `step`, and evaluates with one sample.
fn evaluate(journal: &mut Journal, step: u64, answer: &str) {
    train(journal, step..=step);
    journal.append(samples(step, &[("Why?", answer)]));
    journal.append(log(step, &[("eval_loss", 0.5)]));
}

#[test]
fn the_terminal_gets_a_few_short_lines_without_escapes() {
    let mut formatter = EventFormatter::default();
    formatter.format(&Event::Start(Box::new(start(SinkConfig::default()))));
    let long = "é".repeat(500);
    let answers =
        [("user:\n Hi\r", "\x1b]0;x\x07\u{9b}2J\nthere"), (&long, &long), ("", ""), ("a", "b"), ("c", "d")];
    let lines: Vec<_> = formatter.format(&samples(3, &answers)).into_iter().map(|line| line.text).collect();
    let shortened = format!(" 3/10  …{} → {}…", "é".repeat(36), "é".repeat(64));
    assert_eq!(
        lines,
        [" 3/10  user: Hi →  ]0;x  2J there", &shortened, " 3/10   → ", "and 2 more, in events.jsonl"]
    );
}

#[test]
fn the_page_has_each_step_once_and_keeps_markup_as_text() {
    let dir = tempdir().unwrap();
    let markup = "</script><img src=x>";
    record(dir.path(), Start::default(), 137, |journal| {
        (1..=3).for_each(|step| evaluate(journal, step, "first"));
    });
    record(dir.path(), Start { resumed_from: Some(2), ..Start::default() }, 0, |journal| {
        journal.append(samples(2, &[("Why?", "again")]));
        evaluate(journal, 3, markup);
    });
    let (page, data) = page_data(&[dir.path()]);
    let shown = |step, text| json!({"step": step, "samples": [["Why?", text, "end_token"]]});
    let evaluations = [shown(1, "first"), shown(2, "again"), shown(3, markup)];
    assert_eq!(data[0]["samples"], json!({"evaluations": evaluations, "caption": null}));
    assert!(!page.contains("<img") && !data[0]["notes"].to_string().contains("Why?"));
}

#[test]
fn the_page_of_a_long_run_has_evenly_spaced_samples_and_a_bounded_size() {
    let dir = tempdir().unwrap();
    let long = "x".repeat(1500);
    record(dir.path(), Start::default(), 0, |journal| {
        (0..100).for_each(|step| journal.append(samples(step, &[(long.as_str(), long.as_str()); 25])));
    });
    let (page, data) = page_data(&[dir.path()]);
    let shown = &data[0]["samples"];
    let steps = shown["evaluations"].as_array().unwrap().iter().map(|kept| kept["step"].as_u64().unwrap());
    assert!(steps.eq((0..100).step_by(8).chain([99])));
    assert_eq!(shown["caption"], "14 of 100 evaluations, the first 20 of 25 prompts; events.jsonl has all");
    assert!(page.len() < 700_000, "{}", page.len());
}

#[test]
fn a_table_joins_its_evaluations_row_and_is_uploaded_once() {
    let server = Server::start();
    let dir = server.recorded_run(&[("WANDB_RUN_ID", "mine")], |journal| {
        (1..=2).for_each(|step| evaluate(journal, step, "Because."));
    });
    server.state().script = [[Handling::Served, Handling::Dropped]; 20].concat().into();
    server.sync(&dir, &[]).unwrap();
    assert_eq!(server.column("_step"), [0, 1, 2, 3]);
    let tables = server.column("samples");
    assert_eq!(tables.iter().map(Value::is_object).collect::<Vec<_>>(), [false, true, false, true]);
    assert_eq!(embedded(&server.run()["wandb-summary.json"][0])["samples"], tables[3]);

    let uploads = std::mem::take(&mut server.state().uploads);
    let uploaded = |name: &str| serde_json::from_slice::<Value>(&uploads[name]).unwrap();
    let rows = json!([[2, "Why?", "Because.", "end_token"]]);
    let media = json!({"columns": ["step", "prompt", "completion", "ending"], "data": rows});
    assert_eq!(uploaded(tables[3]["path"].as_str().unwrap()), media);
    assert_eq!(uploaded("1/samples.table.json")["data"], rows);
    let artifact = server.state().artifacts[1].clone();
    let fields =
        ["artifactTypeName", "artifactCollectionName", "historyStep", "state"].map(|key| &artifact[key]);
    assert_eq!(json!(fields), json!(["run_table", "run-mine-samples", 3, "COMMITTED"]));
    let id = artifact["clientID"].as_str().unwrap();
    assert_eq!(tables[3]["artifact_path"], format!("wandb-client-artifact://{id}/samples.table.json"));

    // A resume runs step 2 again, with another result.
    record(dir.path(), Start { resumed_from: Some(1), ..server.start_event(&[]) }, 0, |journal| {
        evaluate(journal, 2, "Why not?");
    });
    server.sync(&dir, &[]).unwrap();
    assert_eq!(server.column("samples")[..4], tables);
    let state = server.state();
    assert_eq!(state.uploads.keys().filter(|name| name.ends_with(".table.json")).count(), 2);
    assert_eq!(state.artifacts.len(), 3);
}

#[test]
fn samples_without_an_evaluation_get_a_row_at_their_own_step() {
    let server = Server::start();
    let dir = server.recorded_run(&[], |journal| {
        for step in 1..=2 {
            train(journal, step..=step);
            journal.append(samples(step, &[("Why?", "Because.")]));
        }
    });
    server.sync(&dir, &[]).unwrap();
    assert_eq!(server.column("train/global_step"), [1, 1, 2, 2]);
    assert_eq!(
        server.column("samples").iter().map(Value::is_object).collect::<Vec<_>>(),
        [false, true, false, true]
    );
    assert_eq!(count_rows(&Run::newest(dir.path()).unwrap()).unwrap(), 4);
}

#[test]
fn a_copy_in_another_project_names_its_own_artifacts() {
    let server = Server::start();
    let dir = server.recorded_run(&[], |journal| evaluate(journal, 1, "Because."));
    for project in ["a", "b"] {
        server
            .sync_to(&dir, &WandbRunPath { project: Some(project.into()), ..WandbRunPath::default() })
            .unwrap();
    }
    let path = |run: &Value| embedded(&run["wandb-history.jsonl"][1])["samples"]["artifact_path"].to_string();
    assert_eq!(server.state().runs.values().map(path).collect::<HashSet<_>>().len(), 2);
}
