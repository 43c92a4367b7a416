//! The files on a run's Files tab.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use serde_json::json;

use super::client::{Client, UploadUrl};
use super::remote_run::RemoteRun;
use crate::journal::format_time;
use crate::sinks::wandb::delivery::Delivery;
use crate::sinks::wandb::history::{History, Object};
use crate::sinks::wandb::python_json;

pub(in crate::sinks::wandb) const METADATA: &str = "wandb-metadata.json";
pub(in crate::sinks::wandb) const CONFIG: &str = "config.yaml";
pub(in crate::sinks::wandb) const SUMMARY: &str = "wandb-summary.json";
pub(in crate::sinks::wandb) const CONSOLE: &str = "output.log";

const CREATE: &str = "mutation CreateRunFiles($input: CreateRunFilesInput!) {
  createRunFiles(input: $input) { uploadHeaders files { name uploadUrl } } }";

pub(in crate::sinks::wandb) fn metadata(delivery: &Delivery) -> Result<String> {
    let (attempt, user) = (delivery.run.last(), delivery.settings.user()?);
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

/// YAML with one line of JSON for each key.
pub(in crate::sinks::wandb) fn config(config: &Object) -> String {
    config.iter().map(|(key, entry)| format!("{}: {}\n", json!(key), python_json::to_string(entry))).collect()
}

pub(in crate::sinks::wandb) fn summary(history: &History) -> String {
    python_json::object_to_string(&history.summary)
}

pub(in crate::sinks::wandb) fn upload_text(
    client: &Client,
    remote: &RemoteRun,
    name: &str,
    text: &str,
) -> Result<()> {
    upload(client, remote, name, text.len() as u64, || text.as_bytes())
}

pub(in crate::sinks::wandb) fn upload_file(
    client: &Client,
    remote: &RemoteRun,
    name: &str,
    file: &File,
) -> Result<()> {
    let size = file.metadata()?.len();
    upload(client, remote, name, size, || section(file, 0, size))
}

fn upload<R: Read>(
    client: &Client,
    remote: &RemoteRun,
    name: &str,
    size: u64,
    open: impl Fn() -> R,
) -> Result<()> {
    let made =
        client.graphql(&format!("announcing {name}"), CREATE, remote.input(json!({"files": [name]})))?;
    if let Some(destination) = UploadUrl::new(&made["files"][0]["uploadUrl"], &made["uploadHeaders"]) {
        client.put(&format!("uploading {name}"), &destination, size, open)?;
    }
    Ok(())
}

/// `size` bytes of a file from `offset` on, read without moving the file's own position.
pub(in crate::sinks::wandb) fn section(file: &File, offset: u64, size: u64) -> impl Read {
    struct At<'a>(&'a File, u64);
    impl Read for At<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
        }
    }
    At(file, offset).take(size)
}
