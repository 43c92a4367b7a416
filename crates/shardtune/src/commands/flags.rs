//! `shardtune flags`: prints the table of flags.

use anyhow::Result;
use clap::{ArgMatches, Command};
use config::flags;

use super::args;
use crate::console::print;

pub(super) const NAME: &str = "flags";

pub(super) fn command() -> Command {
    Command::new(NAME)
        .about("List every flag, and whether it is honoured, accepted or refused")
        .arg(args::json())
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    print(if matches.get_flag("json") { format!("{:#}\n", flags::json()) } else { flags::markdown() })
}
