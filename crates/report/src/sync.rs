//! `shardtune sync`: delivers to W&B whatever it lacks of a folder's journal.

use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::delivery::Delivery;
use crate::lines::{Line, Tone};
use crate::link::{Link, Status};
use crate::reader::Run;
use crate::wandb::{self, Job, Mode, Settings, WandbRunPath};
use crate::{journal, terminal};

/// The longest wait without progress. Someone asked for this delivery, so it gets longer than training's.
const PATIENCE: Duration = Duration::from_secs(45);

/// Sends the last run in `output_dir`, and any earlier one there that was meant for W&B and did not arrive
/// whole. What is set in `address` replaces what the last run recorded.
pub fn sync(output_dir: &Path, address: &WandbRunPath) -> Result<()> {
    sync_with(output_dir, address, &Settings::load()?)
}

pub(crate) fn sync_with(output_dir: &Path, address: &WandbRunPath, settings: &Settings) -> Result<()> {
    let settings = &settings.distrusting(output_dir)?;
    ensure!(settings.mode()? != Mode::Disabled, "W&B is disabled: set WANDB_MODE=online to send this run");
    address.check()?;
    let running = journal::is_being_written(output_dir);
    let runs = Run::all(output_dir)?;
    let (last, earlier) = runs.split_last().expect("a journal has a run");
    let mut outcome = Ok(());
    for run in earlier.iter().filter(|run| wandb::is_owed(run, settings)) {
        outcome = outcome.and(send(run, &WandbRunPath::default(), settings, false));
    }
    send(last, address, settings, running).and(outcome)
}

fn send(run: &Run, address: &WandbRunPath, settings: &Settings, running: bool) -> Result<()> {
    let (sender, statuses) = mpsc::channel();
    let link = Link::new(move |status| drop(sender.send(status)));
    link.set_over();
    // Not joined: a request that hangs must not hold up the verdict.
    thread::spawn({
        let (run, address, settings) = (run.clone(), address.clone(), settings.clone());
        move || {
            let outcome =
                Job::new(&run, &settings, &address, &link).and_then(|job| wandb::deliver(&job, !running));
            link.tell(Status::Done(outcome.err().map(|error| format!("{error:#}"))));
        }
    });
    let mut delivery = Delivery::new();
    loop {
        match statuses.recv_timeout(PATIENCE.saturating_sub(delivery.idle())) {
            Ok(Status::Done(None)) => break,
            Ok(Status::Done(Some(why))) => bail!("{why}"),
            Ok(status) => terminal::print(&delivery.note(status)),
            Err(_) => bail!("{}", delivery.shortfall(run, &delivery.stalled(PATIENCE))),
        }
    }
    let rest = if running { " so far; the job is still running" } else { "" };
    terminal::print(&Line::split(
        Tone::Plain,
        "synced",
        &format!("W&B has all {} log entries{rest}", run.count_logs()?),
    ));
    Ok(())
}
