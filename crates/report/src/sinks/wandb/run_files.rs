//! The names and contents of the files on a run's Files tab.

use anyhow::Result;
use serde_json::json;

use super::delivery::Delivery;
use super::history::History;
use super::python_json::{self, Object};
use crate::journal::format_time;

pub(super) const METADATA: &str = "wandb-metadata.json";
pub(super) const CONFIG: &str = "config.yaml";
pub(super) const SUMMARY: &str = "wandb-summary.json";
pub(super) const CONSOLE: &str = "output.log";

pub(super) fn metadata(delivery: &Delivery) -> Result<String> {
    let (attempt, user) = (delivery.run.last_attempt(), delivery.settings.user()?);
    let machine = &attempt.start.sinks.machine;
    let mut metadata = json!({
        "os": machine.os, "host": machine.host, "program": machine.program, "args": machine.args,
        "startedAt": format_time(attempt.header.time, "%Y-%m-%dT%H:%M:%S%.6fZ"),
        "cpu_count": machine.cpu_count, "memory": {"total": machine.memory.to_string()},
        "shardtune": env!("CARGO_PKG_VERSION"),
    });
    for (key, text) in [("username", user.name), ("email", user.email)] {
        if let Some(text) = text {
            metadata[key] = text.into();
        }
    }
    Ok(format!("{metadata:#}"))
}

/// The config file is YAML, with one line of JSON for each key.
pub(super) fn config(config: &Object) -> String {
    config.iter().map(|(key, entry)| format!("{}: {}\n", json!(key), python_json::to_string(entry))).collect()
}

pub(super) fn summary(history: &History) -> String {
    python_json::object_to_string(&history.summary)
}
