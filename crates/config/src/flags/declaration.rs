//! What the declaration of a flag holds, and the typed [`Key`] that it yields.

use std::marker::PhantomData;
use std::ops::Deref;

use anyhow::{Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::kind::{Kind, is_none, is_unset};
use crate::Method;

/// Declares the flags of one file of the table, under the headings that the help gives them.
///
/// `name: Type = honoured(..);` also defines the constant `name: &Key<Type>`. A flag that no code reads has no type.
macro_rules! declare_flags {
    ($($title:literal { $($name:ident $(: $type:ty)? = $flag:expr;)* })*) => {
        pub(super) const SECTIONS: &[$crate::flags::declaration::Section] = &[$(
            $crate::flags::declaration::Section {
                title: $title,
                flags: &[$($flag.named(stringify!($name)) $(.read_as::<$type>())?),*],
            }
        ),*];

        $($($(
            // A key is spelled as its flag is, so that one search finds the declaration and every use.
            #[allow(non_upper_case_globals)]
            pub const $name: &$crate::flags::Key<$type> = &$crate::flags::Key::new($flag.named(stringify!($name)));
        )?)*)*
    };
}
pub(super) use declare_flags;

pub(super) struct Section {
    pub(super) title: &'static str,
    pub(super) flags: &'static [Flag],
}

#[derive(Clone, Copy)]
pub struct Flag {
    pub name: &'static str,
    pub kind: Kind,
    pub support: Support,
    pub on_resume: OnResume,
    /// Whether the machines of one job may give different values. All other flags must agree.
    pub is_per_machine: bool,
    /// Whether the value may be a token, and so must never be shown.
    pub(crate) may_hold_secret: bool,
    pub(super) aliases: &'static [&'static str],
    pub(super) short: Option<char>,
    /// The default as a user would type it. It is empty if the flag has none.
    pub(super) default: &'static str,
    /// What the flag does, why it has no effect, or why it is refused and what to do instead.
    pub(super) help: &'static str,
    /// The advice that follows the error about a value that the flag does not take.
    pub(super) remedy: &'static str,
    /// Other spellings of values, each with the value that it means.
    pub(super) synonyms: &'static [(&'static str, &'static str)],
    /// The commands that take the flag.
    pub(super) methods: &'static [Method],
    /// The commands that have another default, each with that default.
    method_defaults: &'static [(Method, &'static str)],
    /// The commands under which the flag differs in more than its default, each with what it is there.
    variants: &'static [(Method, Flag)],
    /// Fails if a value cannot be read as the type of the flag's key.
    check_type: fn(&Value) -> serde_json::Result<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Honoured,
    /// The flag changes the result, but does not do the work that it is named for.
    Partial,
    /// The flag cannot change the result, so it does nothing.
    Accepted,
    /// The flag is an error, unless it is given its default value.
    Refused,
}

/// What it means if a flag's value differs from the one that the resumed run had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnResume {
    /// The flag names the base model. It is compared only if the run has no hash of the base's weights.
    BaseModel,
    /// The flag sets the number of steps. A change gets a warning, and can extend a finished run.
    RunLength,
    /// A change gets a warning. It is refused if no step is left in which it could take effect.
    Hyperparameter,
    /// The flag decides the exported model or its metrics. A finished run refuses a change.
    FinalResult,
    /// As `FinalResult`, but the journal masks the value, so only an export's own record can be compared.
    RedactedResult,
    /// The flag decides the rows of a step. It is compared only if the run has no fingerprint of its data.
    Data,
    /// The flag decides what is logged or saved. A finished run says that a change has no effect.
    LogOrSave,
    /// The flag is not compared: it leaves the result alone, or its effect shows in something else that is compared.
    Unchecked,
}

/// A flag whose value is read as a `T`. The keys are in [`key`](super::key).
pub struct Key<T> {
    flag: Flag,
    value_type: PhantomData<fn() -> T>,
}

impl<T> Key<T> {
    pub(super) const fn new(flag: Flag) -> Self {
        Self { flag, value_type: PhantomData }
    }

