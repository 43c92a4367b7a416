//! The files on a run's Files tab.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use serde_json::json;

use super::client::{Client, Slot};
use super::place::Place;
use super::rows::{Object, Rows};
use super::{Job, dialect};
use crate::journal::format_time;

pub(super) const METADATA: &str = "wandb-metadata.json";
pub(super) const CONFIG: &str = "config.yaml";
pub(super) const SUMMARY: &str = "wandb-summary.json";
pub(super) const CONSOLE: &str = "output.log";

const CREATE: &str = "mutation CreateRunFiles($input: CreateRunFilesInput!) {
  createRunFiles(input: $input) { uploadHeaders files { name uploadUrl } } }";

pub(super) fn metadata(job: &Job) -> Result<String> {
    let (leg, user) = (job.run.last(), job.settings.user()?);
    let machine = &leg.start.sinks.machine;
    let mut metadata = json!({
        "os": machine.os, "host": machine.host, "program": machine.program, "args": machine.args,
        "startedAt": format_time(leg.stamp.time, "%Y-%m-%dT%H:%M:%S%.6fZ"),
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

/// YAML with one line of JSON for each key.
pub(super) fn config(config: &Object) -> String {
    config.iter().map(|(key, entry)| format!("{}: {}\n", json!(key), dialect::to_string(entry))).collect()
}

pub(super) fn summary(rows: &Rows) -> String {
    dialect::object_to_string(&rows.summary)
}

pub(super) fn upload_text(client: &Client, place: &Place, name: &str, text: &str) -> Result<()> {
    upload(client, place, name, text.len() as u64, || text.as_bytes())
}

pub(super) fn upload_file(client: &Client, place: &Place, name: &str, file: &File) -> Result<()> {
    let size = file.metadata()?.len();
    upload(client, place, name, size, || section(file, 0, size))
}

fn upload<R: Read>(
    client: &Client,
    place: &Place,
    name: &str,
    size: u64,
    open: impl Fn() -> R,
) -> Result<()> {
    let made =
        client.graphql(&format!("announcing {name}"), CREATE, place.input(json!({"files": [name]})))?;
    if let Some(slot) = Slot::new(&made["files"][0]["uploadUrl"], &made["uploadHeaders"]) {
        client.put(&format!("uploading {name}"), &slot, size, open)?;
    }
    Ok(())
}

/// `size` bytes of a file from `offset` on, read without moving the file's own position.
pub(super) fn section(file: &File, offset: u64, size: u64) -> impl Read {
    struct At<'a>(&'a File, u64);
    impl Read for At<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
        }
    }
    At(file, offset).take(size)
}
