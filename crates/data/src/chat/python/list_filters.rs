//! Jinja2's filters for lists and dicts.

use std::cmp::Ordering;
use std::collections::HashSet;

use minijinja::{State, Value, filters};

use super::operators::{self, order};
use super::types::{self, Group, Type, generator, items, mismatch};
use super::{Argument, Filter, Result, bind, invalid, print, split_arguments, strings};

pub(super) const ALL: &[(&str, Filter)] = &[
    ("default", default),
    ("d", default),
    ("list", |state, value, _| items(state, value).map(Value::from)),
    ("first", |_, value, _| match Type::of(value).is_iterable() {
        true => Ok(value.try_iter()?.next().unwrap_or_default()),
        false => Err(mismatch("an iterable", value)),
    }),
    ("last", |state, value, _| match Type::of(value) {
        Type::Generator => Err(mismatch("a sequence", value)),
        Type::Str | Type::List => operators::item(state, value, &(-1).into()),
        _ => Ok(items(state, value)?.pop().unwrap_or_default()),
    }),
    ("reverse", |state, value, _| {
        if let Some(text) = value.as_str() {
            return Ok(print::keep_markup(value, text.chars().rev().collect::<String>()));
        }
        let reversed: Vec<Value> = items(state, value)?.into_iter().rev().collect();
        Ok(if Type::of(value) == Type::Generator { reversed.into() } else { generator(reversed) })
    }),
    ("items", |state, value, _| {
        types::ensure_lenient(state, value)?;
        let pairs = if value.is_undefined() { Vec::new() } else { types::pairs(state, value)? };
        Ok(generator(pairs.into_iter().map(Value::from).collect()))
    }),
    // Unlike `value.name`, `attr` never finds a dict's key.
    ("attr", |_, value, arguments| {
        let [name] = bind(arguments, ["name"])?;
        let found =
            if Type::of(value) == Type::Dict { Value::UNDEFINED } else { value.get_attr(name.string()?)? };
        Ok(operators::method(value, name.required()?).unwrap_or(found))
    }),
    ("join", |state, value, arguments| {
        let [separator, attribute] = bind(arguments, ["d", "attribute"])?;
        let parts = attributes(state, value, &attribute)?;
        let parts = parts.iter().map(|part| print::text(state, part)).collect::<Result<Vec<_>>>()?;
        strings::join(state, &parts, &print::text(state, &separator.unwrap_or_default())?).map(Value::from)
    }),
    ("sum", |state, value, arguments| {
        let [attribute, start] = bind(arguments, ["attribute", "start"])?;
        let terms = attributes(state, value, &attribute)?;
        operators::add(state, &start.unwrap_or(0.into()), &terms)
    }),
    ("batch", |state, value, arguments| in_parts(state, value, arguments, "linecount", filters::batch)),
    ("slice", |state, value, arguments| in_parts(state, value, arguments, "slices", filters::slice)),
    ("min", |state, value, arguments| extreme(state, value, arguments, Ordering::Less)),
    ("max", |state, value, arguments| extreme(state, value, arguments, Ordering::Greater)),
    ("select", |state, value, arguments| select(state, value, None, arguments, true)),
    ("reject", |state, value, arguments| select(state, value, None, arguments, false)),
    ("selectattr", |state, value, arguments| select_by_attribute(state, value, arguments, true)),
    ("rejectattr", |state, value, arguments| select_by_attribute(state, value, arguments, false)),
    ("map", map),
    ("sort", sort),
    ("dictsort", dictsort),
    ("unique", unique),
    ("groupby", groupby),
];

