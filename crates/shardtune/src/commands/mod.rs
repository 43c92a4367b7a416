//! The commands and their arguments, as clap knows them.

pub(crate) mod doctor;
pub(crate) mod generate;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use crate::exit::{self, Failure};
use config::flags::{self, Position};

/// The hidden commands, of the processes that shardtune starts for itself.
pub(crate) const RANK: &str = "rank";
pub(crate) const REPORTER: &str = "reporter";

const EXAMPLE: &str = "\
Example:
  shardtune sft --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name rows.jsonl \\
      --num_processes 2 --output_dir out";

const MOST_UNKNOWN_FLAGS: usize = 10;

const MORE_FLAGS: &str = "Dashes and underscores are the same in a flag's name. `shardtune flags` also lists the \
                          flags of accelerate and TRL that have no effect here or are refused.";

pub(crate) fn program() -> Command {
    let json = switch("json", "Print JSON, for scripts");
    let script =
        Arg::new("script").value_names(["SCRIPT"]).num_args(1..).required(true).trailing_var_arg(true).help(
            "A name that ends in sft.py, then the trainer's flags. The file need not exist, and is not run",
        );
    let show_rows =
        option("show_rows", "N", "Rows to show whole, as the model sees them [default: 3, shortened]")
            .value_parser(value_parser!(usize));
    let words =
        Arg::new("words").num_args(0..).allow_hyphen_values(true).value_parser(value_parser!(OsString));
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
                .arg(json.clone())
                .arg(show_rows)
                .arg(rank_memory()),
            generate::command(),
            merge(),
            doctor::command(),
            sync(),
            report(),
            Command::new("flags")
                .about("List every flag, and whether it is honoured, accepted or refused")
                .arg(json),
            Command::new("completions").about("Print a completion script for a shell").arg(shell),
            Command::new(RANK).hide(true),
            Command::new(REPORTER).hide(true).arg(words),
        ])
}

pub(crate) fn sft() -> Command {
    with_flags("sft", Position::Anywhere).bin_name("shardtune sft").about("Fine-tune a model")
}

fn rank_memory() -> Arg {
    let bytes =
        |text: &str| anyhow::Ok(serde_json::from_value::<usize>(flags::Kind::Size.parse(&text.into())?)?);
    option(
        "rank_memory",
        "SIZE",
        "Plan for other hardware: GPUs with so much each, such as 80GB, or CPU ranks with --device cpu",
    )
    .value_parser(bytes)
}

fn merge() -> Command {
    Command::new("merge").about("Fold a LoRA adapter into its base, and write a plain model").args([
        Arg::new("ADAPTER")
            .required(true)
            .help("The adapter, ours or PEFT's: a folder, or a name on the Hub"),
        option("output_dir", "DIR", "The folder that gets the model")
            .required(true)
            .value_parser(value_parser!(PathBuf)),
        option("model_name_or_path", "MODEL", "The base model, in place of the one that the adapter names"),
        allow_different_base(),
        option("dtype", "TYPE", "The type of the weights; auto keeps the base model's")
            .value_parser(["float32", "bfloat16", "float16", "auto"])
            .default_value("float32"),
    ])
}

pub(crate) fn allow_different_base() -> Arg {
    switch("allow_different_base", "Take a base model other than the one that the adapter was trained on")
}

fn sync() -> Command {
    Command::new("sync").about("Send W&B whatever it lacks of a run").args([
        output_dir(),
        option("entity", "NAME", "The team or user, in place of the run's own"),
        option("project", "NAME", "The project, in place of the run's own"),
        option("id", "ID", "W&B's id for the run, in place of the run's own"),
    ])
}

fn report() -> Command {
    let page = option("output", "FILE", "Where to write it [default: report.html in the first folder]");
    Command::new("report")
        .about("Write one self-contained HTML page about finished or running jobs")
        .args([output_dir().num_args(1..), page.short('o').value_parser(value_parser!(PathBuf))])
}

fn output_dir() -> Arg {
    Arg::new("OUTPUT_DIR").required(true).value_parser(value_parser!(PathBuf)).help("A job's output folder")
}

/// Its name may be written with dashes too.
pub(crate) fn option(name: &'static str, placeholder: &'static str, help: &'static str) -> Arg {
    let dashed = name.contains('_').then(|| name.replace('_', "-"));
    Arg::new(name).long(name).aliases(dashed).value_name(placeholder).help(help)
}

pub(crate) fn device(help: &'static str) -> Arg {
    option("device", "DEVICE", help).value_parser(["auto", "cpu", "cuda"]).default_value("auto")
}

pub(crate) fn switch(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).action(ArgAction::SetTrue).help(help)
}

fn with_flags(name: &'static str, position: Position) -> Command {
    Command::new(name).args(flags::arguments(position)).args_override_self(true).after_help(MORE_FLAGS)
}

