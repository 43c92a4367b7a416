//! `tojson`, which in transformers is Python's `json.dumps`.

use minijinja::{State, Value};

use super::types::{self, Type};
use super::{Argument, MAX_DEPTH, Result, bind, charge_fuel, invalid, list_filters, print, strings};

pub(super) fn tojson(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.given().map(|width| strings::indentation(state, width)).transpose()?;
    let separators = separators.given().map(|pair| types::items(state, pair)).transpose()?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (types::string(comma)?, types::string(colon)?),
        Some(_) => return Err(invalid("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let (ensure_ascii, sort_keys) = (ensure_ascii.is_true(), sort_keys.is_true());
    let mut json = String::new();
    JsonWriter { state, ensure_ascii, sort_keys, indent, comma, colon }.write(&mut json, value, 0)?;
    Ok(json.into())
}

struct JsonWriter<'a> {
    state: &'a State<'a, 'a>,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: &'a str,
    colon: &'a str,
}

impl JsonWriter<'_> {
    fn write(&self, json: &mut String, value: &Value, depth: usize) -> Result<()> {
        // A template can nest one list in itself many times over, so the output costs fuel as it grows.
        let spacing =
            self.comma.len() + self.colon.len() + self.indent.as_ref().map_or(0, String::len) * depth;
        charge_fuel(self.state, value.as_str().map_or(0, str::len) + spacing)?;
        if depth > MAX_DEPTH {
            return Err(invalid("tojson: the value is nested too deeply"));
        }
        match Type::of(value) {
            Type::Str => self.write_string(json, types::string(value)?),
            Type::List | Type::Tuple | Type::Dict => self.write_container(json, value, depth)?,
            _ => json.push_str(&scalar(value)?),
        }
        Ok(())
    }

    fn write_container(&self, json: &mut String, value: &Value, depth: usize) -> Result<()> {
        let is_dict = Type::of(value) == Type::Dict;
        let mut items = types::items(self.state, value)?;
        if is_dict && self.sort_keys {
            list_filters::sort_by_key(self.state, &mut items, |key| key, false)?;
        }
        json.push(if is_dict { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                json.push_str(self.comma);
            }
            self.break_line(json, depth + 1);
            if is_dict {
                let key = if item.as_str().is_some() { item } else { &scalar(item)?.into() };
                self.write(json, key, depth + 1)?;
                json.push_str(self.colon);
                self.write(json, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(json, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.break_line(json, depth);
        }
        json.push(if is_dict { '}' } else { ']' });
        Ok(())
    }

    fn break_line(&self, json: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            json.push('\n');
            json.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, json: &mut String, text: &str) {
        let quoted = serde_json::Value::from(text).to_string();
        json.push_str(&if self.ensure_ascii { ascii_escaped(&quoted) } else { quoted });
    }
}

/// Escapes the characters that only `ensure_ascii` does.
pub(in crate::chat) fn ascii_escaped(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character > '~' {
            escaped.push_str(&unicode_escape(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Returns `\uXXXX` for each UTF-16 unit of `character`.
pub(in crate::chat) fn unicode_escape(character: char) -> String {
    character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match Type::of(value) {
        Type::None => "null".into(),
        Type::Bool => value.is_true().to_string(),
        Type::Int => value.to_string(),
        Type::Float => {
            print::float_repr(types::float(value)?).replace("inf", "Infinity").replace("nan", "NaN")
        }
        other => return Err(invalid(format!("tojson: a value that is {other:?} has no JSON form"))),
    })
}
