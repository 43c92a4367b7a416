//! The operators in which Python differs from MiniJinja. A translated template calls them as filters and tests.

use std::cmp::Ordering;

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, ErrorKind, State, Value, tests};

use super::types::{self, Method, Type, hashable, mismatch};
use super::{Filter, Result, charge_fuel, format, invalid, methods, print, unsupported};

pub(super) const FILTERS: &[(&str, Filter)] = &[
    ("_add", add),
    ("_concatenate", concatenate),
    ("_modulo", |state, left, right| modulo(state, left, first(right)?)),
    ("_attribute", |_, value, name| attribute(value, first(name)?)),
    ("_item", |state, value, key| item(state, value, first(key)?)),
    ("_iterable", |state, value, _| match Type::of(value) {
        // `loop.last` and `loop.length` need a length.
        Type::Generator | Type::Str => types::items(state, value).map(Value::from),
        kind if kind.is_iterable() => Ok(value.clone()),
        _ => Err(mismatch("an iterable", value)),
    }),
    ("_sliceable", |_, value, _| match Type::of(value) {
        _ if value.is_safe() => Err(unsupported("a slice of a string that is marked safe")),
        kind if kind.is_ordered() => Ok(value.clone()),
        _ => Err(mismatch("a string or a list", value)),
    }),
    // An undefined argument is passed as empty bytes, so that a macro can tell it from a missing one.
    ("_argument", |_, value, _| {
        Ok(if value.is_undefined() { Value::from_bytes(Vec::new()) } else { value.clone() })
    }),
    ("_parameter", |_, value, _| {
        Ok(if value.kind() == ValueKind::Bytes { Value::UNDEFINED } else { value.clone() })
    }),
];

pub(super) fn add_tests(jinja: &mut Environment) {
    let comparisons = [
        (&["<", "lt", "lessthan"][..], Ordering::is_lt as fn(Ordering) -> bool),
        (&["<=", "le"], Ordering::is_le),
        (&[">", "gt", "greaterthan"], Ordering::is_gt),
        (&[">=", "ge"], Ordering::is_ge),
    ];
    for (names, holds) in comparisons {
        for &name in names {
            jinja.add_test(name, move |state: &State, a: &Value, b: &Value| order(state, a, b).map(holds));
        }
    }
    jinja.add_test("in", contains);
    for (name, remainder) in [("even", 0), ("odd", 1)] {
        jinja.add_test(name, move |state: &State, value: &Value| {
            modulo(state, value, &2.into()).map(|rest| rest == remainder.into())
        });
    }
    jinja.add_test("divisibleby", |state: &State, value: &Value, divisor: &Value| {
        modulo(state, value, divisor).map(|rest| rest == 0.into())
    });
}

fn first(arguments: &[Value]) -> Result<&Value> {
    arguments.first().ok_or_else(|| ErrorKind::MissingArgument.into())
}

/// `first + rest[0] + rest[1] ...`
pub(super) fn add(state: &mut State, first: &Value, rest: &[Value]) -> Result<Value> {
    let terms = || std::iter::once(first).chain(rest);
    if terms().all(|term| term.as_str().is_some() && !term.is_safe()) {
        return concatenate(state, first, rest);
    }
    rest.iter().try_fold(first.clone(), |sum, term| add_two(state, &sum, term))
}

fn add_two(state: &State, left: &Value, right: &Value) -> Result<Value> {
    let both =
        || Ok::<_, minijinja::Error>([types::items(state, left)?, types::items(state, right)?].concat());
    Ok(match (Type::of(left), Type::of(right)) {
        (Type::Str, Type::Str) => {
            // `Markup` escapes the plain text that is added to it, on either side.
            let is_markup = left.is_safe() || right.is_safe();
            let text = |side: &Value| match side.to_string() {
                text if is_markup && !side.is_safe() => print::escape_html(&text),
                text => text,
            };
            let sum = text(left) + &text(right);
            charge_fuel(state, sum.len())?;
            if is_markup { Value::from_safe_string(sum) } else { sum.into() }
        }
        (Type::List, Type::List) => both()?.into(),
        (Type::Tuple, Type::Tuple) => Tuple::from(both()?).into(),
        (Type::Bool | Type::Int, Type::Bool | Type::Int) => {
            let sum = i128::try_from(left.clone())?.checked_add(right.clone().try_into()?);
            sum.ok_or_else(|| unsupported("an integer this large"))?.into()
        }
        (a, b) if a.is_number() && b.is_number() => (types::float(left)? + types::float(right)?).into(),
        (a, b) => return Err(invalid(format!("{a:?} and {b:?} cannot be added"))),
    })
}

