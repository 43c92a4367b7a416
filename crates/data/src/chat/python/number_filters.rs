//! Jinja2's filters for numbers.

use minijinja::value::Kwargs;
use minijinja::{State, Value, filters};

use super::types::{self, Type, mismatch};
use super::{Argument, Filter, Result, bind, invalid, strings, unsupported};

pub(super) const ALL: &[(&str, Filter)] = &[
    ("int", int),
    ("float", |_, value, arguments| {
        let [default] = bind(arguments, ["default"])?;
        Ok(to_float(value)?.map(Value::from).or(default).unwrap_or(0.0.into()))
    }),
    ("abs", |_, value, _| filters::abs(number(value)?)),
    ("round", |_, value, arguments| {
        let [precision, method] = bind(arguments, ["precision", "method"])?;
        let precision =
            i32::try_from(precision.integer_or(0)?).map_err(|error| invalid(error.to_string()))?;
        let method = method.optional_string()?.unwrap_or("common");
        // Rounding up or down ends with a division, which gives a float.
        let value = if method == "common" { number(value)? } else { types::float(value)?.into() };
        filters::round(value, Some(precision), Some(method), Kwargs::from_iter::<[(&str, Value); 0]>([]))
    }),
];

fn number(value: &Value) -> Result<Value> {
    if Type::of(value) == Type::Bool { types::integer(value).map(Value::from) } else { Ok(value.clone()) }
}

fn int(_: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [default, base] = bind(arguments, ["default", "base"])?;
    if matches!(Type::of(value), Type::Bool | Type::Int) {
        return number(value);
    }
    if let Some(text) = value.as_str() {
        let (base, prefix) = match base.integer_or(10)? {
            2 => (2, "0b"),
            8 => (8, "0o"),
            16 => (16, "0x"),
            base @ 3..=36 => (base as u32, ""),
            _ => return Err(unsupported("that base")),
        };
        let digits = numeral(text)?;
        let (sign, digits) = digits.split_at(usize::from(digits.starts_with(['+', '-'])));
        let digits = digits.strip_prefix(prefix).unwrap_or(digits);
        if let Ok(integer) = i128::from_str_radix(&[sign, digits].concat(), base) {
            return Ok(integer.into());
        }
    }
    match to_float(value)?.filter(|number| number.is_finite()) {
        Some(number) => types::truncate(number),
        None => Ok(default.unwrap_or(0.into())),
    }
}

/// `float(value)`, if that is a number.
fn to_float(value: &Value) -> Result<Option<f64>> {
    match Type::of(value) {
        Type::Undefined => Err(mismatch("a number", value)),
        Type::Str => Ok(numeral(types::string(value)?)?.parse().ok()),
        kind => kind.is_number().then(|| types::float(value)).transpose(),
    }
}

/// A number's text as Rust reads it: with no space around it, and no underscores between its digits.
fn numeral(text: &str) -> Result<String> {
    let text = strings::strip(text, "strip", None).to_ascii_lowercase();
    if !text.is_ascii() && text.contains(char::is_numeric) && !text.contains(char::is_alphabetic) {
        return Err(unsupported("reading digits that are not ASCII"));
    }
    let is_digit = |byte: &u8| byte.is_ascii_hexdigit() && (*byte != b'e' || text.contains('x'));
    let groups = text.as_bytes().windows(3).filter(|three| three[1] == b'_');
    let between_digits = groups.filter(|three| is_digit(&three[0]) && is_digit(&three[2])).count();
    Ok(if between_digits == text.matches('_').count() { text.replace('_', "") } else { text })
}
