//! The methods of Python's strings.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use minijinja::value::{StringInput, Tuple};
use minijinja::{ErrorKind, State, Value, filters};
use regex::Regex;

use super::print::keep_markup;
use super::types::{self, Type};
use super::{Argument, Result, bind, charge_fuel, format, invalid, unsupported};

static LETTERS: LazyLock<Regex> = LazyLock::new(|| whole(r"\p{L}"));
static LETTERS_OR_NUMBERS: LazyLock<Regex> = LazyLock::new(|| whole(r"[\p{L}\p{N}]"));
static DECIMALS: LazyLock<Regex> = LazyLock::new(|| whole(r"\p{Nd}"));
/// Python counts some of these characters as digits or as numeric, by Unicode tables that `regex` lacks.
static PERHAPS_NUMERIC: LazyLock<Regex> = LazyLock::new(|| whole(r"[\p{N}\p{Han}]"));

fn whole(class: &str) -> Regex {
    Regex::new(&format!("^{class}+$")).expect("the pattern is valid")
}

pub(super) fn call(state: &State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value> {
    let text = types::string(value)?;
    Ok(match name {
        "replace" | "join" | "format" | "center" | "ljust" | "rjust" if value.is_safe() => {
            return Err(unsupported(&format!("`{name}` of a string that is marked safe")));
        }
        "strip" | "lstrip" | "rstrip" => {
            let [set] = bind(arguments, [""])?;
            keep_markup(value, strip(text, name, set.optional_string()?))
        }
        "split" | "rsplit" => {
            let [separator, limit] = bind(arguments, ["sep", "maxsplit"])?;
            let splits = usize::try_from(limit.integer_or(-1)?).unwrap_or(usize::MAX);
            let parts = split(text, separator.optional_string()?, splits, name == "rsplit")?;
            parts.into_iter().map(|part| keep_markup(value, part)).collect()
        }
        "splitlines" => {
            let [keep_ends] = bind(arguments, ["keepends"])?;
            lines(text, keep_ends.is_true()).into_iter().map(|line| keep_markup(value, line)).collect()
        }
        "partition" | "rpartition" => {
            let [separator] = bind(arguments, [""])?;
            let separator = separator.string()?;
            let parts = match split(text, Some(separator), 1, name == "rpartition")?[..] {
                [left, right] => [left, separator, right],
                _ if name == "partition" => [text, "", ""],
                _ => ["", "", text],
            };
            Tuple::from(parts.map(|part| keep_markup(value, part))).into()
        }
        "removeprefix" | "removesuffix" => {
            let [affix] = bind(arguments, [""])?;
            let affix = affix.string()?;
            let rest =
                if name == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) };
            keep_markup(value, rest.unwrap_or(text))
        }
        "startswith" | "endswith" | "count" | "find" | "rfind" | "index" | "rindex" => {
            search(state, text, name, arguments)?
        }
        "replace" => {
            let [old, new, count] = bind(arguments, ["", "", ""])?;
            replace(state, text, old.string()?, new.string()?, count.integer_or(-1)?)?
        }
        "join" => {
            let [parts] = bind(arguments, [""])?;
            let parts = types::items(state, parts.required()?)?;
            join(state, &parts.iter().map(types::string).collect::<Result<Vec<_>>>()?, text)?.into()
        }
        "format" => format::braces(state, text, arguments)?.into(),
        "center" | "ljust" | "rjust" | "zfill" => {
            let [width, fill] = bind(arguments, ["", ""])?;
            let fill = fill.optional_string()?.unwrap_or(" ");
            keep_markup(value, pad(state, text, name, types::integer(width.required()?)?, fill)?)
        }
        _ => bind(arguments, []).and_then(|[]| without_arguments(state, value, text, name))?,
    })
}

fn without_arguments(state: &State, value: &Value, text: &str, name: &str) -> Result<Value> {
    Ok(match name {
        "upper" => keep_markup(value, text.to_uppercase()),
        "lower" => keep_markup(value, text.to_lowercase()),
        "casefold" if text.is_ascii() => keep_markup(value, text.to_lowercase()),
        "capitalize" => filters::capitalize(StringInput::new(state, value)?),
        "title" => {
            let mut title = String::new();
            for word in text.split_inclusive(|letter: char| !letter.is_lowercase() && !letter.is_uppercase())
            {
                title += &filters::capitalize(StringInput::new(state, &word.into())?).to_string();
            }
            keep_markup(value, title)
        }
        "isalpha" => LETTERS.is_match(text).into(),
        "isalnum" => LETTERS_OR_NUMBERS.is_match(text).into(),
        "isdigit" | "isnumeric" if PERHAPS_NUMERIC.is_match(text) && !DECIMALS.is_match(text) => {
            return Err(unsupported(&format!("`{name}` of {text:.20}")));
        }
        "isdecimal" | "isdigit" | "isnumeric" => DECIMALS.is_match(text).into(),
        "isascii" => text.is_ascii().into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "islower" => is_lower(text).into(),
        "isupper" => is_upper(text).into(),
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}

pub(super) fn is_lower(text: &str) -> bool {
    text.contains(char::is_lowercase) && !text.contains(char::is_uppercase)
}

pub(super) fn is_upper(text: &str) -> bool {
    text.contains(char::is_uppercase) && !text.contains(char::is_lowercase)
}

/// Python counts four ASCII separators as space.
pub(super) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

pub(super) fn strip<'a>(text: &'a str, method: &str, set: Option<&str>) -> &'a str {
    // A template may make both the text and the set very long, and is not charged for searching.
    let set: Option<BTreeSet<char>> = set.map(|set| set.chars().collect());
    let is_stripped =
        |character| set.as_ref().map_or_else(|| is_space(character), |set| set.contains(&character));
    let text = if method == "rstrip" { text } else { text.trim_start_matches(is_stripped) };
    if method == "lstrip" { text } else { text.trim_end_matches(is_stripped) }
}

