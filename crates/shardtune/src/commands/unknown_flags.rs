//! Parses a command line so that all of its unknown flags are reported together, each with a suggestion.

use std::ffi::OsString;

use anyhow::anyhow;
use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, Command};
use config::flags::{self, Flag, Kind, key};

use crate::exit::Failure;

const MAX_UNKNOWN_FLAGS: usize = 10;

/// `words` starts with the program's name. Help, the version and clap's own errors end the process here.
///
/// `nested_line` returns a further command line that the matches hold, as those of `launch` hold SCRIPT's. Once
/// there is an unknown flag to report, that line is searched for more.
pub(super) fn parse(
    mut command: Command,
    mut words: Vec<OsString>,
    nested_line: impl Fn(&ArgMatches) -> Option<(Command, Vec<OsString>)>,
) -> Result<ArgMatches, Failure> {
    let mut messages = Vec::new();
    // clap stops at the first unknown flag, so each is removed in turn to find the next.
    while messages.len() < MAX_UNKNOWN_FLAGS {
        let error = match command.try_get_matches_from_mut(&words) {
            Ok(matches) if messages.is_empty() => return Ok(matches),
            Ok(matches) => {
                let Some(line) = nested_line(&matches) else { break };
                (command, words) = line;
                continue;
            }
            Err(error) => error,
        };
        match unknown_flag(&error).filter(|_| takes_table(&command, &words)) {
            Some(flag) => {
                messages.push(message(&flag));
                if !remove_flag(&mut words, &flag) {
                    break;
                }
            }
            None if messages.is_empty() => error.exit(),
            None => break,
        }
    }
    Err(Failure::usage(anyhow!(messages.join("\n  "))))
}

/// Whether the command that `words` name takes the table's flags. For any other, clap's suggestions are the right ones.
fn takes_table(program: &Command, words: &[OsString]) -> bool {
    let command = words.get(1).and_then(|name| program.find_subcommand(name)).unwrap_or(program);
    command.get_arguments().any(|argument| argument.get_id() == key::config_file.name)
}

/// Returns the word that `error` is about, if it looks like a flag and is not in the table.
fn unknown_flag(error: &clap::Error) -> Option<String> {
    let word = error.get(ContextKind::InvalidArg)?.to_string();
    let is_unknown = flags::find(word.strip_prefix("--")?).is_none();
    (error.kind() == ErrorKind::UnknownArgument && is_unknown).then_some(word)
}

/// clap would not suggest a hidden flag, and most of the table is hidden.
fn message(flag: &str) -> String {
    let negated = flag.replace('-', "_").strip_prefix("__no_").and_then(flags::find);
    let hint = negated.and_then(negation_hint).unwrap_or_else(|| flags::hint(&flag[2..], "--"));
    format!("unknown flag {flag}; {hint}")
}

/// Says how to turn a boolean flag off, or why it cannot be.
fn negation_hint(flag: &Flag) -> Option<String> {
    let turned_off = match flag.kind {
        Kind::Bool => format!("--{} false", flag.name),
        // Before SCRIPT, a switch takes a value only after `=`.
        Kind::Switch => format!("--{}=false", flag.name),
        _ => return None,
    };
    Some(match flag.validate(&false.into()) {
        Ok(_) => format!("did you mean {turned_off}?"),
        Err(refusal) => format!("{turned_off} {refusal}"),
    })
}

/// Removes `flag` and the words that seem to be its values. Returns whether it was there.
fn remove_flag(words: &mut Vec<OsString>, flag: &str) -> bool {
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
