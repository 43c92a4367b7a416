//! The Jinja environment of transformers: Jinja2's filters and tests, and Python's semantics for values.
//!
//! Anything that is not implemented is an error, so a template never renders differently from Python.

mod format;
mod json;
mod list_filters;
mod methods;
mod number_filters;
mod operators;
mod print;
mod strings;
mod text_filters;
mod type_tests;
mod types;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value, functions};

pub(super) use self::json::{ascii_escaped, unicode_escape};
pub(super) use self::methods::is_method_name;
use super::clock::TemplateTime;

/// The budget of one rendering. An instruction costs one unit, and so do 64 bytes of output. A stock template
/// spends about 50 units a message.
const FUEL: u64 = 10_000_000;
/// The limit on nesting: as deep as a row can be, plus what a template wraps around it.
const MAX_DEPTH: usize = 160;
/// MiniJinja's filters that Jinja2 lacks, or whose output differs from Jinja2's.
const REMOVED_FILTERS: [&str; 6] = ["bool", "chain", "lines", "pprint", "split", "zip"];
const REMOVED_TESTS: [&str; 4] = ["endingwith", "int", "safe", "startingwith"];

type Result<T, E = Error> = std::result::Result<T, E>;
/// A filter takes the value and the arguments. Keyword arguments come last, as one value.
type Filter = fn(&mut State, &Value, &[Value]) -> Result<Value>;

pub(super) fn syntax() -> Result<SyntaxConfig> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

/// An environment with no loader, so that a template can name no file. Its operators are Python's only in a
/// template that has been through `template::translate`.
pub(crate) fn environment(time: Option<TemplateTime>) -> anyhow::Result<Environment<'static>> {
    let mut jinja = Environment::new();
    jinja.set_syntax(syntax()?);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(methods::call);
    jinja.set_formatter(|out, state, value| Ok(out.write_str(&print::text(state, value)?)?));

    REMOVED_FILTERS.into_iter().for_each(|name| jinja.remove_filter(name));
    let filters = [text_filters::ALL, list_filters::ALL, number_filters::ALL, operators::FILTERS];
    for &(name, filter) in filters.into_iter().flatten() {
        jinja.add_filter(name, move |state: &mut State, value: &Value, arguments: Rest<ValueOrKwargs>| {
            filter(state, value, &arguments.into_values())
        });
    }
    REMOVED_TESTS.into_iter().for_each(|name| jinja.remove_test(name));
    type_tests::add_tests(&mut jinja);
    operators::add_tests(&mut jinja);

    jinja.remove_global("debug");
    jinja.add_function("dict", |state: &State, pairs: Option<Value>, more: Kwargs| {
        functions::dict(pairs.map(|pairs| types::to_dict(state, pairs)).transpose()?, more)
    });
    jinja.add_function("range", |start: isize, stop: Option<isize>, step: Option<isize>| {
        functions::range(start, stop, step).map(|range| Value::from_object(types::Range(range)))
    });
    jinja.add_function("raise_exception", |message: &Value| Err::<Value, _>(invalid(message.to_string())));
    if let Some(now) = time.map(TemplateTime::zoned).transpose()? {
        jinja.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &now).map_err(|error| invalid(error.to_string()))
        });
    }
    Ok(jinja)
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// The error for something that works in Python and cannot be reproduced here.
fn unsupported(what: &str) -> Error {
    invalid(format!("{what} is not supported; write it another way in a copy of the template"))
}

/// Charges fuel for bytes before they are allocated, since a short template can ask for very many.
fn charge_fuel(state: &State, bytes: usize) -> Result<()> {
    state.consume_fuel(bytes as u64 / 64)
}

/// Splits the positional arguments from the keyword arguments.
fn split_arguments(arguments: &[Value]) -> Result<(&[Value], Option<Kwargs>)> {
    match arguments.split_last() {
        Some((last, positional)) if last.is_kwargs() => Ok((positional, Some(last.clone().try_into()?))),
        _ => Ok((arguments, None)),
    }
}

/// Matches arguments to parameters, by position and by name.
fn bind<const N: usize>(arguments: &[Value], parameters: [&str; N]) -> Result<[Option<Value>; N]> {
    let (positional, named) = split_arguments(arguments)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = std::array::from_fn(|index| positional.get(index).cloned());
    if let Some(named) = named {
        for (slot, name) in bound.iter_mut().zip(parameters).skip(positional.len()) {
            *slot = named.has(name).then(|| named.get(name)).transpose()?;
        }
        named.assert_all_used()?;
    }
    Ok(bound)
}

/// What [`bind`] found for a parameter.
trait Argument {
    fn required(&self) -> Result<&Value>;
    /// Returns the value, unless it is missing or `None`.
    fn given(&self) -> Option<&Value>;

    fn is_true(&self) -> bool {
        self.given().is_some_and(Value::is_true)
    }

    fn string(&self) -> Result<&str> {
        types::string(self.required()?)
    }

    fn optional_string(&self) -> Result<Option<&str>> {
        self.given().map(types::string).transpose()
    }

    fn integer_or(&self, default: i64) -> Result<i64> {
        self.given().map_or(Ok(default), types::integer)
    }
}

impl Argument for Option<Value> {
    fn required(&self) -> Result<&Value> {
        self.as_ref().ok_or_else(|| ErrorKind::MissingArgument.into())
    }

    fn given(&self) -> Option<&Value> {
        self.as_ref().filter(|value| !value.is_none())
    }
}
