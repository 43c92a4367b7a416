//! Sends a run to the server. The file stream and the uploads have a thread each, so that neither delays the other.

mod artifact_upload;
mod client;
mod file_stream;
mod file_upload;
mod remote_run;

use std::io::{BufWriter, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use self::artifact_upload::upload_artifact;
use self::client::Client;
use self::file_stream::FileStream;
use self::file_upload::{upload_file, upload_text};
use self::remote_run::RemoteRun;
use super::artifact::ArtifactCollector;
use super::delivery::Delivery;
use super::run_files;
use super::sync_state::SyncState;
use crate::sinks::context::Status;

/// The exit code waits this long for the uploads. If they are slow or stuck, the run's page should still show how
/// the run ended.
const UPLOAD_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// Sends all that the server lacks until the run ends, and returns the run's exit code.
///
/// Without `finish` the W&B run is left open, as it must be when `shardtune sync` runs beside the job.
pub(crate) fn send_online(delivery: &Delivery, finish: bool) -> Result<i32> {
    let Delivery { run, settings, ctx, .. } = *delivery;
    let client = Client::new(settings, ctx)?;
    let Some(remote) = RemoteRun::open(delivery, &client, finish && ctx.has_ended())? else { return Ok(0) };
    SyncState::save(run, remote.path(), false);
    ctx.send(Status::RowsDelivered(remote.delivered[0]));
    delivery.info(format!(
        "{} at {}/{}",
        remote.name,
        settings.app_url(&client.base_url),
        remote.page_path()
    ));

    let mut stream = FileStream::new(delivery, &client, &remote);
    thread::scope(|scope| {
        let (sender, uploads) = mpsc::channel();
        let (client, remote) = (&client, &remote);
        scope.spawn(move || sender.send(upload_all(delivery, client, remote, finish)));
        stream.follow()?;
        let exit_code = finish.then_some(stream.history.exit_code);
        let in_time = uploads.recv_timeout(UPLOAD_GRACE_PERIOD).ok();
        if !matches!(in_time, Some(Ok(_))) {
            stream.close(&[], exit_code)?;
        }
        let uploaded = in_time.or_else(|| uploads.recv().ok()).context("the uploads were interrupted")??;
        stream.close(&uploaded, exit_code)
    })?;
    SyncState::save(run, remote.path(), finish);
    Ok(stream.history.exit_code)
}

/// Uploads the run's files and artifacts as they appear, and returns the files' names.
fn upload_all(
    delivery: &Delivery,
    client: &Client,
    remote: &RemoteRun,
    finish: bool,
) -> Result<Vec<&'static str>> {
    let mut records = delivery.run.records();
    let mut history = remote.history(delivery);
    let mut artifacts = ArtifactCollector::new(delivery);
    let mut console = BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?);
    // `result` keeps the first error, so that one failure does not prevent the other uploads.
    let mut result = upload_text(client, remote, run_files::METADATA, &run_files::metadata(delivery)?);
    let mut ended = delivery.ctx.has_ended();
    loop {
        while let Some(record) = records.next()? {
            if let Some(checkpoint) = artifacts.observe(&record, &history) {
                result = result.and(upload_artifact(delivery, client, remote, &checkpoint));
            }
            history.feed(record).console.iter().try_for_each(|line| writeln!(console, "{line}"))?;
        }
        if ended {
            break;
        }
        ended = delivery.ctx.wait_for_end(Duration::from_secs(1));
    }
    if !finish {
        return result.map(|()| vec![run_files::METADATA]);
    }
    let mut names = vec![run_files::METADATA, run_files::CONFIG, run_files::SUMMARY];
    result = result.and(upload_text(client, remote, run_files::CONFIG, &run_files::config(&remote.config)));
    result = result.and(upload_text(client, remote, run_files::SUMMARY, &run_files::summary(&history)));
    if delivery.args.console {
        result = result.and(upload_file(client, remote, run_files::CONSOLE, &console.into_inner()?));
        names.push(run_files::CONSOLE);
    }
    if let Some(model) = artifacts.final_model(&history)? {
        result = result.and(upload_artifact(delivery, client, remote, &model));
    }
    result.map(|()| names)
}
