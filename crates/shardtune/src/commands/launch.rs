//! `shardtune launch`: fine-tuning with the command line of `accelerate launch`.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Command};
use config::compat::script;
use config::flags::{self, Position};
use config::layering::RawFlags;

use super::args::{command_with_flags, value, values};
use super::train_args::TrainArgs;
use super::{sft, unknown_flags};
use crate::exit::Failure;

pub(super) const NAME: &str = "launch";

pub(super) fn command() -> Command {
    let script =
        Arg::new("script").value_names(["SCRIPT"]).num_args(1..).required(true).trailing_var_arg(true).help(
            "A name that ends in sft.py, then the trainer's flags. The file need not exist, and is not run",
        );
    command_with_flags(NAME, Position::BeforeScript)
        .about("Fine-tune a model, with the command line of `accelerate launch`")
        .override_usage("shardtune launch [LAUNCHER FLAGS] SCRIPT [TRAINER FLAGS]")
        .arg(script)
}

pub(super) fn run(matches: &ArgMatches) -> Result<(), Failure> {
    train_args(matches)?.launch()
}

/// Returns the command that takes the place of SCRIPT, and the words from SCRIPT on.
pub(super) fn script_line(matches: &ArgMatches) -> (Command, Vec<OsString>) {
    (sft::command(), values::<String>(matches, "script").into_iter().map(Into::into).collect())
}

pub(super) fn train_args(matches: &ArgMatches) -> Result<TrainArgs, Failure> {
    let script: String = value(matches, "script");
    let mut command_line = flags::from_matches(matches);
    // The script is checked before its flags are parsed, since another script's would give puzzling errors.
    let launcher_flags = RawFlags::new(command_line.clone()).map_err(Failure::usage)?;
    script::check(&script, &launcher_flags).map_err(Failure::usage)?;
    let (command, words) = script_line(matches);
    command_line.extend(flags::from_matches(&unknown_flags::parse(command, words, |_| None)?));
    let default_file = hub::hf_home().join("accelerate/default_config.yaml");
    TrainArgs::new(command_line, Some(&script), Some(default_file)).map_err(Failure::usage)
}
