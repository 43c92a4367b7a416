//! Delivers a run to the server. Lines and uploads go side by side, so that neither holds up the other.

pub(super) mod artifact_upload;
pub(super) mod client;
pub(super) mod file_stream;
pub(super) mod remote_run;
pub(super) mod run_files;

use std::io::{BufWriter, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use self::client::Client;
use self::file_stream::FileStream;
use self::remote_run::RemoteRun;
use crate::sinks::context::Status;
use crate::sinks::wandb::artifact::ArtifactCollector;
use crate::sinks::wandb::delivery::Delivery;

/// How long the exit code is held back for uploads. If they are slow or stuck, the page should still show
/// how the run ended.
const UPLOADS_FIRST: Duration = Duration::from_secs(5);

/// Sends all that the server lacks, until the link says that the run is over, and returns its exit code.
/// Unless the run `will_end` by then, the W&B run is left open.
pub(crate) fn deliver(delivery: &Delivery, will_end: bool) -> Result<i32> {
    let client = Client::new(delivery.settings, delivery.ctx)?;
    let Some(remote) = RemoteRun::open(delivery, &client, will_end && delivery.ctx.has_ended())? else {
        return Ok(0);
    };
    delivery.save_state(remote.address(), false);
    delivery.ctx.send(Status::RowsDelivered(remote.delivered[0]));
    delivery.say(format!(
        "{} at {}/{}",
        remote.name,
        delivery.settings.app_url(&client.base_url),
        remote.page_path()
    ));

    let mut stream = FileStream::new(delivery, &client, &remote);
    thread::scope(|scope| {
        let (sender, uploads) = mpsc::channel();
        let (client, remote) = (&client, &remote);
        scope.spawn(move || sender.send(upload(delivery, client, remote, will_end)));
        stream.follow()?;
        let exit_code = will_end.then_some(stream.history.exit_code);
        let early = uploads.recv_timeout(UPLOADS_FIRST).ok();
        if !matches!(early, Some(Ok(_))) {
            stream.close(&[], exit_code)?;
        }
        let uploaded = early.or_else(|| uploads.recv().ok()).context("the uploads were cut short")??;
        stream.close(&uploaded, exit_code)
    })?;
    delivery.save_state(remote.address(), will_end);
    Ok(stream.history.exit_code)
}

/// Uploads the run's files and models as they come to exist, and returns the files' names.
fn upload(
    delivery: &Delivery,
    client: &Client,
    remote: &RemoteRun,
    will_end: bool,
) -> Result<Vec<&'static str>> {
    let (mut records, mut history, mut collector) =
        (delivery.run.records(), remote.history(delivery), ArtifactCollector::new(delivery));
    let mut console = BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?);
    // One failure must not keep the other uploads from being tried.
    let mut outcome =
        run_files::upload_text(client, remote, run_files::METADATA, &run_files::metadata(delivery)?);
    let mut ended = delivery.ctx.has_ended();
    loop {
        while let Some(record) = records.next()? {
            if let Some(checkpoint) = collector.observe(&record, &history) {
                outcome = outcome.and(artifact_upload::upload(delivery, client, remote, &checkpoint));
            }
            history.feed(record).console.iter().try_for_each(|line| writeln!(console, "{line}"))?;
        }
        if ended {
            break;
        }
        ended = delivery.ctx.wait_for_end(Duration::from_secs(1));
    }
    if !will_end {
        return outcome.map(|()| vec![run_files::METADATA]);
    }
    let mut names = vec![run_files::METADATA, run_files::CONFIG, run_files::SUMMARY];
    outcome = outcome.and(run_files::upload_text(
        client,
        remote,
        run_files::CONFIG,
        &run_files::config(&remote.config),
    ));
    outcome = outcome.and(run_files::upload_text(
        client,
        remote,
        run_files::SUMMARY,
        &run_files::summary(&history),
    ));
    if delivery.args.console {
        outcome =
            outcome.and(run_files::upload_file(client, remote, run_files::CONSOLE, &console.into_inner()?));
        names.push(run_files::CONSOLE);
    }
    if let Some(model) = collector.final_model(&history)? {
        outcome = outcome.and(artifact_upload::upload(delivery, client, remote, &model));
    }
    outcome.map(|()| names)
}
