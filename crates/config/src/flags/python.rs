//! Prints the table as the dataclasses of the Python package, for `python/shardtune/_flags.py`.

use std::fmt::Write;

use serde_json::Value;

use super::{Flag, Kind, Support, key};
use crate::Method;

const INTRODUCTION: &str = r#""""The flags as dataclasses. This file is the output of `shardtune flags --python`."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from typing import Any

from ._config import Config
"#;

pub fn python() -> String {
    let mut module = INTRODUCTION.to_owned();
    let is_common = |flag: &Flag| {
        let is_alike = |method| flag.is_taken_by(method) && fields(&flag.under(method)) == fields(flag);
        Method::ALL.into_iter().all(is_alike)
    };
    let (mut common, own): (Vec<&Flag>, Vec<&Flag>) = offered().partition(|flag| is_common(flag));
    // As in TRL, the output folder is the one positional argument.
    common.sort_by_key(|flag| flag.name != key::output_dir.name);
    module +=
        &class("CommonConfig(Config)", "The flags that all commands share.", common.into_iter().copied());
    for method in Method::ALL {
        let flags = own.iter().filter(|flag| flag.is_taken_by(method)).map(|flag| flag.under(method));
        let name = format!("{}Config(CommonConfig)", method.name().to_uppercase());
        module += &class(&name, &format!("The flags of `shardtune {method}`."), flags);
    }

    module += "\n\nALIASES = {\n";
    for flag in offered() {
        for alias in flag.aliases {
            let _ = writeln!(module, "    {alias:?}: {:?},", flag.name);
        }
    }
    module += "}\n";
    module += &set("MAY_HOLD_SECRET", |flag| flag.may_hold_secret);
    module += &set("ONLY_IN_A_FILE", |flag| flag.kind == Kind::Mappings);
    module += &set("NONE_IS_NO_LIMIT", |flag| flag.kind == Kind::Limit);
    module
}

/// The package gives `--config` itself, for the values that must not stand on a command line.
fn offered() -> impl Iterator<Item = &'static Flag> {
    super::all().filter(|flag| flag.name != key::config.name)
}

fn class(name: &str, docstring: &str, flags: impl Iterator<Item = Flag>) -> String {
    let fields: String = flags.map(|flag| fields(&flag)).collect();
    format!("\n\n@dataclass(repr=False, eq=False)\nclass {name}:\n    \"\"\"{docstring}\"\"\"\n\n{fields}")
}

/// Makes the flag's field, and one for each of its aliases.
fn fields(flag: &Flag) -> String {
    let (annotation, default) = (annotation(flag), default(flag));
    let optional = if annotation == "Any" { annotation.to_owned() } else { format!("{annotation} | None") };
    let annotation = if default == "None" || flag.kind == Kind::Limit { &optional } else { annotation };
    let help = match flag.support {
        Support::Honoured | Support::Partial => flag.help.to_owned(),
        Support::Accepted => format!("No effect. {}", flag.help),
        Support::Refused => format!("Refused. {}", flag.help),
    };
    // A JSON string is a Python string too.
    let mut fields = format!("    {}: {annotation} = {default}\n    {}\n", flag.name, Value::from(help));
    for alias in flag.aliases {
        let _ = writeln!(fields, "    {alias}: {optional} = None\n    \"Another name for {}.\"", flag.name);
    }
    fields
}

fn annotation(flag: &Flag) -> &'static str {
    match flag.kind {
        Kind::Switch | Kind::Bool => "bool",
        Kind::Integer(_) | Kind::Limit => "int",
        Kind::Number | Kind::Fraction | Kind::Steps => "float",
        // The table takes any text for most such flags, whatever type they have in TRL.
        _ if matches!(flag.support, Support::Accepted | Support::Refused) => "Any",
        Kind::Text if flag.name == key::resume_from_checkpoint.name => "str | PathLike[str] | bool",
        Kind::Text => "str | PathLike[str]",
        Kind::Size => "int | str",
        Kind::Secret | Kind::Choice(_) => "str",
        Kind::Numbers => "list[float]",
        Kind::Choices(_) | Kind::Patterns => "list[str] | str",
        Kind::List => "list[Any] | str",
        Kind::Words => "list[str] | str | bool",
        Kind::Object | Kind::Group(_) => "dict[str, Any] | str",
        Kind::Mappings => "list[dict[str, Any]]",
    }
}

fn default(flag: &Flag) -> String {
    match flag.default_value() {
        Value::Null => "None".to_owned(),
        Value::Bool(true) => "True".to_owned(),
        Value::Bool(false) => "False".to_owned(),
        Value::Number(number) => number.to_string(),
        // A dataclass takes no list as a default, so that stays as a user would type it.
        _ => Value::from(flag.default).to_string(),
    }
}

fn set(name: &str, holds: impl Fn(&Flag) -> bool) -> String {
    let members: String =
        offered().filter(|flag| holds(flag)).map(|flag| format!("    {:?},\n", flag.name)).collect();
    format!("{name} = {{\n{members}}}\n")
}
