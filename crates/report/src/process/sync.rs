//! `shardtune sync`: delivers to W&B whatever it lacks of a folder's journal.

use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::tracker::StatusTracker;
use crate::journal;
use crate::journal::Run;
use crate::sinks::context::{SinkContext, Status};
use crate::sinks::terminal;
use crate::sinks::wandb::{self, Delivery, Mode, WandbRunPath, WandbSettings};
use crate::text::{Line, LineKind};

/// The longest wait without progress. Someone asked for this delivery, so it gets longer than training's.
const PATIENCE: Duration = Duration::from_secs(45);

/// Sends the last run in `output_dir`, and any earlier one there that was meant for W&B and did not arrive
/// whole. What is set in `address` replaces what the last run recorded.
pub fn sync(output_dir: &Path, address: &WandbRunPath) -> Result<()> {
    sync_with(output_dir, address, &WandbSettings::load()?)
}

pub(crate) fn sync_with(output_dir: &Path, address: &WandbRunPath, settings: &WandbSettings) -> Result<()> {
    let settings = &settings.distrusting(output_dir)?;
    ensure!(settings.mode()? != Mode::Disabled, "W&B is disabled: set WANDB_MODE=online to send this run");
    address.validate()?;
    let running = journal::is_being_written(output_dir);
    let runs = Run::all(output_dir)?;
    let (last, earlier) = runs.split_last().expect("a journal has a run");
    let mut outcome = Ok(());
    for run in earlier.iter().filter(|run| wandb::needs_sync(run, settings)) {
        outcome = outcome.and(send(run, &WandbRunPath::default(), settings, false));
    }
    send(last, address, settings, running).and(outcome)
}

fn send(run: &Run, address: &WandbRunPath, settings: &WandbSettings, running: bool) -> Result<()> {
    let (sender, statuses) = mpsc::channel();
    let ctx = SinkContext::new(move |status| drop(sender.send(status)));
    ctx.set_ended();
    // Not joined: a request that hangs must not hold up the verdict.
    thread::spawn({
        let (run, address, settings) = (run.clone(), address.clone(), settings.clone());
        move || {
            let outcome = Delivery::new(&run, &settings, &address, &ctx)
                .and_then(|delivery| wandb::send_online(&delivery, !running));
            ctx.send(Status::Done(outcome.err().map(|error| format!("{error:#}"))));
        }
    });
    let mut tracker = StatusTracker::new();
    loop {
        match statuses.recv_timeout(PATIENCE.saturating_sub(tracker.idle())) {
            Ok(Status::Done(None)) => break,
            Ok(Status::Done(Some(why))) => bail!("{why}"),
            Ok(status) => terminal::print(&tracker.note(status)),
            Err(_) => bail!("{}", tracker.shortfall(run, &tracker.stalled(PATIENCE))),
        }
    }
    let rest = if running { " so far; the job is still running" } else { "" };
    terminal::print(&Line::from_text(
        LineKind::Output,
        "synced",
        &format!("W&B has all {} log entries{rest}", run.count_logs()?),
    ));
    Ok(())
}
