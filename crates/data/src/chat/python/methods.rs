//! The methods of Python's dicts, lists and tuples, and the names of all methods.

use minijinja::{ErrorKind, State, Value};

use super::types::{self, Type, View};
use super::{Argument, Result, bind, invalid, strings};

const STR: &str = "capitalize casefold center count encode endswith expandtabs find format format_map index isalnum \
    isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper join ljust \
    lower lstrip maketrans partition removeprefix removesuffix replace rfind rindex rjust rpartition rsplit rstrip \
    split splitlines startswith strip swapcase title translate upper zfill";

/// Whether the type has such a method, which leaves the value as it is.
pub(super) fn is_read_only(kind: Type, name: &str) -> bool {
    match kind {
        Type::Str => STR.split(' ').any(|method| method == name),
        Type::Dict => matches!(name, "copy" | "fromkeys" | "get" | "items" | "keys" | "values"),
        Type::List => matches!(name, "copy" | "count" | "index"),
        Type::Tuple | Type::Range => matches!(name, "count" | "index"),
        _ => false,
    }
}

/// Whether the type has such a method, which changes the value.
pub(super) fn is_mutating(kind: Type, name: &str) -> bool {
    match kind {
        Type::Dict => matches!(name, "clear" | "pop" | "popitem" | "setdefault" | "update"),
        Type::List => {
            matches!(name, "append" | "clear" | "extend" | "insert" | "pop" | "remove" | "reverse" | "sort")
        }
        _ => false,
    }
}

pub(in crate::chat) fn is_method_name(name: &str) -> bool {
    [Type::Str, Type::Dict, Type::List]
        .into_iter()
        .any(|kind| is_read_only(kind, name) || is_mutating(kind, name))
}

pub(super) fn call(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value> {
    match (Type::of(value), name) {
        (Type::Str, _) => strings::call(state, value, name, arguments),
        (Type::Dict, "get") => {
            let [key, default] = bind(arguments, ["", ""])?;
            let key = types::hashable(key.required()?)?;
            let found = value.as_object().and_then(|dict| dict.get_value(key));
            Ok(found.or(default).unwrap_or_else(|| ().into()))
        }
        (Type::Dict, "keys" | "values" | "items") => {
            bind(arguments, [])?;
            let item = |(key, value): (Value, Value)| match name {
                "keys" => key,
                "values" => value,
                _ => (key, value).into(),
            };
            let items = types::pairs(state, value)?.into_iter().map(item).collect();
            Ok(Value::from_object(View { method: name.into(), items }))
        }
        (Type::Dict | Type::List, "copy") => bind(arguments, []).map(|[]| value.clone()),
        (Type::List | Type::Tuple | Type::Range, "count" | "index") => {
            let [wanted] = bind(arguments, [""])?;
            let (wanted, items) = (wanted.required()?, types::items(state, value)?);
            let mut places = (0..items.len()).filter(|&index| items[index] == *wanted);
            let answer = if name == "count" { Some(places.count()) } else { places.next() };
            answer.map(Value::from).ok_or_else(|| invalid("the item is not in the list"))
        }
        (kind, _) if is_mutating(kind, name) => {
            Err(invalid(format!("`{name}` would change a {kind:?}, which transformers forbids too")))
        }
        _ => Err(ErrorKind::UnknownMethod.into()),
    }
}