    /// Every read of a value calls this, so that a test can tell which flags are never read.
    pub(crate) fn mark_read(&self) {
        #[cfg(test)]
        FLAGS_READ.with_borrow_mut(|names| names.insert(self.name));
    }
}

#[cfg(test)]
thread_local! {
    pub(crate) static FLAGS_READ: std::cell::RefCell<std::collections::BTreeSet<&'static str>> = Default::default();
}

impl<T> Deref for Key<T> {
    type Target = Flag;

    fn deref(&self) -> &Flag {
        &self.flag
    }
}

pub(super) const fn honoured(
    kind: Kind,
    default: &'static str,
    on_resume: OnResume,
    help: &'static str,
) -> Flag {
    Flag {
        name: "",
        kind,
        support: Support::Honoured,
        on_resume,
        is_per_machine: false,
        may_hold_secret: matches!(kind, Kind::Secret),
        aliases: &[],
        short: None,
        default,
        help,
        remedy: "",
        synonyms: &[],
        methods: &Method::ALL,
        method_defaults: &[],
        variants: &[],
        check_type: |_| Ok(()),
    }
}

pub(super) const fn partial(
    kind: Kind,
    default: &'static str,
    on_resume: OnResume,
    help: &'static str,
) -> Flag {
    Flag { support: Support::Partial, ..honoured(kind, default, on_resume, help) }
}

pub(super) const fn accepted(kind: Kind, default: &'static str, why: &'static str) -> Flag {
    Flag { support: Support::Accepted, ..honoured(kind, default, OnResume::Unchecked, why) }
}

pub(super) const fn refused(kind: Kind, default: &'static str, why: &'static str) -> Flag {
    Flag { support: Support::Refused, ..honoured(kind, default, OnResume::Unchecked, why) }
}

/// The optional parts of a declaration.
impl Flag {
    pub(super) const fn aliases(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    pub(super) const fn short(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    pub(super) const fn synonyms(self, synonyms: &'static [(&'static str, &'static str)]) -> Self {
        Self { synonyms, ..self }
    }

    pub(super) const fn remedy(self, remedy: &'static str) -> Self {
        Self { remedy, ..self }
    }

    pub(super) const fn only(self, methods: &'static [Method]) -> Self {
        Self { methods, ..self }
    }

    pub(super) const fn defaults(self, method_defaults: &'static [(Method, &'static str)]) -> Self {
        Self { method_defaults, ..self }
    }

    /// A variant keeps the flag's names and the type of its key.
    pub(super) const fn variants(self, variants: &'static [(Method, Flag)]) -> Self {
        Self { variants, ..self }
    }

    pub(super) const fn per_machine(self) -> Self {
        Self { is_per_machine: true, ..self }
    }

    pub(super) const fn may_hold_secret(self) -> Self {
        Self { may_hold_secret: true, ..self }
    }

    /// Only `declare_flags!` calls this and `read_as`.
    pub(super) const fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub(super) const fn read_as<T: DeserializeOwned>(self) -> Self {
        Self { check_type: |value| T::deserialize(value).map(drop), ..self }
    }
}

impl Flag {
    pub fn is_taken_by(&self, method: Method) -> bool {
        self.methods.contains(&method)
    }

    /// Returns the flag with the kind, the default and the help that it has under `method`.
    pub fn under(&self, method: Method) -> Self {
        if let Some(&(_, variant)) = self.variants.iter().find(|(other, _)| *other == method) {
            let Self { name, aliases, short, methods, check_type, .. } = *self;
            return Self { name, aliases, short, methods, check_type, ..variant };
        }
        let default = self.method_defaults.iter().find(|(other, _)| *other == method);
        Self { default: default.map_or(self.default, |&(_, default)| default), ..*self }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        std::iter::once(self.name).chain(self.aliases.iter().copied())
    }

    /// Lists the name and the aliases for a message, since the parser does not say which one was typed.
    pub(crate) fn spellings(&self) -> String {
        self.names().map(|name| format!("--{name}")).collect::<Vec<_>>().join(" or ")
    }

    pub(crate) fn default_value(&self) -> Value {
        if self.default.is_empty() {
            return Value::Null;
        }
        self.kind.parse(&self.default.into()).expect("a test parses every default")
    }

