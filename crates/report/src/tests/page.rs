//! What the HTML page says of a run.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::tempdir;

use super::{log, record, start, train};
use crate::page::is_page;
use crate::text::EventFormatter;
use crate::{Event, Journal, Saved, SinkConfig, Skipped, Start, Step, write_page};

pub(super) fn page_data(dirs: &[&Path]) -> (String, Value) {
    let path = write_page(&dirs.iter().map(PathBuf::from).collect::<Vec<_>>(), None).unwrap();
    let page = fs::read_to_string(path).unwrap();
    let data = page.split_once(r#"id="data">"#).unwrap().1.split_once("</script>").unwrap().0;
    let data = serde_json::from_str(data).unwrap();
    (page, data)
}

/// Returns a figure and its caption. Each attempt is the step that it resumes from, and its events.
fn figure(name: &str, attempts: &[(Option<u64>, &[Event])]) -> String {
    let dir = tempdir().unwrap();
    for &(resumed_from, events) in attempts {
        record(dir.path(), Start { resumed_from, ..Start::default() }, 0, |journal| {
            events.iter().cloned().for_each(|event| journal.append(event));
        });
    }
    let (_, data) = page_data(&[dir.path()]);
    let figure = data[0]["figures"].as_array().unwrap().iter().find(|figure| figure[0] == name).unwrap();
    [&figure[1], &figure[2]].map(|text| text.as_str().unwrap_or("-")).join(": ")
}

/// Steps whose loss is their number. Those in `logged` get a log entry.
fn steps(range: RangeInclusive<u64>, logged: &[u64]) -> Vec<Event> {
    let mut events = Vec::new();
    for step in range {
        events.push(Event::Step(Step { step, loss: step as f64, ..Step::default() }));
        events.extend(logged.contains(&step).then(|| log(step, &[("loss", 0.0)])));
    }
    events
}

fn evaluated(range: RangeInclusive<u64>, loss: f64) -> Vec<Event> {
    [steps(range.clone(), &[]), vec![log(*range.end(), &[("eval_loss", loss)])]].concat()
}

fn export(step: u64, weights_step: Option<u64>) -> Vec<Event> {
    vec![Event::Saved(Saved { step, weights_step, ..Saved::default() })]
}

#[test]
fn the_loss_is_the_mean_of_one_logging_window_up_to_the_last_step() {
    for (last, logged, expected) in [
        (8, &[4, 8][..], "6.5000: mean of steps 5–8"),
        (9, &[4, 8], "7.5000: mean of steps 6–9"),
        (9, &[4, 8, 9], "7.5000: mean of steps 6–9"),
        (3, &[], "2.0000: mean of steps 1–3"),
        (4, &[1], "3.0000: mean of steps 2–4"),
        (2, &[1, 2], "2.0000: step 2"),
        (0, &[], "-: -"),
    ] {
        assert_eq!(figure("loss", &[(None, &steps(1..=last, logged))]), expected);
    }
}

#[test]
fn skipped_and_rolled_back_steps_are_left_out_of_the_loss() {
    let skipped = vec![Event::Skipped(Skipped { step: 2, loss: 2.0, grad_norm: f64::NAN })];
    let empty = vec![Event::warning("Step 3 was skipped: none of its rows has a target.")];
    let events = [steps(1..=2, &[]), skipped.clone(), steps(3..=3, &[]), empty, steps(4..=5, &[5])].concat();
    assert_eq!(figure("loss", &[(None, &events)]), "3.3333: mean of steps 1–5, less 2 skipped");
    assert_eq!(figure("loss", &[(None, &[steps(1..=2, &[1]), skipped].concat())]), "none: step 2 skipped");

    let (first, again) = (steps(1..=13, &[4, 8, 12]), steps(7..=8, &[8]));
    assert_eq!(figure("loss", &[(None, &first), (Some(6), &again)]), "6.5000: mean of steps 5–8");
    assert_eq!(figure("loss", &[(None, &first), (Some(4), &[])]), "2.5000: mean of steps 1–4");
    assert_eq!(figure("loss", &[(Some(6), &again)]), "7.5000: mean of steps 7–8");
}

#[test]
fn the_evaluation_is_that_of_the_exported_weights() {
    let trained = [evaluated(1..=2, 0.5), evaluated(3..=4, 0.75)].concat();
    let best = |metric: &str| {
        vec![Event::info(format!("The best model is that of checkpoint-9/checkpoint-2, with {metric}."))]
    };
    for (end, expected) in [
        (export(4, Some(2)), "0.5000: exported, step 2"),
        (export(4, Some(4)), "0.7500: exported, step 4"),
        (export(4, None), "0.7500: exported, step 4"),
        ([best("eval_mean_token_accuracy 0.9000"), export(4, None)].concat(), "0.5000: exported, step 2"),
        ([steps(5..=5, &[]), export(5, Some(5))].concat(), "none recorded: exported, step 5"),
        (steps(5..=5, &[]), "0.7500: step 4, not exported"),
    ] {
        assert_eq!(figure("eval loss", &[(None, &[trained.clone(), end].concat())]), expected);
    }

    let first = [trained, best("eval_loss 0.5000"), export(4, None)].concat();
    for (again, expected) in [
        ([evaluated(3..=4, 0.25), export(4, None)].concat(), "0.2500: exported, step 4"),
        ([steps(3..=4, &[]), export(4, None)].concat(), "none recorded: exported, step 4"),
        (steps(3..=3, &[]), "0.5000: step 2, not exported"),
    ] {
        assert_eq!(figure("eval loss", &[(None, &first), (Some(2), &again)]), expected);
    }
    let elsewhere = [evaluated(3..=4, 0.75), best("eval_loss 0.5000"), export(4, Some(2))].concat();
    assert_eq!(figure("eval loss", &[(Some(2), &elsewhere)]), "0.5000: exported, step 2");
}

#[test]
fn a_page_of_any_release_is_recognised_by_its_head() {
    let dir = tempdir().unwrap();
    let released = r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>shardtune report</title>"#;
    let path = dir.path().join("page.html");
    for (text, is_ours) in [(released, true), (&released.replace("shardtune", "my"), false), ("", false)] {
        fs::write(&path, text).unwrap();
        assert_eq!(is_page(&path), is_ours, "{text}");
    }
    assert!(!is_page(dir.path()) && !is_page(&dir.path().join("absent.html")));
}

#[test]
fn the_page_shows_a_resumed_run_beside_a_running_one() {
    let (resumed, running) = (tempdir().unwrap(), tempdir().unwrap());
    record(resumed.path(), start(SinkConfig::default()), 137, |journal| train(journal, 1..=3));
    record(resumed.path(), Start { resumed_from: Some(2), ..start(SinkConfig::default()) }, 0, |journal| {
        journal.append(Event::Skipped(Skipped { step: 3, loss: f64::NAN, grad_norm: 1.0 }));
        train(journal, 4..=4);
    });
    let _journal = Journal::begin(running.path(), Start::default()).unwrap();
    let (_, data) = page_data(&[resumed.path(), running.path()]);
    assert_eq!([&data[0]["state"], &data[1]["state"]], ["finished", "running"]);
    assert_eq!(
        data[0]["curves"]["loss"],
        json!([[1, 1.0, 1.0, 1.0], [2, 0.5, 0.5, 0.5], [4, 0.25, 0.25, 0.25]])
    );
    let labels: Vec<_> = data[0]["notes"].as_array().unwrap().iter().map(|note| &note[1]).collect();
    assert_eq!(labels, ["ended", "resumed", "warning"]);
}

#[test]
fn names_stay_text_in_the_page_and_the_terminal() {
    let dir = tempdir().unwrap();
    let name = "</script><!--<img src=x>\x1b[2J{data}";
    record(dir.path(), Start { run_name: Some(name.into()), ..Start::default() }, 0, |_| {});
    let (page, data) = page_data(&[dir.path()]);
    assert_eq!(data[0]["name"], name);
    assert!(!page.contains("<img") && !page.contains("innerHTML"));
    assert!(!EventFormatter::default().format(&Event::info(name))[0].text.contains('\x1b'));
}