/// `words` starts with the program's name. Help, the version and clap's own errors end the process here.
pub(crate) fn parse(
    mut command: Command,
    words: impl IntoIterator<Item = impl Into<OsString>>,
) -> Result<ArgMatches, Failure> {
    let mut words: Vec<OsString> = words.into_iter().map(Into::into).collect();
    let mut complaints = Vec::new();
    // clap stops at the first unknown flag, so each is taken out in turn to find the next.
    while complaints.len() < MOST_UNKNOWN_FLAGS {
        let error = match command.try_get_matches_from_mut(&words) {
            Ok(matches) if complaints.is_empty() => return Ok(matches),
            Ok(matches) => {
                let Some(("launch", launch)) = matches.subcommand() else { break };
                words = launch.get_many::<String>("script").into_iter().flatten().map(Into::into).collect();
                command = sft();
                continue;
            }
            Err(error) => error,
        };
        match unknown_flag(&error) {
            Some(flag) => {
                complaints.push(complaint(&flag));
                if !take_out(&mut words, &flag) {
                    break;
                }
            }
            None if complaints.is_empty() => error.exit(),
            None => break,
        }
    }
    Err(Failure::usage(anyhow!(complaints.join("\n  "))))
}

/// A flag of the table that this command does not take is left to clap.
fn unknown_flag(error: &clap::Error) -> Option<String> {
    let word = error.get(ContextKind::InvalidArg)?.to_string();
    let is_unknown = flags::find(word.strip_prefix("--")?).is_none();
    (error.kind() == ErrorKind::UnknownArgument && is_unknown).then_some(word)
}

/// clap would not suggest a hidden flag, and most of the table is hidden.
fn complaint(flag: &str) -> String {
    let negated = flag.replace('-', "_").strip_prefix("__no_").and_then(flags::find);
    match (negated.filter(|negated| negated.kind == flags::Kind::Bool), flags::nearest(&flag[2..])) {
        (Some(negated), _) => format!("unknown flag {flag}; did you mean --{} false?", negated.name),
        (None, Some(near)) => format!("unknown flag {flag}; did you mean --{near}?"),
        (None, None) => format!("unknown flag {flag}; leave it out, or see `shardtune flags`"),
    }
}

/// Removes `flag` and the words that seem to be its values. Says whether it was there.
fn take_out(words: &mut Vec<OsString>, flag: &str) -> bool {
    let Some(at) = words.iter().position(|word| word.to_string_lossy().split('=').next() == Some(flag))
    else {
        return false;
    };
    let is_value = |word: &&OsString| {
        word.to_str().is_some_and(|word| !word.starts_with("--") && !word.ends_with(".py"))
    };
    let values = words[at + 1..].iter().take_while(is_value).count();
    words.drain(at..=at + values);
    true
}

/// Runs a hidden command of this program.
pub(crate) fn again(name: &str) -> anyhow::Result<std::process::Command> {
    let mut command =
        std::process::Command::new(std::env::current_exe().context("cannot find shardtune's own file")?);
    command.arg(name);
    Ok(command)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Each spelling in the table that is not refused, and then each command with the flags that are its own.
    fn offered() -> BTreeSet<String> {
        let table = flags::json();
        let working = table.as_array().unwrap().iter().filter(|flag| flag["fate"] != "refused");
        let spellings = working.flat_map(|flag| flag["spellings"].as_array().unwrap());
        let mut lines: BTreeSet<_> = spellings.map(|word| word.as_str().unwrap().to_owned()).collect();
        let of_table: Vec<Arg> = flags::arguments(Position::Anywhere).into_iter().collect();
        for command in program().get_subcommands().filter(|command| !command.is_hide_set()) {
            let name = command.get_name();
            let takes_table = ["sft", "launch", "plan"].contains(&name);
            let is_own = |arg: &&Arg| {
                !(arg.is_hide_set() || takes_table && of_table.iter().any(|a| a.get_id() == arg.get_id()))
            };
            let own = command.get_arguments().filter(is_own).filter_map(Arg::get_long);
            lines.extend(own.map(|long| format!("{name} --{long}")).chain([name.to_owned()]));
        }
        lines
    }

    #[test]
    fn what_a_release_offered_is_still_offered() {
        let pinned = include_str!("../../tests/fixtures/offered.txt").lines().map(str::to_owned).collect();
        let offered = offered();
        let lines = |from: &BTreeSet<String>, without| {
            from.difference(without).cloned().collect::<Vec<_>>().join("\n")
        };
        let (gone, new) = (lines(&pinned, &offered), lines(&offered, &pinned));
        assert!(gone.is_empty(), "users' commands would break without:\n{gone}");
        assert!(new.is_empty(), "add these to tests/fixtures/offered.txt:\n{new}\n");
    }
}
