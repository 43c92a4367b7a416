//! The kinds of value that flags take. One parser serves the command line, where everything is text, and files.

use anyhow::{Result, anyhow, bail};
use bytesize::ByteSize;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A boolean that accelerate takes bare, so that SCRIPT may follow it.
    Switch,
    /// A boolean that may be given bare, or with a value.
    Bool,
    /// An integer with this minimum.
    Integer(i64),
    /// A positive integer, or `None`.
    Limit,
    /// A number of 0 or more.
    Number,
    /// A number from 0 up to, but not including, 1.
    Fraction,
    /// A whole number of steps, or below 1 a share of the run.
    Steps,
    /// A number of bytes, written with a unit.
    Size,
    Text,
    /// A value that may hold a token, and so is never kept or shown.
    Secret,
    /// One of these words, in any case.
    Choice(&'static [&'static str]),
    /// One or more of these words, in any case.
    Choices(&'static [&'static str]),
    /// One or more numbers, of either sign.
    Numbers,
    /// One or more words.
    List,
    /// One or more regular expressions, which may hold commas.
    Patterns,
    /// A list that may also be a bare switch, which reads as the one word `true`.
    Words,
    /// A JSON object; in a file, a mapping.
    Object,
    /// A list of mappings, which only a file can give.
    Mappings,
    /// An object, or a file that holds one, whose keys are the flags that start with this prefix.
    Group(&'static str),
}

pub(super) const INTEGER: Kind = Kind::Integer(i64::MIN);
pub(super) const COUNT: Kind = Kind::Integer(0);
pub(super) const POSITIVE: Kind = Kind::Integer(1);

impl Kind {
    /// The error continues a sentence that starts with the flag's name and value.
    pub fn parse(self, raw: &Value) -> Result<Value> {
        // Files write a single value as a list too.
        let text = match raw.as_array().map(Vec::as_slice) {
            Some([only]) => scalar_text(only),
            _ => scalar_text(raw),
        };
        let text = text.as_deref();
        let number =
            text.and_then(|text| text.trim().parse::<f64>().ok()).filter(|number| number.is_finite());
        let value = match self {
            Self::Switch | Self::Bool => text.and_then(parse_bool).map(Value::from),
            Self::Integer(min) => text.and_then(parse_integer).filter(|&n| n >= min).map(Value::from),
            Self::Limit if is_none(raw) => Some(Value::Null),
            Self::Limit => text.and_then(parse_integer).filter(|&n| n >= 1).map(Value::from),
            Self::Number => number.filter(|&n| n >= 0.0).map(Value::from),
            Self::Fraction => number.filter(|n| (0.0..1.0).contains(n)).map(Value::from),
            Self::Steps => match text.and_then(parse_integer) {
                Some(count) => (count >= 0).then(|| count.into()),
                None => number.filter(|n| (0.0..1.0).contains(n)).map(Value::from),
            },
            // A size below 1MB is almost certainly missing its unit.
            Self::Size => text
                .and_then(|text| text.parse::<ByteSize>().ok())
                .filter(|&size| size >= ByteSize::mb(1))
                .map(|size| size.0.into()),
            // YAML has already turned `1e-4` and `1.10` into floats, which loses their spelling.
            Self::Text if raw.is_f64() => bail!("was read as a number; put it in quotes."),
            Self::Text => text.map(Value::from),
            Self::Secret => Some(if is_unset(raw) { Value::Null } else { "(hidden)".into() }),
            Self::Choice(choices) => return parse_choice(choices, raw),
            Self::Choices(choices) => match parse_words(raw, &[' ', ',']) {
                Some(Value::Array(words)) if !words.is_empty() => {
                    return words.iter().map(|word| parse_choice(choices, word)).collect();
                }
                _ => None,
            },
            Self::Numbers => parse_numbers(raw),
            Self::List | Self::Words => parse_words(raw, &[' ', ',']),
            Self::Patterns => parse_words(raw, &[' ']),
            Self::Object | Self::Group(_) => match raw {
                Value::String(text) => serde_json::from_str(text).ok().filter(Value::is_object),
                _ => Some(raw.clone()).filter(Value::is_object),
            },
            Self::Mappings => {
                raw.as_array().filter(|list| list.iter().all(Value::is_object)).cloned().map(Value::from)
            }
        };
        value.ok_or_else(|| anyhow!("must be {}.", self.describe()))
    }

