//! What a run uploads, and when: its files, its tables of samples and its models.

use std::collections::BTreeSet;
use std::io::{BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::artifact_upload::ArtifactUpload;
use super::client::Client;
use super::file_upload::{upload_file, upload_text};
use super::remote_run::RemoteRun;
use crate::sinks::wandb::delivery::Delivery;
use crate::sinks::wandb::model_artifact::{ModelArtifact, ModelCollector};
use crate::sinks::wandb::run_files;
use crate::sinks::wandb::table::Table;

/// Uploads everything as it appears, and returns the names of the run's files.
///
/// Without `finish`, it leaves out what only the end of the run decides.
pub(super) fn upload_all(
    delivery: &Delivery,
    client: &Client,
    remote: &RemoteRun,
    finish: bool,
) -> Result<Vec<String>> {
    let mut records = delivery.run.records();
    let mut history = remote.history(delivery);
    let mut models = ModelCollector::new(delivery);
    let mut console = BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?);
    let mut names = BTreeSet::from([run_files::METADATA.to_owned()]);
    // Only the first error is returned, but it does not prevent the other uploads.
    let mut outcomes =
        vec![upload_text(client, remote, run_files::METADATA, &run_files::metadata(delivery)?)];
    delivery.ctx.poll(Duration::from_secs(1), || {
        while let Some(record) = records.next()? {
            if let Some(checkpoint) = models.observe(&record, &history) {
                outcomes.push(upload_model(client, remote, &checkpoint));
            }
            let update = history.feed(record);
            if let Some(table) = update.table {
                outcomes.push(upload_table(client, remote, &table));
                names.insert(table.media_path);
            }
            update.console.iter().try_for_each(|line| writeln!(console, "{line}"))?;
        }
        Ok(())
    })?;
    if finish {
        for (name, text) in [
            (run_files::CONFIG, run_files::config(&remote.config)),
            (run_files::SUMMARY, run_files::summary(&history)),
        ] {
            outcomes.push(upload_text(client, remote, name, &text));
            names.insert(name.into());
        }
        if delivery.args.console {
            outcomes.push(upload_file(client, remote, run_files::CONSOLE, &console.into_inner()?));
            names.insert(run_files::CONSOLE.into());
        }
        if let Some(model) = models.final_model(&history)? {
            let uploaded = upload_model(client, remote, &model);
            if uploaded.is_ok() {
                delivery.info(format!("the model is the artifact {}:final_model", model.collection));
            }
            outcomes.push(uploaded);
        }
    }
    outcomes.into_iter().collect::<Result<()>>()?;
    Ok(names.into_iter().collect())
}

fn upload_model(client: &Client, remote: &RemoteRun, model: &ModelArtifact) -> Result<()> {
    if let Some(upload) = ArtifactUpload::begin(client, remote, &model.read(client.ctx)?)? {
        upload.finish()?;
    }
    model.remove_staged_files();
    Ok(())
}

/// The artifact is committed last, so one request tells a later reporter that the whole table has arrived.
fn upload_table(client: &Client, remote: &RemoteRun, table: &Table) -> Result<()> {
    let file = NamedTempFile::new().context("cannot make a temporary file")?;
    let artifact = table.write_artifact(file.path(), client.ctx)?;
    // The artifact holds the file open, so a reporter that is killed leaves nothing behind.
    drop(file);
    if let Some(upload) = ArtifactUpload::begin(client, remote, &artifact)? {
        upload_text(client, remote, &table.media_path, &table.media_text)?;
        upload.finish()?;
    }
    Ok(())
}