    /// As in transformers, `--no_NAME` exists where the default is true.
    pub(super) fn negation(&self) -> Option<String> {
        (self.default == "true").then(|| format!("no_{}", self.name))
    }

    /// Parses and checks `raw`. The error continues a sentence that starts with the flag's name and value.
    pub fn validate(&self, raw: &Value) -> Result<Value> {
        let raw = &self.without_synonyms(raw);
        let value = match (self.support, self.kind.parse(raw)) {
            (Support::Refused, Ok(value)) if value == self.default_value() => return Ok(value),
            (Support::Refused, _) if self.default.is_empty() && is_unset(raw) => return Ok(Value::Null),
            (Support::Refused, _) => bail!("is refused. {}", self.help),
            // Scripts write Python's None for a flag that they leave unset.
            (_, Err(_)) if self.default.is_empty() && is_none(raw) => Value::Null,
            (_, Err(error)) if self.remedy.is_empty() => return Err(error),
            (_, Err(error)) => bail!("{error} {}", self.remedy),
            (_, Ok(value)) => value,
        };
        (self.check_type)(&value).map_err(|error| anyhow!("is not valid: {error}."))?;
        Ok(value)
    }

    fn without_synonyms(&self, raw: &Value) -> Value {
        let meant = |word: &Value| {
            let is_written =
                |spelling: &str| word.as_str().is_some_and(|text| text.eq_ignore_ascii_case(spelling));
            let synonym = self.synonyms.iter().find(|(spelling, _)| is_written(spelling));
            synonym.map_or_else(|| word.clone(), |&(_, value)| value.into())
        };
        match self.kind {
            Kind::Choices(_) if let Ok(Value::Array(words)) = Kind::List.parse(raw) => {
                words.iter().map(meant).collect()
            }
            _ => meant(raw),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use serde_json::json;

    use super::*;
    use crate::flags;

    #[test]
    fn declarations_are_well_formed() {
        let mut names = HashSet::new();
        for flag in flags::all() {
            assert!(flag.names().all(|name| names.insert(name)), "{} shares a name", flag.name);
        }
        for flag in Method::ALL.into_iter().flat_map(flags::of) {
            let default_parses = flag.default.is_empty() || flag.kind.parse(&flag.default.into()).is_ok();
            assert!(default_parses, "the default of {} is not of its kind", flag.name);
            assert!(flag.synonyms.iter().all(|&(_, value)| flag.kind.parse(&value.into()).is_ok()));
            assert!(flag.help.ends_with('.'), "the help of {} is not a sentence", flag.name);
        }
    }

    /// Returns values at the edges of what `kind` parses to.
    fn samples(kind: Kind) -> Value {
        match kind {
            Kind::Switch | Kind::Bool => json!([true, false]),
            Kind::Integer(min) => json!([min, i64::MAX]),
            Kind::Limit => json!([null, i64::MAX]),
            Kind::Number | Kind::Fraction => json!([0.5]),
            Kind::Steps => json!([0.5, i64::MAX]),
            Kind::Size => json!([u64::MAX]),
            Kind::Text => json!(["any text"]),
            Kind::Secret => json!([null, "(hidden)"]),
            Kind::Choice(choices) => json!(choices),
            Kind::Choices(choices) => json!([choices]),
            Kind::Numbers => json!([[-0.5, 2.0]]),
            Kind::List | Kind::Words | Kind::Patterns => json!([[], ["any", "words"]]),
            Kind::Object | Kind::Group(_) => json!([{"key": 1}]),
            Kind::Mappings => json!([[]]),
        }
    }

    #[test]
    fn the_type_of_each_key_holds_every_value_of_its_flag() {
        for flag in Method::ALL.into_iter().flat_map(flags::of) {
            for value in samples(flag.kind).as_array().unwrap().iter().chain([&flag.default_value()]) {
                let outcome = (flag.check_type)(value);
                assert!(outcome.is_ok(), "the type of --{} cannot hold {value}: {outcome:?}", flag.name);
            }
        }
    }
}
