//! Conversions between JSON values, Rust types and JSON text.

use std::io;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) fn text(value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        other => Err(unexpected(&other, "text")),
    }
}

/// Parses a string as JSON, since a table's cell holds a list or an object as text. Other values are unchanged.
pub(crate) fn parse_if_text(value: Value) -> Result<Value> {
    match value {
        Value::String(text) => {
            serde_json::from_str(&text).context("found text that is not a list or object in JSON")
        }
        other => Ok(other),
    }
}

pub(crate) fn typed<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(parse_if_text(value)?).map_err(|error| anyhow!("{:.200}", error.to_string()))
}

/// Whether a value is null, blank text, or a list or an object with nothing in it.
pub(crate) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => ["", "[]", "null"].contains(&text.trim()),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

pub(crate) fn unexpected(value: &Value, expected: &str) -> anyhow::Error {
    let found = match value {
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "an object".into(),
        Value::String(_) => "text".into(),
        scalar => scalar.to_string(),
    };
    anyhow!("expected {expected}, found {found}")
}

/// Writes JSON with a space after each comma and colon, as Python's `json.dumps` and the `tojson` filter do.
pub(crate) fn python_json(value: &Value) -> String {
    struct Spaced;
    impl serde_json::ser::Formatter for Spaced {
        fn begin_array_value<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
            out.write_all(if first { b"" } else { b", " })
        }

        fn begin_object_key<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
            self.begin_array_value(out, first)
        }

        fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
            out.write_all(b": ")
        }
    }
    let mut json = serde_json::Serializer::with_formatter(Vec::new(), Spaced);
    value.serialize(&mut json).expect("a value can be written to memory");
    String::from_utf8(json.into_inner()).expect("JSON is UTF-8")
}
