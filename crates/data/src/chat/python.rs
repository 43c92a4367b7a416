//! The Jinja environment of transformers: its globals and filters, and Python's ways with text and numbers.

use std::collections::BTreeSet;
use std::fmt::Write;

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use super::TemplateTime;

/// Bounds one rendering: a unit is an instruction, or 64 bytes made. A stock template spends about 50 a message.
const FUEL: u64 = 10_000_000;
/// As deep as a row can nest, with room for what a template wraps around it.
const MAX_JSON_DEPTH: usize = 160;

/// An environment with no loader, so that a template can name no file.
pub(super) fn environment(time: Option<TemplateTime>) -> Result<Environment<'static>> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(method);
    jinja.set_formatter(|out, state, value| match float(value) {
        Some(number) => Ok(out.write_str(&float_repr(number))?),
        None => minijinja::escape_formatter(out, state, value),
    });
    jinja.add_filter("string", |value: &Value| float(value).map_or_else(|| value.to_string(), float_repr));
    jinja.add_filter("trim", |value: &Value, set: Option<&str>| {
        value.to_string().trim_matches(stripped_by(set)).to_owned()
    });
    jinja.add_filter("tojson", tojson);
    for name in ["iterable", "sequence"] {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        jinja.add_test(name, |value: &Value| {
            matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
        });
    }
    jinja.add_function("raise_exception", |message: &Value| Err::<Value, _>(invalid(message.to_string())));
    if let Some(now) = time.map(TemplateTime::zoned).transpose()? {
        jinja.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &now).map_err(|error| invalid(error.to_string()))
        });
    }
    Ok(jinja)
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Whether `str.strip(set)` removes a character. Python counts four ASCII separators as space.
fn stripped_by(set: Option<&str>) -> impl Fn(char) -> bool {
    // A template may make both the text and the set very long, and is not charged for searching.
    let set: Option<BTreeSet<char>> = set.map(|set| set.chars().collect());
    move |character| match &set {
        Some(set) => set.contains(&character),
        None => character.is_whitespace() || ('\x1c'..='\x1f').contains(&character),
    }
}

/// The string methods that `minijinja_contrib` lacks, or has with Rust's idea of space.
fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let text = value.as_str();
    Ok(match (text, name) {
        (Some(text), "strip" | "lstrip" | "rstrip") => {
            let (set,): (Option<&str>,) = from_args(arguments)?;
            let stripped = &stripped_by(set);
            let text = if name == "rstrip" { text } else { text.trim_start_matches(stripped) };
            if name == "lstrip" { text } else { text.trim_end_matches(stripped) }.into()
        }
        (Some(text), "removeprefix" | "removesuffix") => {
            let (affix,): (&str,) = from_args(arguments)?;
            if name == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) }
                .unwrap_or(text)
                .into()
        }
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(arguments)?;
            let (halves, whole) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            Tuple::from(halves.map_or(whole, |(left, right)| [left, separator, right]).map(Value::from))
                .into()
        }
        (Some(text), "rsplit") => {
            let (separator, limit): (&str, Option<i64>) = from_args(arguments)?;
            let count =
                limit.and_then(|limit| usize::try_from(limit).ok()).map_or(usize::MAX, |limit| limit + 1);
            text.rsplitn(count, separator).collect::<Vec<_>>().into_iter().rev().collect()
        }
        (Some(text), "index") => {
            let (needle,): (&str,) = from_args(arguments)?;
            text[..text.find(needle).ok_or_else(|| invalid("substring not found"))?].chars().count().into()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    })
}

fn float(value: &Value) -> Option<f64> {
    (value.is_number() && !value.is_integer()).then(|| f64::try_from(value.clone()).ok()).flatten()
}

/// `repr(number)`: the shortest digits that read back, with an exponent below 1e-4 and from 1e16.
fn float_repr(number: f64) -> String {
    let shortest = format!("{number:?}");
    match shortest.split_once('e') {
        Some((digits, exponent)) => format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default()),
        None => shortest.to_lowercase(),
    }
}

/// `json.dumps`, with the parameters and defaults that transformers gives the filter.
fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let is_on = |name| Ok::<_, Error>(options.get::<Option<Value>>(name)?.is_some_and(|flag| flag.is_true()));
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(indent) if indent.is_number() => Some(" ".repeat(usize::from(u8::try_from(indent)?))),
        indent => indent.map(|indent| indent.to_string()),
    };
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(invalid("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = is_on("ensure_ascii")? || ensure_ascii.is_some_and(|flag| flag.is_true());
    let style = JsonStyle { state, ensure_ascii, sort_keys: is_on("sort_keys")?, indent, comma, colon };
    options.assert_all_used()?;
    let mut json = String::new();
    style.write(&mut json, value, 0)?;
    Ok(json)
}

struct JsonStyle<'a> {
    state: &'a State<'a, 'a>,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl JsonStyle<'_> {
    fn write(&self, json: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        // A template can nest one list in itself many times over, so the output is paid for as it grows.
        let spacing =
            self.comma.len() + self.colon.len() + self.indent.as_ref().map_or(0, String::len) * depth;
        self.state.consume_fuel(1 + (value.as_str().map_or(0, str::len) + spacing) as u64 / 64)?;
        if depth > MAX_JSON_DEPTH {
            return Err(invalid("tojson: the value is nested too deeply"));
        }
        match value.kind() {
            ValueKind::None => json.push_str("null"),
            ValueKind::Bool => write!(json, "{}", value.is_true())?,
            ValueKind::Number => json.push_str(&float(value).map_or_else(|| value.to_string(), float_repr)),
            ValueKind::String => self.write_string(json, value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_container(json, value, depth)?
            }
            kind => return Err(invalid(format!("tojson: a value that is {kind} has no JSON form"))),
        }
        Ok(())
    }

    fn write_container(&self, json: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                json.push_str(&self.comma);
            }
            self.break_line(json, depth + 1);
            if is_map {
                self.write(json, &item.to_string().into(), depth + 1)?;
                json.push_str(&self.colon);
                self.write(json, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(json, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.break_line(json, depth);
        }
        json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn break_line(&self, json: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            json.push('\n');
            json.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, json: &mut String, text: &str) -> std::fmt::Result {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                character
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .try_for_each(|unit| write!(json, "\\u{unit:04x}"))?;
            } else {
                json.push(character);
            }
        }
        Ok(())
    }
}
