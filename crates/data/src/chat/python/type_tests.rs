//! Jinja2's tests of a value's type or case, such as `is mapping`.

use minijinja::{Environment, State, Value};

use super::types::Type;
use super::{print, strings};

pub(super) fn add_tests(jinja: &mut Environment) {
    jinja.add_test("number", |value: &Value| Type::of(value).is_number());
    jinja.add_test("mapping", |value: &Value| Type::of(value) == Type::Dict);
    jinja.add_test("sequence", |value: &Value| Type::of(value).is_sequence());
    jinja.add_test("iterable", |value: &Value| Type::of(value).is_iterable());
    jinja.add_test("callable", |value: &Value| matches!(Type::of(value), Type::Callable | Type::Undefined));
    for (name, is_case) in [("lower", strings::is_lower as fn(&str) -> bool), ("upper", strings::is_upper)] {
        jinja.add_test(name, move |state: &State, value: &Value| {
            print::text(state, value).map(|text| is_case(&text))
        });
    }
}
