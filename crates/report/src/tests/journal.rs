//! The journal's writer and readers.

use std::fs;

use serde_json::json;
use tempfile::tempdir;

use super::{log, record, samples, sinks, start, train};
use crate::journal::{HostInfo, JOURNAL_FILE, Record, Run, float, is_being_written};
use crate::{Event, Journal, SinkConfig, Start, Watch};

fn read(run: &Run) -> Vec<Record> {
    let mut records = run.records();
    std::iter::from_fn(|| records.next().unwrap()).collect()
}

#[test]
fn numbers_come_back_bit_for_bit_from_standard_json() {
    let dir = tempdir().unwrap();
    let values = [0.1 + 0.2, 5e-324, f64::MAX, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    record(dir.path(), start(SinkConfig::default()), 0, |journal| {
        journal.append(log(1, &values.map(|x| ("x", x))))
    });
    let Event::Log(entry) = &read(&Run::all(dir.path()).unwrap()[0])[1].event else {
        panic!("not a log entry")
    };
    assert_eq!(entry.metrics.iter().map(|(_, x)| x.to_bits()).collect::<Vec<_>>(), values.map(f64::to_bits));
    for line in fs::read_to_string(dir.path().join(JOURNAL_FILE)).unwrap().lines() {
        assert_eq!(serde_json::from_str::<serde_json::Value>(line).unwrap()["version"], 1);
    }
}

#[test]
fn samples_are_one_line_with_the_documented_keys() {
    let dir = tempdir().unwrap();
    let event = samples(3, &[("start", "log\n✓")]);
    record(dir.path(), Start::default(), 0, |journal| journal.append(event.clone()));
    let run = Run::newest(dir.path()).unwrap();
    assert_eq!(read(&run)[1].event, event);
    assert_eq!(run.attempts.len(), 1);
    let expected = concat!(
        r#"{"event":"samples","step":3,"epoch":0.5,"#,
        r#""samples":[{"prompt":"start","text":"log\n✓","tokens":[7,2],"ending":"end_token"}],"version":1,"#
    );
    assert!(fs::read_to_string(dir.path().join(JOURNAL_FILE)).unwrap().contains(expected));
}

#[test]
fn an_event_that_readers_would_skip_for_its_length_becomes_a_warning() {
    let dir = tempdir().unwrap();
    // JSON takes six bytes for each of these.
    let text = "\0".repeat(11 << 20);
    record(dir.path(), Start::default(), 0, |journal| journal.append(samples(3, &[("Why?", &text)])));
    let Event::Notice(notice) = &read(&Run::newest(dir.path()).unwrap())[1].event else {
        panic!("not a notice")
    };
    assert!(notice.text.contains("more than 64 MiB"), "{}", notice.text);
}

#[test]
fn a_journal_truncated_at_any_byte_opens_and_resumes() {
    let dir = tempdir().unwrap();
    let path = dir.path().join(JOURNAL_FILE);
    record(dir.path(), start(SinkConfig::default()), 0, |journal| journal.append(Event::info("naïve ✓")));
    let whole = fs::read(&path).unwrap();
    let ends: Vec<_> = (0..whole.len()).filter(|&i| whole[i] == b'\n').collect();
    for length in ends[0]..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        let kept = ends.iter().filter(|&&end| end <= length).count() as u64;
        assert_eq!(read(&Run::all(dir.path()).unwrap()[0]).len() as u64, kept);
        record(dir.path(), Start { resumed_from: Some(1), ..start(SinkConfig::default()) }, 0, |_| {});
        let [run] = &Run::all(dir.path()).unwrap()[..] else { panic!("a resume began another run") };
        assert!(read(run).iter().map(|record| record.header.seq).eq(0..kept + 2), "truncated at {length}");
    }
}

#[test]
fn a_follower_waits_for_the_rest_of_a_line() {
    let dir = tempdir().unwrap();
    let path = dir.path().join(JOURNAL_FILE);
    record(dir.path(), start(SinkConfig::default()), 0, |journal| train(journal, 1..=2));
    let (whole, run) = (fs::read(&path).unwrap(), Run::all(dir.path()).unwrap().remove(0));
    let (expected, mut follower, mut seen) = (read(&run), run.records(), Vec::new());
    for length in 0..=whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        seen.extend(follower.next().unwrap());
    }
    assert_eq!(seen, expected);
}

#[test]
fn a_bom_crlf_and_blank_lines_change_nothing() {
    let dir = tempdir().unwrap();
    record(dir.path(), start(SinkConfig::default()), 0, |journal| train(journal, 1..=2));
    let expected = read(&Run::all(dir.path()).unwrap()[0]);
    let text = fs::read_to_string(dir.path().join(JOURNAL_FILE)).unwrap();
    fs::write(
        dir.path().join(JOURNAL_FILE),
        format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n\r\n")),
    )
    .unwrap();
    assert_eq!(read(&Run::all(dir.path()).unwrap()[0]), expected);
}