/// `first ~ rest[0] ~ rest[1] ...`
fn concatenate(state: &mut State, first: &Value, rest: &[Value]) -> Result<Value> {
    let terms = || std::iter::once(first).chain(rest);
    let bytes: usize = terms().filter_map(Value::as_str).map(str::len).sum();
    // MiniJinja charges for the result, so fuel is charged here only to stop a string that is too long to
    // allocate.
    if state.fuel_levels().is_some_and(|(_, left)| bytes as u64 / 64 > left) {
        charge_fuel(state, bytes)?;
    }
    let mut text = String::with_capacity(bytes);
    for term in terms() {
        types::ensure_lenient(state, term)?;
        text.push_str(&print::text(state, term)?);
    }
    Ok(text.into())
}

fn modulo(state: &State, left: &Value, right: &Value) -> Result<Value> {
    match (Type::of(left), Type::of(right)) {
        (Type::Str, _) => format::percent(state, left, right),
        (_, divisor) if divisor.is_number() && !right.is_true() => Err(invalid("modulo by zero")),
        // The remainder has the sign of the divisor.
        (Type::Bool | Type::Int, Type::Bool | Type::Int) => {
            let (a, b) = (i128::from(types::integer(left)?), i128::from(types::integer(right)?));
            Ok(((a % b + b) % b).into())
        }
        (a, b) if a.is_number() && b.is_number() => {
            let (a, b) = (types::float(left)?, types::float(right)?);
            let rest = a % b;
            Ok(if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest.copysign(b) }.into())
        }
        (a, b) => Err(invalid(format!("{a:?} % {b:?} has no meaning"))),
    }
}

/// Python orders only values of like types.
pub(super) fn order(state: &State, left: &Value, right: &Value) -> Result<Ordering> {
    match (Type::of(left), Type::of(right)) {
        (a, b) if a.is_number() && b.is_number() => Ok(left.cmp(right)),
        (Type::Str, Type::Str) => Ok(left.cmp(right)),
        (Type::List, Type::List) | (Type::Tuple, Type::Tuple) => {
            let (left, right) = (types::items(state, left)?, types::items(state, right)?);
            let difference = left.iter().zip(&right).find(|(a, b)| a != b);
            difference.map_or(Ok(left.len().cmp(&right.len())), |(a, b)| order(state, a, b))
        }
        (a, b) => Err(invalid(format!("{a:?} and {b:?} cannot be compared"))),
    }
}

fn contains(state: &State, part: &Value, whole: &Value) -> Result<bool> {
    match Type::of(whole) {
        Type::Str if part.as_str().is_none() => Err(mismatch("a string", part)),
        Type::Dict => tests::is_in(state, hashable(part)?, whole),
        kind if kind.is_iterable() => tests::is_in(state, part, whole),
        _ => Err(mismatch("an iterable", whole)),
    }
}

/// `value.name`, where a method comes before a key of the same name.
fn attribute(value: &Value, name: &Value) -> Result<Value> {
    method(value, name).map_or_else(|| value.get_item(name), Ok)
}

/// `value[key]`, where a method stands in for a missing key of the same name.
pub(super) fn item(state: &State, value: &Value, key: &Value) -> Result<Value> {
    let found = match (Type::of(value), Type::of(key)) {
        (Type::View | Type::Generator, _) => Value::UNDEFINED,
        (kind, Type::Float) if kind.is_ordered() => Value::UNDEFINED,
        (Type::Str, _) if value.is_safe() => {
            return Err(unsupported("indexing a string that is marked safe"));
        }
        (Type::List | Type::Range, Type::Int) if value.kind() == ValueKind::Iterable => {
            // Indexing a slice or a range takes linear time.
            state.consume_fuel(value.len().unwrap_or_default() as u64 / 8)?;
            value.get_item(key)?
        }
        _ => value.get_item(key)?,
    };
    Ok(if found.is_undefined() { method(value, key).unwrap_or_default() } else { found })
}

/// The method of that name, if the value has one. The sandbox hides those that would change it.
pub(super) fn method(value: &Value, name: &Value) -> Option<Value> {
    let (kind, name) = (Type::of(value), name.as_str()?);
    if methods::is_read_only(kind, name) {
        return Some(Value::from_object(Method));
    }
    methods::is_mutating(kind, name).then_some(Value::UNDEFINED)
}