fn split<'a>(text: &'a str, separator: Option<&str>, splits: usize, from_end: bool) -> Result<Vec<&'a str>> {
    let mut parts: Vec<&str> = match separator {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_end => text.rsplitn(splits.saturating_add(1), separator).collect(),
        Some(separator) => text.splitn(splits.saturating_add(1), separator).collect(),
        None => {
            let (mut words, mut rest) = (Vec::new(), text);
            loop {
                rest = strip(rest, if from_end { "rstrip" } else { "lstrip" }, None);
                let halves = match from_end {
                    true => rest.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
                    false => rest.split_once(is_space),
                };
                let Some((word, others)) = halves.filter(|_| words.len() < splits) else { break };
                words.push(word);
                rest = others;
            }
            words.extend(Some(rest).filter(|rest| !rest.is_empty()));
            words
        }
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

/// `text.splitlines(keep_ends)`.
pub(super) fn lines(mut text: &str, keep_ends: bool) -> Vec<&str> {
    let is_break =
        |character| matches!(character, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while let Some((at, found)) = text.match_indices(is_break).next() {
        let end = at + if text[at..].starts_with("\r\n") { 2 } else { found.len() };
        lines.push(&text[..if keep_ends { end } else { at }]);
        text = &text[end..];
    }
    lines.extend(Some(text).filter(|text| !text.is_empty()));
    lines
}

/// The methods that look for something in `text[start:end]`.
fn search(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<Value> {
    let [needle, start, end] = bind(arguments, ["", "", ""])?;
    let (mut skipped, mut part) = (0, Some(text));
    if start.is_some() {
        let length = text.chars().count() as i64;
        let place = |index: i64| (if index < 0 { (index + length).max(0) } else { index }) as usize;
        let offset = |index| text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset);
        let end = place(end.integer_or(length)?.min(length));
        skipped = place(start.integer_or(0)?);
        part = (skipped <= end).then(|| &text[offset(skipped)..offset(end)]);
    }
    if let "startswith" | "endswith" = method {
        let needle = needle.required()?;
        let affixes =
            if Type::of(needle) == Type::Tuple { types::items(state, needle)? } else { vec![needle.clone()] };
        let affixes = affixes.iter().map(types::string).collect::<Result<Vec<_>>>()?;
        let has = |part: &str, affix| {
            if method == "endswith" { part.ends_with(affix) } else { part.starts_with(affix) }
        };
        return Ok(affixes.iter().any(|&affix| part.is_some_and(|part| has(part, affix))).into());
    }
    let needle = needle.string()?;
    if method == "count" {
        return Ok(part.map_or(0, |part| part.matches(needle).count()).into());
    }
    let found = part.and_then(|part| {
        let offset = if method.starts_with('r') { part.rfind(needle) } else { part.find(needle) }?;
        Some(skipped + part[..offset].chars().count())
    });
    match found {
        Some(index) => Ok(index.into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("substring not found")),
    }
}

/// A negative `count` means no limit.
pub(super) fn replace(state: &State, text: &str, old: &str, new: &str, count: i64) -> Result<Value> {
    let count = text.matches(old).take(usize::try_from(count).unwrap_or(usize::MAX)).count();
    charge_fuel(state, count.saturating_mul(new.len()))?;
    Ok(text.replacen(old, new, count).into())
}

pub(super) fn join<S: std::borrow::Borrow<str>>(
    state: &State,
    parts: &[S],
    separator: &str,
) -> Result<String> {
    charge_fuel(state, parts.iter().map(|part| part.borrow().len() + separator.len()).sum())?;
    Ok(parts.join(separator))
}

pub(super) fn pad(state: &State, text: &str, method: &str, width: i64, fill: &str) -> Result<String> {
    if fill.chars().count() != 1 {
        return Err(invalid("the fill must be one character"));
    }
    let width = usize::try_from(width).unwrap_or_default();
    let margin = width.saturating_sub(text.chars().count());
    charge_fuel(state, margin.saturating_mul(fill.len()))?;
    let left = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok([sign, &"0".repeat(margin), digits].concat());
        }
        "ljust" => 0,
        "rjust" => margin,
        // An odd margin's spare character goes left if the width is odd.
        _ => margin / 2 + (margin & width & 1),
    };
    Ok([&fill.repeat(left), text, &fill.repeat(margin - left)].concat())
}

/// Returns `width` if it is a string, and otherwise that many spaces.
pub(super) fn indentation(state: &State, width: &Value) -> Result<String> {
    match width.as_str() {
        Some(text) => Ok(text.into()),
        None => pad(state, "", "ljust", types::integer(width)?, " "),
    }
}
