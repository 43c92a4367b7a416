//! What the terminal shows of a run, and the HTML page that `shardtune report` writes.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::common::Sandbox;

#[test]
fn the_terminal_and_the_page_show_the_run() {
    let sandbox = Sandbox::new();
    let printed = sandbox.sft("llama", "--max_steps 2 --logging_steps 1 --run_name first").succeeds().stdout;
    let labels: Vec<_> = printed.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert!(labels.starts_with(&["model", "ranks", "data", "steps"]), "{printed}");
    assert!(
        printed.contains("2/2") && printed.contains("tok/s") && !printed.contains(['\r', '\x1b']),
        "{printed}"
    );
    sandbox.shardtune("report out").succeeds();
    assert!(fs::read_to_string(sandbox.path("out/report.html")).unwrap().contains(r#""name":"first""#));
    sandbox.shardtune("report nowhere").run().failed(1, "has no events.jsonl");
}

#[test]
fn no_secret_flag_reaches_the_journal_and_no_page_goes_through_a_link() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 1 --env KEY=s3cret --commands=s3cret --hub-token s3cret").succeeds();
    let journal = String::from_utf8(sandbox.bytes("out/events.jsonl")).unwrap();
    assert!(journal.contains("--hub-token") && !journal.contains("s3cret"));

    symlink("../mine", sandbox.path("out/report.html")).unwrap();
    sandbox.shardtune("report out").run().failed(1, "is a link");
    assert!(!sandbox.path("mine").exists());
}

/// Returns the name, value and caption of a headline figure on the page of `out`.
fn figure(sandbox: &Sandbox, name: &str) -> Value {
    sandbox.shardtune("report out").succeeds();
    let page = fs::read_to_string(sandbox.path("out/report.html")).unwrap();
    let data = page.split_once(r#"id="data">"#).unwrap().1.split_once("</script>").unwrap().0;
    let runs: Value = serde_json::from_str(data).unwrap();
    runs[0]["figures"].as_array().unwrap().iter().find(|figure| figure[0] == name).unwrap().clone()
}

/// Returns a logged metric, formatted as the page writes it.
fn logged(sandbox: &Sandbox, step: u64, key: &str) -> String {
    let logs = sandbox.events_of("out", "log");
    let value = logs.iter().filter(|log| log["step"] == step).find_map(|log| log["metrics"][key].as_f64());
    format!("{:.4}", value.unwrap())
}

#[test]
fn the_page_shows_the_mean_loss_of_the_last_logging_window() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 6 --logging_steps 3 --per_device_train_batch_size 2").succeeds();
    assert_eq!(figure(&sandbox, "loss"), json!(["loss", logged(&sandbox, 6, "loss"), "mean of steps 4–6"]));
}

#[test]
fn the_page_shows_the_evaluation_of_the_exported_weights() {
    let sandbox = Sandbox::new();
    let flags = "--max_steps 4 --learning_rate 1e-3 --test_split_size 2 --eval_strategy steps --eval_steps 2 \
                 --load_best_model_at_end --metric_for_best_model perplexity --greater_is_better";
    sandbox.sft("llama", flags).succeeds();
    let expected = json!(["eval loss", logged(&sandbox, 2, "eval_loss"), "exported, step 2"]);
    assert_eq!(figure(&sandbox, "eval loss"), expected);

    let mut events = sandbox.events("out");
    events.iter_mut().for_each(|event| drop(event.as_object_mut().unwrap().remove("weights_step")));
    sandbox.write("out/events.jsonl", events.iter().map(|event| format!("{event}\n")).collect::<String>());
    assert_eq!(figure(&sandbox, "eval loss"), expected, "a journal without weights_step");
}

#[test]
fn the_page_does_not_replace_a_users_file() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 1").succeeds();
    sandbox.write("out/report.html", "mine");
    sandbox.shardtune("report out").run().failed(1, "give --output");
    sandbox.shardtune("report out --output out/report.html").run().failed(1, "is not a page");
    assert_eq!(sandbox.bytes("out/report.html"), b"mine");

    sandbox.write("out/report.html", "");
    sandbox.shardtune("report out --output out/report.html").succeeds();
    sandbox.shardtune("report out").succeeds();
}

#[test]
fn the_page_replaces_no_journal_under_any_name() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 1").succeeds();
    let journal = sandbox.bytes("out/events.jsonl");
    symlink("out/events.jsonl", sandbox.path("soft.html")).unwrap();
    fs::hard_link(sandbox.path("out/events.jsonl"), sandbox.path("hard.html")).unwrap();
    sandbox.write("kept.jsonl", &journal);
    for name in ["out/events.jsonl", "soft.html", "hard.html", "kept.jsonl"] {
        sandbox.shardtune("report out --output").words(name).run().failed(1, "give --output another name");
        assert!(sandbox.bytes(name) == journal, "{name}");
    }
    symlink("events.jsonl", sandbox.path("broken.html")).unwrap();
    sandbox.shardtune("report out --output broken.html").run().failed(1, "is a broken link");
}

#[test]
fn a_new_page_takes_the_old_ones_place_in_one_step() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 1").succeeds();
    sandbox.shardtune("report out").succeeds();
    let old = [sandbox.bytes("out/report.html"), b"<!-- old -->".into()].concat();
    sandbox.write("site/page.html", &old);
    symlink("site/page.html", sandbox.path("link.html")).unwrap();
    let reader = fs::File::open(sandbox.path("site/page.html")).unwrap();
    sandbox.shardtune("report out --output link.html").succeeds();
    assert!(std::io::read_to_string(reader).unwrap().as_bytes() == old, "the page was written in place");
    assert!(sandbox.bytes("site/page.html") == sandbox.bytes("out/report.html"));
    assert_eq!(sandbox.names("site"), ["page.html"]);
}
