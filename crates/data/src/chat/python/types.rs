//! Which Python type a value stands for, and the types that MiniJinja lacks.

use std::sync::{Arc, Mutex, PoisonError};

use minijinja::value::{Enumerator, Object, ObjectExt, ObjectRepr, ValueKind};
use minijinja::{Error, State, UndefinedBehavior, Value};

use super::{Result, invalid, unsupported};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Type {
    Undefined,
    None,
    Bool,
    Int,
    Float,
    Str,
    List,
    Tuple,
    Range,
    Dict,
    View,
    Generator,
    Namespace,
    /// A macro, a function, a method or `loop`.
    Callable,
}

impl Type {
    pub(super) fn of(value: &Value) -> Self {
        // MiniJinja keeps these types private.
        let is_named = |name| value.as_object().is_some_and(|object| object.type_name().ends_with(name));
        match value.kind() {
            ValueKind::Undefined | ValueKind::Invalid => Self::Undefined,
            ValueKind::None => Self::None,
            ValueKind::Bool => Self::Bool,
            ValueKind::Number if value.is_integer() => Self::Int,
            ValueKind::Number => Self::Float,
            ValueKind::String => Self::Str,
            ValueKind::Map if is_named("::Namespace") => Self::Namespace,
            ValueKind::Map if is_named("::Macro") || is_named("::Loop") => Self::Callable,
            ValueKind::Map => Self::Dict,
            _ if value.is_tuple() || value.downcast_object_ref::<Group>().is_some() => Self::Tuple,
            _ if value.downcast_object_ref::<View>().is_some() => Self::View,
            _ if value.downcast_object_ref::<Generator>().is_some() => Self::Generator,
            _ if value.downcast_object_ref::<Range>().is_some() => Self::Range,
            ValueKind::Seq | ValueKind::Iterable => Self::List,
            _ => Self::Callable,
        }
    }

    pub(super) fn is_number(self) -> bool {
        matches!(self, Self::Bool | Self::Int | Self::Float)
    }

    /// Whether it takes an index or a slice.
    pub(super) fn is_ordered(self) -> bool {
        matches!(self, Self::Str | Self::List | Self::Tuple | Self::Range)
    }

    pub(super) fn is_sequence(self) -> bool {
        self.is_ordered() || matches!(self, Self::Dict | Self::Undefined)
    }

    pub(super) fn is_iterable(self) -> bool {
        self.is_sequence() || matches!(self, Self::View | Self::Generator)
    }
}

/// Python's `TypeError`.
pub(super) fn mismatch(wanted: &str, value: &Value) -> Error {
    invalid(format!("{wanted} is needed, not {:?}", Type::of(value)))
}

/// Fails on an undefined value if the environment is strict. A lenient one treats it as empty.
pub(super) fn ensure_lenient(state: &State, value: &Value) -> Result<()> {
    let is_strict =
        matches!(state.undefined_behavior(), UndefinedBehavior::Strict | UndefinedBehavior::SemiStrict);
    if is_strict && value.is_undefined() { Err(minijinja::ErrorKind::UndefinedError.into()) } else { Ok(()) }
}

pub(super) fn string(value: &Value) -> Result<&str> {
    value.as_str().ok_or_else(|| mismatch("a string", value))
}

pub(super) fn integer(value: &Value) -> Result<i64> {
    match Type::of(value) {
        Type::Bool | Type::Int => value.clone().try_into(),
        _ => Err(mismatch("an integer", value)),
    }
}

pub(super) fn float(value: &Value) -> Result<f64> {
    match Type::of(value) {
        Type::Bool => Ok(value.is_true().into()),
        _ => value.clone().try_into(),
    }
}

/// `list(value)`, which costs fuel for each item.
pub(super) fn items(state: &State, value: &Value) -> Result<Vec<Value>> {
    ensure_lenient(state, value)?;
    if !Type::of(value).is_iterable() {
        return Err(mismatch("an iterable", value));
    }
    value.try_iter()?.map(|item| state.consume_fuel(1).map(|()| item)).collect()
}

/// The keys and values of a dict.
pub(super) fn pairs(state: &State, value: &Value) -> Result<Vec<(Value, Value)>> {
    let pairs = value.as_object().filter(|_| Type::of(value) == Type::Dict);
    let pairs = pairs.and_then(|dict| dict.try_iter_pairs()).ok_or_else(|| mismatch("a dict", value))?;
    pairs.map(|pair| state.consume_fuel(1).map(|()| pair)).collect()
}

/// `dict(value)`.
pub(super) fn to_dict(state: &State, value: Value) -> Result<Value> {
    if Type::of(&value) == Type::Dict {
        return Ok(value);
    }
    let pair =
        |item: &Value| <[Value; 2]>::try_from(items(state, item)?).map_err(|_| mismatch("a pair", item));
    let pairs = items(state, &value)?.iter().map(pair).collect::<Result<Vec<_>>>()?;
    Ok(Value::from_pairs(pairs.into_iter().map(|[key, value]| (key, value))))
}

/// What a dict's `keys`, `values` and `items` return.
#[derive(Debug)]
pub(super) struct View {
    pub method: String,
    pub items: Vec<Value>,
}

impl Object for View {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.mapped_enumerator(|view| Box::new(view.items.iter().cloned()))
    }
}

/// What filters such as `select` and `map` return. It has no length, is true when empty, and is read only once.
#[derive(Debug)]
struct Generator(Mutex<std::vec::IntoIter<Value>>);

pub(super) fn generator(items: Vec<Value>) -> Value {
    Value::from_object(Generator(Mutex::new(items.into_iter())))
}

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let generator = Arc::clone(self);
        let next = move || generator.0.lock().unwrap_or_else(PoisonError::into_inner).next();
        Enumerator::Iter(Box::new(std::iter::from_fn(next)))
    }
}

/// MiniJinja's range, told apart from a list.
#[derive(Debug)]
pub(super) struct Range(pub Value);

impl Object for Range {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.0.as_object().map_or(Enumerator::Empty, |range| range.enumerate())
    }
}

/// A tuple from `groupby`, whose two items have names too.
#[derive(Debug)]
pub(super) struct Group(pub [Value; 2]);

impl Object for Group {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let index = ["grouper", "list"].iter().position(|&name| key.as_str() == Some(name));
        self.0.get(index.or_else(|| key.as_usize())?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(2)
    }
}

/// A method that is named and not called, as `items` is in `schema.items`. It is true, and has no attributes.
#[derive(Debug)]
pub(super) struct Method;

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

pub(super) fn hashable(key: &Value) -> Result<&Value> {
    if matches!(Type::of(key), Type::List | Type::Dict) { Err(mismatch("a key", key)) } else { Ok(key) }
}

/// `int(number)`.
pub(super) fn truncate(number: f64) -> Result<Value> {
    if number.abs() < 1e38 { Ok((number as i128).into()) } else { Err(unsupported("an integer this large")) }
}
