//! Running other programs, with errors that name the command.

use std::process::Command;

use anyhow::{Context, Result, ensure};

pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {}", command_line(command)))?;
    ensure!(status.success(), "{} ended with {status}", command_line(command));
    Ok(())
}

/// Runs a command quietly and returns its standard output. If it fails, the error holds its standard error.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {}", command_line(command)))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} ended with {}\n{stderr}", command_line(command), output.status);
    Ok(String::from_utf8(output.stdout)?)
}

fn command_line(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    format!("`{}`", words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "))
}