    pub(crate) fn describe(self) -> String {
        match self {
            Self::Switch | Self::Bool => "true or false",
            Self::Integer(i64::MIN) => "a whole number",
            Self::Integer(min) => return format!("a whole number, {min} or more"),
            Self::Limit => "a whole number, 1 or more, or None",
            Self::Number => "a number, 0 or more",
            Self::Fraction => "a number from 0 to below 1",
            Self::Steps => "a whole number of steps, or a share of the run below 1",
            Self::Size => "a size of at least 1MB, such as 16GB or 80GiB",
            Self::Text | Self::Secret => "text",
            Self::Choice(choices) => return format!("one of {}", choices.join(", ")),
            Self::Choices(choices) => return format!("one or more of {}", choices.join(", ")),
            Self::Numbers => "a list of numbers",
            Self::List | Self::Words => "a list of words",
            Self::Patterns => "a list of regular expressions",
            Self::Object | Self::Group(_) => r#"a JSON object, such as '{"key": 1}'"#,
            Self::Mappings => "a list of mappings in a --config file",
        }
        .to_owned()
    }
}

pub(crate) fn scalar_text(raw: &Value) -> Option<String> {
    match raw {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(raw.to_string()),
        _ => None,
    }
}

/// Takes transformers' spellings, and YAML's `on` and `off`.
pub(crate) fn parse_bool(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" | "on" => Some(true),
        "false" | "f" | "no" | "n" | "0" | "off" => Some(false),
        _ => None,
    }
}

/// Also takes Python's `20_000`, and `1e8` and `10.0` as far as a float holds whole numbers exactly.
fn parse_integer(text: &str) -> Option<i64> {
    let text = text.trim().replace('_', "");
    let whole = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
    text.parse().ok().or_else(|| text.parse().ok().filter(whole).map(|number| number as i64))
}

pub(super) fn is_none(raw: &Value) -> bool {
    raw.is_null() || raw.as_str().is_some_and(|text| ["none", "null"].contains(&text.to_lowercase().as_str()))
}

/// Whether `raw` is one of the ways in which scripts and generated files leave a flag unused.
pub(crate) fn is_unset(raw: &Value) -> bool {
    match raw {
        Value::Array(list) => list.iter().all(is_unset),
        Value::Object(map) => map.is_empty(),
        _ => {
            is_none(raw)
                || scalar_text(raw).is_some_and(|text| text.is_empty() || parse_bool(&text) == Some(false))
        }
    }
}

fn parse_choice(choices: &[&str], raw: &Value) -> Result<Value> {
    let text = scalar_text(raw).unwrap_or_default();
    // Python reads a bare `no` in YAML as false, and writes it back so.
    let matches = |choice: &str| choice.eq_ignore_ascii_case(&text) || (choice == "no" && raw == false);
    if let Some(choice) = choices.iter().find(|choice| matches(choice)) {
        return Ok((*choice).into());
    }
    bail!("is refused: the choices are {}.", choices.join(", "))
}

fn parse_words(raw: &Value, separators: &[char]) -> Option<Value> {
    // `wandb agent` writes a list as Python prints it. The quote tells that from a regular expression.
    if let Some(list) = raw.as_str().filter(|text| text.starts_with("['") && text.ends_with("']")) {
        return parse_words(&serde_saphyr::from_str(list).ok()?, separators);
    }
    let items = raw.as_array().map_or(std::slice::from_ref(raw), Vec::as_slice);
    let items = items.iter().map(scalar_text).collect::<Option<Vec<_>>>()?;
    Some(
        items.iter().flat_map(|item| split_words(item, separators)).filter(|word| !word.is_empty()).collect(),
    )
}

