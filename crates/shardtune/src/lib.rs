//! The command line and the launcher. Nothing here knows any mathematics.
//!
//! ```text
//! commands (clap) ─► config (flags, files, validation) ─► launch (a process per rank) ─► train
//! ```
//!
//! A command is one module in `commands/`, with its arguments and its `run`, and two lines in `commands/mod.rs`.

mod commands;
mod console;
mod exit;
mod launch;
mod subprocess;

use std::process::ExitCode;

#[doc(hidden)]
pub use crate::commands::options_of;

/// Runs the program. It is in a library only so that the fuzz targets can reach its parsers.
pub fn main() -> ExitCode {
    let matches = commands::parse(std::env::args_os());
    // A rank reports to its launcher, and not to the terminal.
    if matches.as_ref().is_ok_and(|matches| matches.subcommand_name() == Some(subprocess::RANK)) {
        return launch::rank::main();
    }
    match matches.and_then(|matches| commands::run(&matches)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            match failure.status {
                _ if failure.message.is_empty() => {}
                // The rank that failed first says why.
                exit::PEER_LOST => {}
                // Someone asked for the stop, so it is no error.
                exit::SIGNALLED.. => console::note(&failure.message),
                _ => console::error(&failure.message),
            }
            failure.status.into()
        }
    }
}