fn default(_: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [default, boolean] = bind(arguments, ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || (boolean.is_true() && !value.is_true());
    Ok(if is_missing { default.unwrap_or("".into()) } else { value.clone() })
}

/// Follows a path such as `function.name`. A `default` stands in for each step that is undefined.
fn follow(state: &State, item: &Value, path: Option<&Value>, default: Option<&Value>) -> Result<Value> {
    let step = |item: Value, key: &Value| {
        let found = operators::item(state, &item, key)?;
        Ok(default.filter(|_| found.is_undefined()).cloned().unwrap_or(found))
    };
    let Some(path) = path else { return Ok(item.clone()) };
    let Some(path) = path.as_str() else { return step(item.clone(), path) };
    let key = |part: &str| part.parse::<u64>().map_or_else(|_| Value::from(part), Value::from);
    path.split('.').try_fold(item.clone(), |item, part| step(item, &key(part)))
}

fn attributes(state: &State, value: &Value, path: &Option<Value>) -> Result<Vec<Value>> {
    items(state, value)?.iter().map(|item| follow(state, item, path.given(), None)).collect()
}

/// Returns the key by which a value is compared.
fn key(state: &State, value: Value, case_sensitive: &Option<Value>) -> Result<Value> {
    let Some(text) = value.as_str().filter(|_| !case_sensitive.is_true()) else { return Ok(value) };
    super::charge_fuel(state, text.len())?;
    Ok(text.to_lowercase().into())
}

/// Returns `(key, item)` pairs, for the filters that take only `case_sensitive` and `attribute`.
fn keyed(state: &State, value: &Value, arguments: &[Value]) -> Result<Vec<(Value, Value)>> {
    let [case_sensitive, path] = bind(arguments, ["case_sensitive", "attribute"])?;
    let pair = |item| Ok((key(state, follow(state, &item, path.given(), None)?, &case_sensitive)?, item));
    items(state, value)?.into_iter().map(pair).collect()
}

/// A stable sort, which fails if two keys have no order in Python.
pub(super) fn sort_by_key<T>(
    state: &State,
    items: &mut [T],
    key: fn(&T) -> &Value,
    reverse: bool,
) -> Result<()> {
    state.consume_fuel(items.len() as u64 * u64::from(items.len().max(1).ilog2()))?;
    items.sort_by(|a, b| if reverse { key(b).cmp(key(a)) } else { key(a).cmp(key(b)) });
    items.windows(2).try_for_each(|two| order(state, key(&two[0]), key(&two[1])).map(drop))
}

fn sort(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [reverse, case_sensitive, paths] = bind(arguments, ["reverse", "case_sensitive", "attribute"])?;
    let paths: Vec<Option<Value>> = match paths.given().and_then(Value::as_str) {
        Some(paths) => paths.split(',').map(|path| Some(path.into())).collect(),
        None => vec![paths],
    };
    let mut pairs = Vec::new();
    for item in items(state, value)? {
        state.consume_fuel(paths.len() as u64)?;
        let keys =
            paths.iter().map(|path| key(state, follow(state, &item, path.given(), None)?, &case_sensitive));
        pairs.push((keys.collect::<Result<Value>>()?, item));
    }
    sort_by_key(state, &mut pairs, |(key, _)| key, reverse.is_true())?;
    Ok(pairs.into_iter().map(|(_, item)| item).collect())
}

fn dictsort(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [case_sensitive, by, reverse] = bind(arguments, ["case_sensitive", "by", "reverse"])?;
    let mut pairs = Vec::new();
    for pair in types::pairs(state, value)? {
        let side = match by.optional_string()? {
            None | Some("key") => &pair.0,
            Some("value") => &pair.1,
            Some(_) => return Err(invalid("dictsort sorts by \"key\" or by \"value\"")),
        };
        pairs.push((key(state, side.clone(), &case_sensitive)?, Value::from(pair)));
    }
    sort_by_key(state, &mut pairs, |(key, _)| key, reverse.is_true())?;
    Ok(pairs.into_iter().map(|(_, pair)| pair).collect())
}

fn groupby(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [path, default, case_sensitive] = bind(arguments, ["attribute", "default", "case_sensitive"])?;
    let mut rows = Vec::new();
    for item in items(state, value)? {
        let grouper = follow(state, &item, Some(path.required()?), default.given())?;
        rows.push((key(state, grouper.clone(), &case_sensitive)?, grouper, item));
    }
    sort_by_key(state, &mut rows, |(key, ..)| key, false)?;
    let group = |rows: &[(Value, Value, Value)]| {
        Value::from_object(Group([rows[0].1.clone(), rows.iter().map(|(.., item)| item.clone()).collect()]))
    };
    Ok(rows.chunk_by(|a, b| a.0 == b.0).map(group).collect())
}

fn unique(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let (mut seen, mut firsts) = (HashSet::new(), Vec::new());
    for (key, item) in keyed(state, value, arguments)? {
        if seen.insert(types::hashable(&key)?.clone()) {
            firsts.push(item);
        }
    }
    Ok(generator(firsts))
}

fn extreme(state: &State, value: &Value, arguments: &[Value], wanted: Ordering) -> Result<Value> {
    let mut pairs = keyed(state, value, arguments)?.into_iter();
    let Some(mut best) = pairs.next() else { return Ok(Value::UNDEFINED) };
    for pair in pairs {
        if order(state, &pair.0, &best.0)? == wanted {
            best = pair;
        }
    }
    Ok(best.1)
}

fn in_parts(
    state: &State,
    value: &Value,
    arguments: &[Value],
    count_name: &str,
    divide: fn(&State, Value, usize, Option<Value>) -> Result<Value>,
) -> Result<Value> {
    let [count, fill] = bind(arguments, [count_name, "fill_with"])?;
    let count = count.required()?.clone().try_into()?;
    let parts = divide(state, items(state, value)?.into(), count, fill.given().cloned())?;
    items(state, &parts).map(generator)
}

/// `map` and `select` take anything false, even `None`, for an empty list.
fn items_if_true(state: &State, value: &Value) -> Result<Vec<Value>> {
    if value.is_true() || value.is_undefined() { items(state, value) } else { Ok(Vec::new()) }
}

/// Builds the arguments for a filter or a test of `item`, and charges fuel as if the template had made the
/// call.
fn call_arguments(state: &State, item: Value, rest: &[Value]) -> Result<Vec<Value>> {
    super::charge_fuel(state, item.as_str().map_or(0, str::len) + 64 * rest.len())?;
    Ok([&[item], rest].concat())
}

fn map(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let mut mapped = Vec::new();
    for item in items_if_true(state, value)? {
        let result = if let ([filter, ..], _) = split_arguments(arguments)? {
            let arguments = call_arguments(state, item, &arguments[1..])?;
            state.apply_filter(types::string(filter)?, &arguments)?
        } else {
            let [path, default] = bind(arguments, ["attribute", "default"])?;
            follow(state, &item, Some(path.required()?), default.given())?
        };
        super::charge_fuel(state, result.as_str().map_or(0, str::len))?;
        mapped.push(result);
    }
    Ok(generator(mapped))
}

fn select_by_attribute(state: &mut State, value: &Value, arguments: &[Value], wanted: bool) -> Result<Value> {
    let (path, test) = arguments.split_first().ok_or_else(|| invalid("the attribute is missing"))?;
    select(state, value, Some(path), test, wanted)
}

fn select(
    state: &mut State,
    value: &Value,
    path: Option<&Value>,
    test: &[Value],
    wanted: bool,
) -> Result<Value> {
    let mut selected = Vec::new();
    for item in items_if_true(state, value)? {
        let tested = follow(state, &item, path, None)?;
        let holds = match test.split_first() {
            Some((name, rest)) => {
                let arguments = call_arguments(state, tested, rest)?;
                state.perform_test(types::string(name)?, &arguments)?
            }
            None => tested.is_true(),
        };
        if holds == wanted {
            selected.push(item);
        }
    }
    Ok(generator(selected))
}
