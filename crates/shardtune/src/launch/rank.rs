//! The life of a rank that our launcher started.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};
use comm::Identity;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::exit::{self, Failure};
use crate::launch::control_file::{Orders, Slate};
use config::validate::JobConfig;

pub(crate) fn main() -> ExitCode {
    let (slate, orders) = match Slate::from_stdin() {
        Ok((slate, orders)) => (Arc::new(slate), orders),
        Err(error) => {
            exit::tell("error", &error.to_string());
            return exit::USAGE.into();
        }
    };
    let hooks_slate = slate.clone();
    std::panic::set_hook(Box::new(move |panic| hooks_slate.set_last_words(&panic.to_string())));
    let watchdogs_slate = slate.clone();
    train::on_abort(move |message| watchdogs_slate.set_last_words(message));
    match run(&slate, &orders).map_err(Failure::from) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            slate.set_last_words(&failure.message);
            failure.status.into()
        }
    }
}

fn run(slate: &Slate, orders: &Orders) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // That signal never comes if the launcher died before it was asked for.
    ensure!(std::os::unix::process::parent_id() == orders.launcher, "the launcher has ended");
    let mut options = JobConfig::new(&orders.values)?.options;
    options.sinks.record_command_line(orders.launcher, config::flags::is_secret);
    options.saving.resume.newest |= orders.restart;
    crate::train(&options, &Identity::discover()?, &|place| slate.set_whereabouts(place))
}
