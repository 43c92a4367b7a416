//! Python's `str` and `repr`, and the escaping of `Markup`.

use std::borrow::Cow;
use std::sync::LazyLock;

use minijinja::{State, Value};
use regex::{Captures, Regex};

use super::types::{self, Type, View};
use super::{MAX_DEPTH, Result, charge_fuel, invalid, unsupported};

/// What `repr` may escape: quotes, the backslash, and all that is not printable.
static ESCAPED: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"['\\[\p{C}\p{Z}--[ ]]]").expect("the pattern is valid"));

/// Printing a value takes about as long as making this many bytes.
const VALUE_BYTES: usize = 512;

/// `str(value)`.
pub(super) fn text<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if value.is_undefined() => Ok("".into()),
        None => repr(state, value).map(Cow::from),
    }
}

pub(super) fn repr(state: &State, value: &Value) -> Result<String> {
    let mut out = String::new();
    write_repr(state, &mut out, value, 0)?;
    Ok(out)
}

fn write_repr(state: &State, out: &mut String, value: &Value, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(invalid("the value is nested too deeply to print"));
    }
    let mut write_items = |open: &str, close: &str| {
        out.push_str(open);
        for (index, item) in types::items(state, value)?.iter().enumerate() {
            out.push_str(if index > 0 { ", " } else { "" });
            write_repr(state, out, item, depth + 1)?;
            if Type::of(value) == Type::Dict {
                out.push_str(": ");
                write_repr(state, out, &value.get_item(item)?, depth + 1)?;
            }
        }
        out.push_str(close);
        Ok(())
    };
    if let Some(view) = value.downcast_object_ref::<View>() {
        return write_items(&format!("dict_{}([", view.method), "])");
    }
    let plain = match Type::of(value) {
        Type::List => return write_items("[", "]"),
        Type::Tuple => return write_items("(", if value.len() == Some(1) { ",)" } else { ")" }),
        Type::Dict => return write_items("{", "}"),
        Type::Undefined => "Undefined".into(),
        Type::None | Type::Bool | Type::Int => value.to_string(),
        Type::Float => float_repr(types::float(value)?),
        Type::Str if value.is_safe() => format!("Markup({})", quote(types::string(value)?)),
        Type::Str => quote(types::string(value)?),
        other => return Err(unsupported(&format!("printing a {other:?}"))),
    };
    // A template can nest one list in itself many times over, so the output costs fuel as it grows.
    charge_fuel(state, plain.len() + VALUE_BYTES)?;
    out.push_str(&plain);
    Ok(())
}

fn quote(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped =
        ESCAPED.replace_all(text, |found: &Captures| match found[0].chars().next().unwrap_or_default() {
            '\'' if quote == '"' => "'".into(),
            character @ ('\'' | '\\' | '\n' | '\r' | '\t') => character.escape_default().to_string(),
            character @ ..='\u{ff}' => format!("\\x{:02x}", u32::from(character)),
            character @ ..='\u{ffff}' => format!("\\u{:04x}", u32::from(character)),
            character => format!("\\U{:08x}", u32::from(character)),
        });
    format!("{quote}{escaped}{quote}")
}

/// The shortest digits that read back, with an exponent below 1e-4 and from 1e16.
pub(super) fn float_repr(number: f64) -> String {
    let shortest = format!("{number:?}");
    match shortest.split_once('e') {
        Some((digits, exponent)) => format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default()),
        None => shortest.to_lowercase(),
    }
}

pub(super) fn escape_html(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    entities.iter().fold(text.to_owned(), |text, &(character, entity)| text.replace(character, entity))
}

/// Returns `text` as the same kind of string as `original`, since whatever is made from `Markup` is `Markup`.
pub(super) fn keep_markup(original: &Value, text: impl AsRef<str>) -> Value {
    if original.is_safe() { Value::from_safe_string(text.as_ref().into()) } else { text.as_ref().into() }
}
