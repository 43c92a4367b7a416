//! Uploads the files of a run's Files tab.

use std::fs::File;
use std::io::Read;

use anyhow::Result;
use serde_json::json;

use super::client::{Client, UploadUrl};
use super::remote_run::RemoteRun;
use crate::sinks::wandb::readers::section;

const CREATE_FILES: &str = "mutation CreateRunFiles($input: CreateRunFilesInput!) {
  createRunFiles(input: $input) { uploadHeaders files { name uploadUrl } } }";

pub(super) fn upload_text(client: &Client, remote: &RemoteRun, name: &str, text: &str) -> Result<()> {
    upload(client, remote, name, text.len() as u64, || text.as_bytes())
}

pub(super) fn upload_file(client: &Client, remote: &RemoteRun, name: &str, file: &File) -> Result<()> {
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
    let variables = remote.variables(json!({"files": [name]}));
    let created = client.graphql(&format!("announcing {name}"), CREATE_FILES, variables)?;
    if let Some(destination) = UploadUrl::new(&created["files"][0]["uploadUrl"], &created["uploadHeaders"]) {
        client.put(&format!("uploading {name}"), &destination, size, open)?;
    }
    Ok(())
}
