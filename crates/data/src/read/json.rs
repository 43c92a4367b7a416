//! JSON: a row on each line, an array of rows, indented rows one after another, or an object around the array.

use std::borrow::Cow;
use std::fmt;
use std::io::{BufRead, Read};
use std::ops::ControlFlow;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use regex::{Captures, Regex};
use serde::Deserializer as _;
use serde::de::{DeserializeSeed, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::text::each_line;
use super::{Body, MeteredReader, Record, RowMeter, Sink, newlines};
use crate::rows::{Fields, Schema};

/// This many bytes are examined to find the first row after any blank lines.
const HEAD_BYTES: u64 = 4096;

/// With a `field`, the rows are that member of the file's one object.
pub(super) fn read(mut input: impl BufRead, field: Option<&str>, sink: Sink) -> Result<()> {
    // The decoder's first read may give only three bytes.
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    let (start, input) = (head.trim_ascii_start(), head.chain(input));
    let is_array = start.starts_with(b"[");
    let is_indented = matches!(start, [b'{', rest @ ..] if starts_with_line_end(rest));
    if !is_array && !is_indented && field.is_none() {
        return each_line(input, sink, Body::Json);
    }

    let meter = RowMeter::default();
    let mut json = Deserializer::from_reader(MeteredReader { input, meter: &meter });
    let mut rows = Rows { meter: &meter, sink, stopped: false };
    let outcome = if let Some(field) = field {
        json.deserialize_map(OuterObject { field, rows: &mut rows }).and_then(|()| json.end())
    } else if is_array {
        json.deserialize_seq(&mut rows).and_then(|()| json.end())
    } else {
        json.into_iter().try_for_each(|row| rows.take(row?))
    };
    match outcome {
        Err(error) if !rows.stopped => {
            let line = if error.line() > 0 { error.line() as u64 } else { meter.newlines.get() + 1 };
            Err(explain(&error).context(format!("line {line}")))
        }
        _ => Ok(()),
    }
}

/// Whether only spaces and tabs come before the first line end.
fn starts_with_line_end(text: &[u8]) -> bool {
    text.iter().find(|byte| !b" \t".contains(byte)).is_some_and(|byte| b"\r\n".contains(byte))
}

struct Rows<'a> {
    meter: &'a RowMeter,
    sink: Sink<'a>,
    stopped: bool,
}

impl Rows<'_> {
    fn take(&mut self, row: Box<RawValue>) -> serde_json::Result<()> {
        let text = String::from(Box::<str>::from(row));
        let number = 1 + self.meter.newlines.get() - newlines(text.as_bytes());
        self.meter.row_bytes.set(0);
        match (self.sink)(Record { number, bytes: text.len(), body: Body::Json(text) }) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => {
                // An error is the only way out of a parser in the middle of an array.
                self.stopped = true;
                Err(serde_json::Error::custom("stopped"))
            }
        }
    }
}

impl<'de> Visitor<'de> for &mut Rows<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an array of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        while let Some(row) = array.next_element()? {
            self.take(row).map_err(A::Error::custom)?;
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Rows<'_> {
    type Value = ();

    fn deserialize<D: serde::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_seq(self)
    }
}

/// The object around the rows.
struct OuterObject<'a, 'b> {
    field: &'a str,
    rows: &'a mut Rows<'b>,
}

impl<'de> Visitor<'de> for OuterObject<'_, '_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "an object with the member `{}`, which the card names as `field`", self.field)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let (meter, mut is_found) = (self.rows.meter, false);
        while let Some(name) = object.next_key::<String>()? {
            if name == self.field {
                is_found = true;
                object.next_value_seed(&mut *self.rows)?;
            } else {
                meter.is_skipping.set(true);
                object.next_value::<IgnoredAny>()?;
                meter.is_skipping.set(false);
            }
            meter.row_bytes.set(0);
        }
        if is_found { Ok(()) } else { Err(A::Error::invalid_value(serde::de::Unexpected::Map, &self)) }
    }
}

/// Parses the fields of one row that training reads; the others need only be well formed.
pub(super) fn parse(text: &str, schema: &Schema) -> Result<Fields> {
    if text.trim_start().starts_with('"') {
        return Ok(Fields::text(serde_json::from_str(text).map_err(|error| explain(&error))?));
    }
    ensure!(text.trim_start().starts_with('{'), r#"a row must be a JSON object, such as {{"text": "..."}}"#);
    let without_nan;
    let members = match members(text) {
        Ok(members) => members,
        Err(error) => {
            without_nan = non_finite_to_null(text);
            members(&without_nan).map_err(|_| explain(&error))?
        }
    };
    let (names, values): (Vec<String>, Vec<&RawValue>) = members.into_iter().unzip();
    let columns = schema.locate(names)?;
    let value = |index: usize| serde_json::from_str(values[index].get()).map_err(|error| explain(&error));
    columns.row(columns.indices().map(value))
}

/// An object's members in the order written, unparsed.
fn members(text: &str) -> serde_json::Result<Vec<(String, &RawValue)>> {
    struct Members;
    impl<'de> Visitor<'de> for Members {
        type Value = Vec<(String, &'de RawValue)>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| object.next_entry().transpose()).collect()
        }
    }
    let mut json = Deserializer::from_str(text);
    let members = json.deserialize_map(Members)?;
    json.end().map(|()| members)
}

/// Python writes a missing number as `NaN`, which is not JSON.
fn non_finite_to_null(text: &str) -> Cow<'_, str> {
    static STRING_OR_NAN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"("(?:[^"\\]|\\.)*")|NaN|-?Infinity"#).expect("the pattern is valid"));
    STRING_OR_NAN.replace_all(text, |found: &Captures| {
        found.get(1).map_or("null", |string| string.as_str()).to_owned()
    })
}

/// Rewords the parser's error without its line number, which counts from the start of the row and not of the
/// file.
fn explain(error: &serde_json::Error) -> anyhow::Error {
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or_default();
    if error.is_io() {
        anyhow!("{cause}")
    } else if cause == "recursion limit exceeded" {
        anyhow!("lists and objects are nested deeper than the limit of 127 levels")
    } else if cause == "invalid unicode code point" {
        anyhow!("this is not UTF-8 text; save the file as UTF-8")
    } else {
        anyhow!("invalid JSON at column {}: {cause}", error.column())
    }
}
