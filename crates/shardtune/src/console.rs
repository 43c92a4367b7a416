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

/// Whether the output may be coloured.
pub(crate) fn has_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none()
}

/// Prints a model's text at once. A closed pipe is an error here, so that generation stops.
pub(crate) fn stream(text: &str) -> Result<()> {
    let mut stdout = io::stdout();
    let text = if stdout.is_terminal() { without_escapes(text) } else { text.to_owned() };
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).context("cannot write the output")
}

/// A model's text, or a name from a file, must not drive the terminal.
fn without_escapes(text: &str) -> String {
    text.replace('\r', "").replace(|letter: char| letter.is_control() && !"\n\t".contains(letter), "\u{fffd}")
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
    let _ = io::stderr().write_all(format!("{clear_line}{level}: {}\n", without_escapes(message)).as_bytes());
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_reach_no_terminal() {
        let shown = super::without_escapes("é\t\x1b[2J\u{9b}1m\x07\r\n");
        assert_eq!(shown, "é\t\u{fffd}[2J\u{fffd}1m\u{fffd}\n");
    }
}
