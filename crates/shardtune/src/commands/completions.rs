//! `shardtune completions`: prints a completion script for a shell.

use anyhow::Result;
use clap::{Arg, ArgMatches, Command, value_parser};
use clap_complete::Shell;

use super::args::value;
use crate::console::print;

pub(super) const NAME: &str = "completions";

pub(super) fn command() -> Command {
    let shell = Arg::new("shell").required(true).value_parser(value_parser!(Shell));
    Command::new(NAME).about("Print a completion script for a shell").arg(shell)
}

pub(super) fn run(matches: &ArgMatches, mut program: Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(value::<Shell>(matches, "shell"), &mut program, "shardtune", &mut script);
    print(script)
}
