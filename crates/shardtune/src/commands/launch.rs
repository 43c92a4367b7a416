//! `shardtune launch`: fine-tuning with the command line of `accelerate launch`.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Command};
use config::Method;
use config::compat::script;
use config::flags::{self, Position};

use super::args::{command_with_flags, value, values};
use super::train_args::TrainArgs;
use super::{training, unknown_flags};
use crate::exit::Failure;

pub(super) const NAME: &str = "launch";

pub(super) fn command() -> Command {
    let script =
        Arg::new("script").value_names(["SCRIPT"]).num_args(1..).required(true).trailing_var_arg(true).help(
            "A name that ends in sft.py, dpo.py or kto.py, then the trainer's flags. The file need not exist, and is not \
             run. The defaults below are sft.py's; --help after SCRIPT shows that script's flags",
        );
    command_with_flags(NAME, Method::Sft, Position::BeforeScript)
        .about("Fine-tune a model, with the command line of `accelerate launch`")
        .override_usage("shardtune launch [LAUNCHER FLAGS] SCRIPT [TRAINER FLAGS]")
        .arg(script)
}

pub(super) fn run(matches: &ArgMatches) -> Result<(), Failure> {
    train_args(matches)?.launch()
}

pub(super) fn method(matches: &ArgMatches) -> Result<Method, Failure> {
    script::method(&value::<String>(matches, "script"), &flags::from_matches(matches)).map_err(Failure::usage)
}

/// Returns the command that takes the place of SCRIPT, and the words from SCRIPT on.
pub(super) fn script_line(method: Method, matches: &ArgMatches) -> (Command, Vec<OsString>) {
    (training::command(method), values::<String>(matches, "script").into_iter().map(Into::into).collect())
}

pub(super) fn train_args(matches: &ArgMatches) -> Result<TrainArgs, Failure> {
    let script: String = value(matches, "script");
    let mut command_line = flags::from_matches(matches);
    // The script is checked before its flags are parsed, since another script's would give puzzling errors.
    let method = method(matches)?;
    let (command, words) = script_line(method, matches);
    command_line.extend(flags::from_matches(&unknown_flags::parse(command, words, |_| None)?));
    let default_file = hub::hf_home().join("accelerate/default_config.yaml");
    TrainArgs::new(method, command_line, Some(&script), Some(default_file)).map_err(Failure::usage)
}
