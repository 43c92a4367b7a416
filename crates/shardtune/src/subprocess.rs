//! Starts this program again, as a child process.

use std::process::Command;

use anyhow::{Context, Result};

/// The hidden command that is one rank of a job.
pub(crate) const RANK: &str = "rank";
/// The hidden command that sends a job's journal to W&B and the other sinks.
pub(crate) const REPORTER: &str = "reporter";

/// Returns a command that runs `shardtune SUBCOMMAND`.
pub(crate) fn shardtune(subcommand: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe().context("cannot find shardtune's own file")?);
    command.arg(subcommand);
    Ok(command)
}
