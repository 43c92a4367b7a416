//! `text % values` and `text.format(values)`. MiniJinja pads and rounds; Python's rules turn values into text.

use std::sync::LazyLock;

use minijinja::formatting::{self, FormatStyle};
use minijinja::{State, Value};
use regex::{Captures, Regex};

use super::types::{self, Type, mismatch};
use super::{Result, charge_fuel, invalid, print, split_arguments, unsupported};

/// Matches a key, flags with a width and a precision, and a letter. Widths are bounded, since padding is
/// allocated at once.
static PERCENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"%(?:\(([^()]*)\))?([-+ #0]*[0-9]{0,4}(?:\.[0-9]{1,3})?)([%srdifFeEgGxXo])?")
        .expect("the pattern is valid")
});
/// Matches a name, a conversion and a specification, or else a doubled or stray brace.
static BRACES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{\{|\}\}|\{(\w*)(?:!([sr]))?(?::((?:[^{}]?[<>^])?[-+ #0]*[0-9]{0,4}[,_]?(?:\.[0-9]{1,3})?[a-zA-Z]?))?\}|[{}]")
        .expect("the pattern is valid")
});

pub(super) fn percent(state: &State, template: &Value, values: &Value) -> Result<Value> {
    if template.is_safe() {
        return Err(unsupported("formatting with a string that is marked safe"));
    }
    let kind = Type::of(values);
    let mut unused =
        if kind == Type::Tuple { types::items(state, values)? } else { vec![values.clone()] }.into_iter();
    let text = fill(state, &PERCENT, types::string(template)?, |field| {
        let (flags, letter) = (&field[2], field.get(3).map_or("", |letter| letter.as_str()));
        if &field[0] == "%%" {
            return Ok("%".into());
        }
        let value = match field.get(1) {
            Some(key) => Some(values.get_attr(key.as_str())?).filter(|value| !value.is_undefined()),
            None => unused.next(),
        };
        let value = value.ok_or_else(|| invalid(format!("there is no value for {}", &field[0])))?;
        let (letter, value) = match (letter, Type::of(&value)) {
            ("" | "%", _) => return Err(unsupported(&format!("the format {}", &field[0]))),
            ("s", _) => ("s", print::text(state, &value)?.into()),
            ("r", _) => ("s", print::repr(state, &value)?.into()),
            ("d" | "i" | "x" | "X" | "o", _) if flags.contains('.') => {
                return Err(unsupported("a precision for an integer"));
            }
            ("d" | "i", Type::Float) => ("d", types::truncate(types::float(&value)?)?),
            ("d" | "i" | "x" | "X" | "o", _) => (letter, types::integer(&value)?.into()),
            (_, kind) if kind.is_number() => (letter, types::float(&value)?.into()),
            _ => return Err(mismatch("a number", &value)),
        };
        formatting::format(FormatStyle::Printf, &format!("%{flags}{letter}"), &[value])
    })?;
    // Python takes anything with keys or indices for a mapping, which need not be used.
    if unused.next().is_some() && !matches!(kind, Type::Dict | Type::List | Type::Undefined) {
        return Err(invalid("the format does not use all of its values"));
    }
    Ok(text.into())
}

pub(super) fn braces(state: &State, template: &str, arguments: &[Value]) -> Result<String> {
    let (positional, named) = split_arguments(arguments)?;
    let mut unnamed = positional.iter();
    fill(state, &BRACES, template, |field| {
        let value = match (&field[0], field.get(1).map(|name| name.as_str())) {
            (doubled @ ("{{" | "}}"), _) => return Ok(doubled[..1].into()),
            (_, None) => return Err(unsupported(&format!("the format {template:.80}"))),
            (_, Some("")) => unnamed.next().cloned(),
            (_, Some(name)) => match name.parse::<usize>() {
                Ok(index) => positional.get(index).cloned(),
                Err(_) => named.as_ref().and_then(|named| named.peek(name).ok()),
            },
        };
        let value = value.ok_or_else(|| invalid(format!("there is no value for {}", &field[0])))?;
        let value = match field.get(2).map(|conversion| conversion.as_str()) {
            Some("r") => print::repr(state, &value)?.into(),
            Some(_) => print::text(state, &value)?.into(),
            None => value,
        };
        let specification = field.get(3).map_or("", |specification| specification.as_str());
        let value = match Type::of(&value) {
            _ if specification.is_empty() => return Ok(print::text(state, &value)?.into()),
            Type::Bool => types::integer(&value)?.into(),
            Type::Float if !specification.ends_with(char::is_alphabetic) => {
                return Err(unsupported("a format for a float with no letter, such as f, at its end"));
            }
            Type::Str if !specification.ends_with(',') => value,
            Type::Int | Type::Float => value,
            _ => return Err(mismatch("a value that fits the format", &value)),
        };
        formatting::format(FormatStyle::StrFormat, &format!("{{:{specification}}}"), &[value])
    })
}

/// Replaces each field of `template`.
fn fill(
    state: &State,
    fields: &Regex,
    template: &str,
    mut write: impl FnMut(&Captures) -> Result<String>,
) -> Result<String> {
    let (mut text, mut done) = (String::new(), 0);
    for field in fields.captures_iter(template) {
        let written = write(&field)?;
        charge_fuel(state, 64 + written.len())?;
        text.extend([&template[done..field.get_match().start()], &written]);
        done = field.get_match().end();
    }
    Ok(text + &template[done..])
}
