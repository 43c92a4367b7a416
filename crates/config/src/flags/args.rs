//! Turns the table into clap's arguments. Clap only splits the line into flags and words; `Kind` parses the words.

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, ValueHint};
use serde_json::Value;

use super::{Flag, Kind, Support, table};
use crate::Method;

/// Where the flags stand on the command line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Position {
    /// A switch takes no word here, and a list takes one, so that neither swallows SCRIPT.
    BeforeScript,
    Anywhere,
}

/// Before SCRIPT the command is not yet known, so the flags of the other commands are there too, but hidden.
pub fn arguments(method: Method, position: Position) -> Vec<Arg> {
    let mut arguments = Vec::new();
    for section in table::sections() {
        for flag in section.flags {
            let flag = &flag.under(method);
            let mut argument = argument(flag, position).help_heading(section.title);
            match position {
                _ if flag.is_taken_by(method) => {}
                Position::BeforeScript => argument = argument.hide(true),
                Position::Anywhere => continue,
            }
            if let Some(negation) = flag.negation() {
                argument = argument.overrides_with(&negation);
                arguments.push(named(&negation, &[]).action(ArgAction::SetTrue).hide(true));
            }
            arguments.push(argument);
        }
    }
    arguments
}

/// Returns the flags that were on the command line, with their values as typed.
pub fn from_matches(matches: &ArgMatches) -> Vec<(&'static Flag, Value)> {
    // Asking clap for a flag that the command lacks is an error, which here means that it was not given.
    let is_set = |name: String| matches!(matches.try_get_one(&name), Ok(Some(&true)));
    let given = super::all().filter_map(|flag| {
        if flag.negation().is_some_and(is_set) {
            return Some((flag, false.into()));
        }
        let mut words = matches.try_get_many::<String>(flag.name).ok()??.map(String::as_str);
        Some((flag, if words.len() == 1 { words.next().into() } else { words.collect() }))
    });
    given.collect()
}

fn argument(flag: &Flag, position: Position) -> Arg {
    let argument = named(flag.name, flag.aliases)
        .short(flag.short)
        .help(help(flag))
        .hide(matches!(flag.support, Support::Accepted | Support::Refused))
        .value_name(placeholder(flag.kind))
        .allow_negative_numbers(true);
    let bare = |argument: Arg| argument.num_args(0..=1).default_missing_value("true");
    match (flag.kind, position) {
        (Kind::Switch | Kind::Words, Position::BeforeScript) => bare(argument).require_equals(true),
        (Kind::Switch | Kind::Bool, _) => bare(argument),
        (Kind::Words, _) => bare(argument).num_args(0..),
        (Kind::List | Kind::Patterns | Kind::Numbers, Position::Anywhere) => argument.num_args(1..),
        (Kind::Choices(choices), Position::Anywhere) => {
            argument.num_args(1..).value_parser(SuggestedChoices(choices))
        }
        (Kind::Choice(choices) | Kind::Choices(choices), _) => {
            argument.value_parser(SuggestedChoices(choices))
        }
        (Kind::Text | Kind::Group(_), _) => argument.value_hint(ValueHint::AnyPath),
        _ => argument,
    }
}

fn named(name: &str, aliases: &[&str]) -> Arg {
    let names = || std::iter::once(name).chain(aliases.iter().copied());
    let dashed = names().filter(|name| name.contains('_')).map(|name| name.replace('_', "-"));
    Arg::new(name.to_owned()).long(name.to_owned()).aliases(names().skip(1).map(str::to_owned).chain(dashed))
}

fn help(flag: &Flag) -> String {
    match flag.default {
        "" | "false" => flag.help.to_owned(),
        default => format!("{} [default: {default}]", flag.help),
    }
}

fn placeholder(kind: Kind) -> &'static str {
    match kind {
        Kind::Switch | Kind::Bool => "BOOL",
        Kind::Integer(_) | Kind::Limit | Kind::Steps => "N",
        Kind::Number | Kind::Fraction | Kind::Numbers => "X",
        Kind::Size => "SIZE",
        Kind::Text | Kind::Secret => "TEXT",
        Kind::Choice(_) | Kind::Choices(_) | Kind::List | Kind::Words => "WORD",
        Kind::Patterns => "REGEX",
        Kind::Object | Kind::Mappings | Kind::Group(_) => "JSON",
    }
}

/// Shows the choices in help and completions, but takes any word, so that `Flag::validate` gives the error.
#[derive(Clone)]
struct SuggestedChoices(&'static [&'static str]);

impl TypedValueParser for SuggestedChoices {
    type Value = String;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&Arg>,
        word: &std::ffi::OsStr,
    ) -> clap::error::Result<String> {
        StringValueParser::new().parse_ref(command, arg, word)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.0.iter().map(PossibleValue::new)))
    }
}
