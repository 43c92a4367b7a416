//! `shardtune sync`: delivers to W&B whatever it lacks of a folder's journal.

use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::delivery_status::DeliveryStatus;
use crate::journal::{self, Run};
use crate::sinks::context::{SinkContext, Status};
use crate::sinks::terminal;
use crate::sinks::wandb::{self, Delivery, Mode, WandbRunPath, WandbSettings};
use crate::text::{Line, LineKind};

/// The command gives up after this long without progress. It is longer than training's limit, since delivery is all
/// that the user asked for.
const STALL_TIMEOUT: Duration = Duration::from_secs(45);

/// Sends the last run in `output_dir`, and any earlier one there that was meant for W&B and did not arrive completely.
///
/// What is set in `overrides` replaces what the last run recorded.
pub fn sync(output_dir: &Path, overrides: &WandbRunPath) -> Result<()> {
    sync_with(output_dir, overrides, &WandbSettings::load()?)
}

pub(crate) fn sync_with(output_dir: &Path, overrides: &WandbRunPath, settings: &WandbSettings) -> Result<()> {
    let settings = &settings.with_untrusted_dir(output_dir)?;
    ensure!(settings.mode()? != Mode::Disabled, "W&B is disabled: set WANDB_MODE=online to send this run");
    overrides.validate()?;
    let running = journal::is_being_written(output_dir);
    let runs = Run::all(output_dir)?;
    let (last, earlier) = runs.split_last().expect("a journal has a run");
    let mut outcome = Ok(());
    for run in earlier.iter().filter(|run| wandb::needs_sync(run, settings)) {
        outcome = outcome.and(send(run, &WandbRunPath::default(), settings, false));
    }
    send(last, overrides, settings, running).and(outcome)
}

fn send(run: &Run, overrides: &WandbRunPath, settings: &WandbSettings, running: bool) -> Result<()> {
    let (sender, statuses) = mpsc::channel();
    let ctx = SinkContext::new(move |status| drop(sender.send(status)));
    ctx.set_ended();
    // The thread is not joined, so that a request that hangs cannot keep the command from giving up.
    thread::spawn({
        let (run, overrides, settings) = (run.clone(), overrides.clone(), settings.clone());
        move || {
            let outcome = Delivery::new(&run, &settings, &overrides, &ctx)
                .and_then(|delivery| wandb::send_online(&delivery, !running));
            ctx.send(Status::Done(outcome.err().map(|error| format!("{error:#}"))));
        }
    });
    let mut delivery_status = DeliveryStatus::new();
    loop {
        match statuses.recv_timeout(STALL_TIMEOUT.saturating_sub(delivery_status.stall_time())) {
            Ok(Status::Done(None)) => break,
            Ok(Status::Done(Some(why))) => bail!("{why}"),
            Ok(status) => terminal::print(&delivery_status.update(status)),
            Err(_) => bail!(
                "{}",
                delivery_status.describe_undelivered(run, &delivery_status.stall_reason(STALL_TIMEOUT))
            ),
        }
    }
    let rest = if running { " so far; the job is still running" } else { "" };
    terminal::print(&Line::from_text(
        LineKind::Output,
        "synced",
        &format!("W&B has all {} log entries{rest}", wandb::count_rows(run)?),
    ));
    Ok(())
}
