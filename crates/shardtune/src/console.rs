//! Writes a command's output to stdout, and its notes, warnings and errors to stderr.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};

/// A closed pipe is not an error.
pub(crate) fn print(text: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the output")
        }
        _ => Ok(()),
    }
}

pub(crate) fn note(message: &str) {
    log("note", message);
}

pub(crate) fn warning(message: &str) {
    log("warning", message);
}

pub(crate) fn error(message: &str) {
    log("error", message);
}

/// Uses one write, so that the lines of several ranks do not mix. A closed stderr stops nothing.
fn log(level: &str, message: &str) {
    // The cursor may stand at the end of the progress bar.
    let clear_line = if io::stderr().is_terminal() { "\r\x1b[K" } else { "" };
    let _ = io::stderr().write_all(format!("{clear_line}{level}: {message}\n").as_bytes());
}
