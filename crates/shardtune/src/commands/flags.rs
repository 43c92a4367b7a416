//! `shardtune flags`: prints the table of flags.

use anyhow::Result;
use clap::{Arg, ArgMatches, Command};
use config::{Method, flags};

use super::args;
use crate::console::print;

pub(super) const NAME: &str = "flags";

pub(super) fn command() -> Command {
    let method = Arg::new("COMMAND")
        .value_parser(Method::ALL.map(Method::name))
        .help("List only this command's flags, with its defaults [default: all three; with --json, sft]");
    let python = args::switch("python", "Print the configs of the Python package")
        .conflicts_with_all(["COMMAND", "json"]);
    Command::new(NAME).about("List every flag, and whether it is honoured, accepted or refused").args([
        method,
        args::json(),
        python,
    ])
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    let method = matches.get_one::<String>("COMMAND").and_then(|name| Method::named(name));
    print(match method {
        _ if matches.get_flag("python") => flags::python(),
        _ if matches.get_flag("json") => format!("{:#}\n", flags::json(method.unwrap_or(Method::Sft))),
        Some(method) => flags::markdown(&[method]),
        None => flags::markdown(&Method::ALL),
    })
}
