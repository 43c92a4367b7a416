//! The life of a rank that our launcher started.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use comm::Identity;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::exit::Failure;
use crate::job::Job;
use crate::settings::Settings;

/// Well within a socket's buffer, since the launcher reads only after the rank has ended.
const LONGEST_MESSAGE: usize = 16 << 10;

pub(crate) fn main() -> ExitCode {
    std::panic::set_hook(Box::new(|panic| tell_launcher(&panic.to_string())));
    match run().map_err(Failure::from) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            tell_launcher(&failure.message);
            failure.status.into()
        }
    }
}

fn run() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut orders = Vec::new();
    io::stdin().read_to_end(&mut orders)?;
    let (launcher, settings): (u32, Settings) =
        serde_json::from_slice(&orders).context("this command is only for shardtune's launcher")?;
    // The signal above never comes if the launcher died before it was asked for.
    ensure!(std::os::unix::process::parent_id() == launcher, "the launcher has ended");
    train::run(&Job::new(&settings)?.options, &Identity::discover()?)
}

fn tell_launcher(message: &str) {
    let message = format!("{}\n", &message[..message.floor_char_boundary(LONGEST_MESSAGE)]);
    let socket = io::stdin().as_fd().try_clone_to_owned().map(File::from);
    let _ = socket.and_then(|mut socket| socket.write_all(message.as_bytes()));
}
