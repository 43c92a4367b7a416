//! Sends a run to the server. The file stream and the uploads have a thread each, so that neither delays the other.

mod artifact_upload;
mod client;
mod file_stream;
mod file_upload;
mod remote_run;
mod uploads;

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use self::client::Client;
use self::file_stream::FileStream;
use self::remote_run::RemoteRun;
use self::uploads::upload_all;
use super::delivery::Delivery;
use super::segment::HISTORY;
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
    ctx.send(Status::RowsDelivered(remote.delivered[HISTORY]));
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
