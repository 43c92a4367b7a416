//! Parses a command line so that all of its unknown flags are reported together, each with a suggestion.

use std::ffi::OsString;

use anyhow::anyhow;
use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, Command};
use config::flags;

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
        match unknown_flag(&error) {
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

/// A flag of the table that this command does not take is left to clap.
fn unknown_flag(error: &clap::Error) -> Option<String> {
    let word = error.get(ContextKind::InvalidArg)?.to_string();
    let is_unknown = flags::find(word.strip_prefix("--")?).is_none();
    (error.kind() == ErrorKind::UnknownArgument && is_unknown).then_some(word)
}

/// clap would not suggest a hidden flag, and most of the table is hidden.
fn message(flag: &str) -> String {
    let negated = flag.replace('-', "_").strip_prefix("__no_").and_then(flags::find);
    match (negated.filter(|negated| negated.kind == flags::Kind::Bool), flags::nearest(&flag[2..])) {
        (Some(negated), _) => format!("unknown flag {flag}; did you mean --{} false?", negated.name),
        (None, Some(near)) => format!("unknown flag {flag}; did you mean --{near}?"),
        (None, None) => format!("unknown flag {flag}; leave it out, or see `shardtune flags`"),
    }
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
