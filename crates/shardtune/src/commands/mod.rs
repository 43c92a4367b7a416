//! The list of commands, and the dispatch to them.

mod args;
mod completions;
mod doctor;
mod eval;
mod flags;
mod generate;
mod launch;
mod merge;
mod plan;
mod report;
mod sync;
mod train_args;
mod training;
mod unknown_flags;
mod upload;

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Command, value_parser};
use config::Method;

use crate::exit::{self, Failure};
use crate::subprocess::{RANK, REPORTER};

pub use training::options_of;

const EXAMPLE: &str = "\
Example:
  shardtune sft --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name rows.jsonl \\
      --num_processes 2 --output_dir out";

fn program() -> Command {
    let reporter_words =
        Arg::new("words").num_args(0..).allow_hyphen_values(true).value_parser(value_parser!(OsString));
    Command::new("shardtune")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .after_help(format!("{EXAMPLE}\n\n{}", exit::HELP))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .max_term_width(110)
        .subcommands(Method::ALL.map(training::command))
        .subcommands([
            launch::command(),
            plan::command(),
            eval::command(),
            generate::command(),
            merge::command(),
            upload::command(),
            doctor::command(),
            sync::command(),
            report::command(),
            flags::command(),
            completions::command(),
            Command::new(RANK).hide(true),
            Command::new(REPORTER).hide(true).arg(reporter_words),
        ])
}

/// `words` starts with the program's name. Help, the version and clap's own errors end the process here.
pub(crate) fn parse(words: impl IntoIterator<Item = OsString>) -> Result<ArgMatches, Failure> {
    let script_line = |matches: &ArgMatches| match matches.subcommand()? {
        (launch::NAME, matches) => Some(launch::script_line(launch::method(matches).ok()?, matches)),
        _ => None,
    };
    unknown_flags::parse(program(), words.into_iter().collect(), script_line)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<(), Failure> {
    let (name, matches) = matches.subcommand().expect("clap requires a command");
    match name {
        _ if let Some(method) = Method::named(name) => training::run(method, matches)?,
        launch::NAME => launch::run(matches)?,
        plan::NAME => plan::run(matches)?,
        eval::NAME => eval::run(matches)?,
        generate::NAME => generate::run(matches)?,
        merge::NAME => merge::run(matches)?,
        upload::NAME => upload::run(matches)?,
        doctor::NAME => doctor::run(matches)?,
        sync::NAME => sync::run(matches)?,
        report::NAME => report::run(matches)?,
        flags::NAME => flags::run(matches)?,
        completions::NAME => completions::run(matches, program())?,
        REPORTER => ::report::reporter_main(&args::values::<OsString>(matches, "words"))?,
        _ => unreachable!("clap takes no other command"),
    }
    Ok(())
}

#[cfg(test)]
mod tests;