/// The comma of a regular expression's `{1,2}` separates nothing.
fn split_words<'a>(text: &'a str, separators: &[char]) -> Vec<&'a str> {
    let mut is_in_braces = false;
    let separates = |character: char| {
        is_in_braces = character == '{' || is_in_braces && character != '}';
        !is_in_braces && separators.contains(&character)
    };
    text.split(separates).collect()
}

fn parse_numbers(raw: &Value) -> Option<Value> {
    // `wandb agent` writes a list in brackets.
    let words = parse_words(raw, &[' ', ',', '[', ']'])?;
    let number = |word: &Value| word.as_str()?.parse::<f64>().ok().filter(|number| number.is_finite());
    words.as_array().filter(|words| !words.is_empty())?.iter().map(number).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_and_typed_values_agree() {
        for (kind, spellings, value) in [
            (Kind::Bool, json!(["True", "t", "YES", "1", 1, true]), json!(true)),
            (Kind::Switch, json!(["False", "f", "no", "0", 0, false]), json!(false)),
            (Kind::Integer(0), json!(["100", "1_00", "1e2", 100, 100.0]), json!(100)),
            (Kind::Number, json!(["2e-5", "0.00002", 2e-5]), json!(2e-5)),
            (Kind::Steps, json!(["10", "10.0", 10]), json!(10)),
            (Kind::Steps, json!([".25", 0.25]), json!(0.25)),
            (Kind::Size, json!(["1.5GB", "1500 mb", "1.5G", 1_500_000_000]), json!(1_500_000_000)),
            (Kind::Text, json!(["all", ["all"]]), json!("all")),
            (Kind::Limit, json!(["None", "null", null]), json!(null)),
            (Kind::Choice(&["no", "steps"]), json!(["NO", false]), json!("no")),
            (Kind::Patterns, json!(["a{1,2} b", ["a{1,2}", "b"]]), json!(["a{1,2}", "b"])),
            (Kind::List, json!(["a{1,2},b", ["a{1,2}", "b"]]), json!(["a{1,2}", "b"])),
            (Kind::List, json!(["a b", "a,b", "['a', 'b']", ["a", "b"]]), json!(["a", "b"])),
            (Kind::Choices(&["a", "b"]), json!(["A b", "['a', 'b']", ["a", "b"]]), json!(["a", "b"])),
            (Kind::Numbers, json!(["1 -.5", "[1.0, -0.5]", [1, -0.5], ["1", "-5e-1"]]), json!([1.0, -0.5])),
            (Kind::Object, json!([r#"{"a": 1}"#, {"a": 1}]), json!({"a": 1})),
        ] {
            for raw in spellings.as_array().unwrap() {
                assert_eq!(kind.parse(raw).unwrap(), value, "{kind:?} {raw}");
            }
        }
    }

    #[test]
    fn values_out_of_range_are_errors() {
        for (kind, spellings) in [
            (Kind::Bool, json!(["maybe", 2, []])),
            (Kind::Integer(1), json!(["0", "1.5", "1e30", "", true])),
            (Kind::Number, json!(["nan", "inf", "-1e-5"])),
            (Kind::Fraction, json!([1, -0.1])),
            (Kind::Steps, json!([1.5, -1])),
            (Kind::Limit, json!([0])),
            (Kind::Choices(&["a"]), json!(["a b", "", []])),
            (Kind::Numbers, json!(["1 nan", "inf", "one", []])),
            (Kind::Size, json!([24, "-1GB", "lots"])),
            (Kind::Text, json!([["a", "b"], {"a": 1}])),
            (Kind::Object, json!(["[1]", "{'a': 1}"])),
        ] {
            for raw in spellings.as_array().unwrap() {
                assert!(kind.parse(raw).is_err(), "{kind:?} {raw}");
            }
        }
    }
}
