//! Reads JSON files, and the JSON lines of a journal or of a command's output.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

pub(crate) fn read_json(path: &Path) -> Result<Value> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display()))
}

/// Parses the lines of `text` that are JSON objects.
pub(crate) fn json_lines(text: &str) -> impl Iterator<Item = Value> {
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).filter(Value::is_object)
}

/// Returns the events of one `kind` in the journal of the output folder `out`.
pub(crate) fn journal_events(out: &Path, kind: &str) -> Result<Vec<Value>> {
    let path = out.join("events.jsonl");
    let journal = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(json_lines(&journal).filter(|event| event["event"] == kind).collect())
}
