//! Delivers a run to the server. Lines and uploads go side by side, so that neither holds up the other.

use std::io::{BufWriter, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use super::client::Client;
use super::place::Place;
use super::snapshot::Snapshots;
use super::stream::Stream;
use super::{Job, artifact, files};
use crate::link::Status;

/// How long the exit code is held back for uploads. If they are slow or stuck, the page should still show
/// how the run ended.
const UPLOADS_FIRST: Duration = Duration::from_secs(5);

/// Sends all that the server lacks, until the link says that the run is over, and returns its exit code.
/// Unless the run `will_end` by then, the W&B run is left open.
pub(crate) fn deliver(job: &Job, will_end: bool) -> Result<i32> {
    let client = Client::new(job.settings, job.link)?;
    let Some(place) = Place::open(job, &client, will_end && job.link.is_over())? else { return Ok(0) };
    job.write_receipt(place.address(), false);
    job.link.tell(Status::Rows(place.delivered[0]));
    job.say(format!("{} at {}/{}", place.name, job.settings.app_url(&client.base_url), place.page_path()));

    let mut stream = Stream::new(job, &client, &place);
    thread::scope(|scope| {
        let (sender, uploads) = mpsc::channel();
        let (client, place) = (&client, &place);
        scope.spawn(move || sender.send(upload(job, client, place, will_end)));
        stream.follow()?;
        let exit_code = will_end.then_some(stream.rows.exit_code);
        let early = uploads.recv_timeout(UPLOADS_FIRST).ok();
        if !matches!(early, Some(Ok(_))) {
            stream.close(&[], exit_code)?;
        }
        let uploaded = early.or_else(|| uploads.recv().ok()).context("the uploads were cut short")??;
        stream.close(&uploaded, exit_code)
    })?;
    job.write_receipt(place.address(), will_end);
    Ok(stream.rows.exit_code)
}

/// Uploads the run's files and models as they come to exist, and returns the files' names.
fn upload(job: &Job, client: &Client, place: &Place, will_end: bool) -> Result<Vec<&'static str>> {
    let (mut records, mut rows, mut snapshots) = (job.run.records(), place.rows(job), Snapshots::new(job));
    let mut console = BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?);
    // One failure must not keep the other uploads from being tried.
    let mut outcome = files::upload_text(client, place, files::METADATA, &files::metadata(job)?);
    let mut over = job.link.is_over();
    loop {
        while let Some(record) = records.next()? {
            if let Some(checkpoint) = snapshots.observe(&record, &rows) {
                outcome = outcome.and(artifact::upload(job, client, place, &checkpoint));
            }
            rows.feed(record).console.iter().try_for_each(|line| writeln!(console, "{line}"))?;
        }
        if over {
            break;
        }
        over = job.link.nap(Duration::from_secs(1));
    }
    if !will_end {
        return outcome.map(|()| vec![files::METADATA]);
    }
    let mut names = vec![files::METADATA, files::CONFIG, files::SUMMARY];
    outcome = outcome.and(files::upload_text(client, place, files::CONFIG, &files::config(&place.config)));
    outcome = outcome.and(files::upload_text(client, place, files::SUMMARY, &files::summary(&rows)));
    if job.target.console {
        outcome = outcome.and(files::upload_file(client, place, files::CONSOLE, &console.into_inner()?));
        names.push(files::CONSOLE);
    }
    if let Some(model) = snapshots.final_model(&rows)? {
        outcome = outcome.and(artifact::upload(job, client, place, &model));
    }
    outcome.map(|()| names)
}
