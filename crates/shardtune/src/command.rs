//! The commands and their arguments, as clap knows them.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::anyhow;
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use crate::exit::{self, Failure};
use crate::flags::{self, Position};

/// The hidden command of a rank.
pub(crate) const RANK: &str = "rank";

const EXAMPLE: &str = "\
Example:
  shardtune sft --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name rows.jsonl \\
      --num_processes 2 --output_dir out";

const MORE_FLAGS: &str = "Dashes and underscores are the same in a flag's name. `shardtune flags` also lists the \
                          flags of accelerate and TRL that have no effect here or are refused.";

pub(crate) fn program() -> Command {
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print JSON, for scripts");
    let script =
        Arg::new("script").value_names(["SCRIPT"]).num_args(1..).required(true).trailing_var_arg(true).help(
            "A name that ends in sft.py, then the trainer's flags. The file need not exist, and is not run",
        );
    let shell = Arg::new("shell").required(true).value_parser(value_parser!(clap_complete::Shell));
    Command::new("shardtune")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .after_help(format!("{EXAMPLE}\n\n{}", exit::HELP))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .max_term_width(110)
        .subcommands([
            sft(),
            with_flags("launch", Position::BeforeScript)
                .about("Fine-tune a model, with the command line of `accelerate launch`")
                .override_usage("shardtune launch [LAUNCHER FLAGS] SCRIPT [TRAINER FLAGS]")
                .arg(script),
            with_flags("plan", Position::Anywhere)
                .about("Show what `sft` would do with these flags, without loading weights")
                .arg(json.clone()),
            Command::new("flags")
                .about("List every flag, and whether it is honoured, accepted or refused")
                .arg(json),
            Command::new("completions").about("Print a completion script for a shell").arg(shell),
            Command::new(RANK).hide(true),
        ])
}

pub(crate) fn sft() -> Command {
    with_flags("sft", Position::Anywhere).bin_name("shardtune sft").about("Fine-tune a model")
}

fn with_flags(name: &'static str, position: Position) -> Command {
    Command::new(name).args(flags::arguments(position)).args_override_self(true).after_help(MORE_FLAGS)
}

/// `words` starts with the program's name. Help, the version and clap's own errors end the process here.
pub(crate) fn parse(
    command: Command,
    words: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> Result<ArgMatches, Failure> {
    command.try_get_matches_from(words).map_err(|error| {
        let word = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        // clap would not suggest a hidden flag, and most of the table is hidden.
        match (error.kind(), word.strip_prefix("--").and_then(flags::nearest)) {
            (ErrorKind::UnknownArgument, Some(near)) if flags::find(&word[2..]).is_none() => {
                Failure::usage(anyhow!("unknown flag {word}; did you mean --{near}?"))
            }
            _ => error.exit(),
        }
    })
}

/// Runs a hidden command of this very program, even if its file has been replaced since it started.
pub(crate) fn again(name: &str) -> std::process::Command {
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0("shardtune").arg(name);
    command
}
