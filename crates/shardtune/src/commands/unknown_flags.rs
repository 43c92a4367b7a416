//! Parses a command line so that all of its unknown flags are reported together, each with a suggestion.

use std::ffi::OsString;

use anyhow::anyhow;
use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, Command};
use config::Method;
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
        let method = method_of(&command, &words);
        match method.and_then(|method| Some((method, unknown_flag(&error, method)?))) {
            Some((method, flag)) => {
                messages.push(message(&flag, method));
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

/// Returns whose flags the command that `words` name takes. If it takes none of the table's, clap's suggestions are the
/// right ones.
fn method_of(program: &Command, words: &[OsString]) -> Option<Method> {
    let mut command = program;
    for word in words.iter().skip(1) {
        let Some(subcommand) = command.find_subcommand(word) else { break };
        command = subcommand;
    }
    let takes_table = command.get_arguments().any(|argument| argument.get_id() == key::config_file.name);
    takes_table.then(|| Method::named(command.get_name()).unwrap_or(Method::Sft))
}

/// Returns the word that `error` is about, if it looks like a flag and is none of `method`.
fn unknown_flag(error: &clap::Error, method: Method) -> Option<String> {
    let word = error.get(ContextKind::InvalidArg)?.to_string();
    let is_unknown = flags::find(word.strip_prefix("--")?).is_none_or(|flag| !flag.is_taken_by(method));
    (error.kind() == ErrorKind::UnknownArgument && is_unknown).then_some(word)
}

/// clap would not suggest a hidden flag, and most of the table is hidden.
fn message(flag: &str, method: Method) -> String {
    let negated = flag.replace('-', "_").strip_prefix("__no_").and_then(flags::find);
    let hint = match negated {
        Some(negated) if !negated.is_taken_by(method) => flags::hint(negated.name, "--", method),
        Some(negated) if let Some(hint) = negation_hint(&negated.under(method)) => hint,
        _ => flags::hint(&flag[2..], "--", method),
    };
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