#[test]
fn a_fresh_start_is_a_new_run_and_keeps_the_old() {
    let dir = tempdir().unwrap();
    for steps in [2, 3] {
        record(dir.path(), start(SinkConfig::default()), 0, |journal| train(journal, 1..=steps));
    }
    let runs = Run::all(dir.path()).unwrap();
    assert_eq!(runs.iter().map(|run| read(run).len()).collect::<Vec<_>>(), [6, 8]);
    assert_eq!(runs[1].last_attempt().header.seq, 0);
}

#[test]
fn a_second_job_cannot_open_the_journal() {
    let dir = tempdir().unwrap();
    let first = Journal::begin(dir.path(), Start::default()).unwrap();
    assert!(is_being_written(dir.path()));
    let refusal = Journal::begin(dir.path(), Start::default()).err().unwrap();
    assert!(refusal.to_string().contains("another job"), "{refusal}");
    drop(first);
    assert!(!is_being_written(dir.path()));
}

#[test]
fn a_full_disk_does_not_stop_training() {
    let dir = tempdir().unwrap();
    std::os::unix::fs::symlink("/dev/full", dir.path().join(JOURNAL_FILE)).unwrap();
    let mut journal = Journal::begin(dir.path(), Start::default()).expect("a write that fails is no error");
    train(&mut journal, 1..=3);
}

#[test]
fn the_sinks_keep_the_keys_and_order_of_version_1() {
    let recorded = |report_to| {
        let mut config =
            sinks(report_to, &[("WANDB_BASE_URL", "http://127.0.0.1:1"), ("WANDB_WATCH", "all")]).unwrap();
        config.machine = HostInfo::default();
        let text = serde_json::to_string(&config).unwrap();
        assert_eq!(serde_json::from_str::<SinkConfig>(&text).unwrap(), config);
        text
    };
    let machine = r#""machine":{"host":"","os":"","cpu_count":0,"memory":0,"program":"","args":[]}}"#;
    assert_eq!(recorded("none"), [r#"{"wandb":null,"tensorboard":false,"watch":null,"#, machine].concat());
    let all = [
        r#"{"wandb":{"base_url":"http://127.0.0.1:1","offline":false,"#,
        r#""address":{"entity":null,"project":null,"id":null},"resume":null,"name":null,"notes":null,"#,
        r#""tags":[],"group":null,"job_type":null,"log_model":"false","console":true},"tensorboard":true,"#,
        r#""trackio":{"project":"tuning","folder":"unused/trackio"},"#,
        r#""watch":{"gradients":true,"parameters":true},"#,
        machine,
    ];
    assert_eq!(recorded("trackio,all"), all.concat());
}

#[test]
fn tokens_are_masked() {
    let dir = tempdir().unwrap();
    let config = json!({"hub_token": "hf_secret", "max_grad_norm": float::to_json(f64::INFINITY)});
    record(dir.path(), Start { config: config.as_object().unwrap().clone(), ..Start::default() }, 0, |_| {});
    let text = fs::read_to_string(dir.path().join(JOURNAL_FILE)).unwrap();
    assert!(text.contains(r#"{"hub_token":"<HUB_TOKEN>","max_grad_norm":{"$float":"Infinity"}}"#), "{text}");
}

#[test]
fn a_missing_foreign_or_newer_journal_is_refused() {
    let dir = tempdir().unwrap();
    let refusal = || Run::all(dir.path()).unwrap_err().to_string();
    assert!(refusal().contains("has no events.jsonl"));
    for (text, words) in
        [("\0\0 nonsense\n", "no start event"), (r#"{"event":"start","version":2}"#, "version 2")]
    {
        fs::write(dir.path().join(JOURNAL_FILE), text).unwrap();
        assert!(refusal().contains(words), "{}", refusal());
    }
}

#[test]
fn histograms_come_at_the_first_logged_step_and_then_every_hundred_passes() {
    let watched = |logging_steps: u64, accumulation| {
        let mut steps = Vec::new();
        for step in (logging_steps..=300).step_by(logging_steps as usize) {
            if Watch::is_due(step, steps.last().copied(), logging_steps, accumulation) {
                steps.push(step);
            }
        }
        steps
    };
    assert_eq!(watched(10, 1), [10, 100, 200, 300]);
    assert_eq!(watched(30, 2), [30, 60, 120, 150, 210, 270, 300]);
    assert_eq!(watched(150, 1), [150, 300]);
}
