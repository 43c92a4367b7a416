//! JSON as Python writes it, which W&B uses: NaN, Infinity and -Infinity are bare words.

use std::fmt::Write;

use serde_json::{Map, Value};

use crate::journal::float;

pub(super) type Object = Map<String, Value>;

pub(super) fn object_to_string(object: &Object) -> String {
    let mut text = String::new();
    write_object(&mut text, object);
    text
}

pub(super) fn to_string(value: &Value) -> String {
    let mut text = String::new();
    write_value(&mut text, value);
    text
}

fn write_value(text: &mut String, value: &Value) {
    match (value, float::from_json(value)) {
        (_, Some(f64::INFINITY)) => text.push_str("Infinity"),
        (_, Some(f64::NEG_INFINITY)) => text.push_str("-Infinity"),
        (_, Some(x)) if x.is_nan() => text.push_str("NaN"),
        (Value::Object(object), _) => write_object(text, object),
        (Value::Array(items), _) => {
            text.push('[');
            for (i, item) in items.iter().enumerate() {
                text.push_str(if i > 0 { "," } else { "" });
                write_value(text, item);
            }
            text.push(']');
        }
        _ => write!(text, "{value}").expect("a string accepts any text"),
    }
}

fn write_object(text: &mut String, object: &Object) {
    text.push('{');
    for (i, (key, value)) in object.iter().enumerate() {
        text.push_str(if i > 0 { "," } else { "" });
        write_value(text, &key.as_str().into());
        text.push(':');
        write_value(text, value);
    }
    text.push('}');
}

/// Parses a field of a reply that holds JSON as a string. The result is null if it holds none.
pub(super) fn parse(field: &Value) -> Value {
    let (mut rest, mut standard) = (field.as_str().unwrap_or_default(), String::new());
    let (mut in_string, mut escaped) = (false, false);
    while let Some(c) = rest.chars().next() {
        if let Some(word) =
            ["NaN", "Infinity", "-Infinity"].iter().find(|word| !in_string && rest.starts_with(*word))
        {
            standard += &format!(r#"{{"{}":"{word}"}}"#, float::TAG);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        standard.push(c);
        rest = &rest[c.len_utf8()..];
    }
    serde_json::from_str(&standard).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bare_words_are_numbers_and_quoted_ones_are_text() {
        let text = r#"{"a":NaN,"b":[Infinity,-Infinity,-1.5],"NaN \" NaN\\":"é Infinity","c":{"d":null}}"#;
        let value = parse(&text.into());
        assert!(float::from_json(&value["a"]).unwrap().is_nan());
        assert_eq!(float::from_json(&value["b"][1]), Some(f64::NEG_INFINITY));
        assert_eq!(value["NaN \" NaN\\"], "é Infinity");
        assert_eq!(to_string(&value), text);
    }
}
