//! The validated value of every flag, read by typed key.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Method;
use crate::compat::deepspeed::Findings;
use crate::flags::{self, Flag, Key, Kind, Support};
use crate::options::EvalRequest;

/// Where a value came from. A later layer wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Layer {
    /// The launched script has a default that differs from the table's.
    ScriptDefault,
    AccelerateFile,
    TrainerFile,
    CommandLine,
}

/// The flags that were given, each with a value that its declaration allows. The launcher sends these to its ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FlagValues {
    pub(crate) method: Method,
    given: BTreeMap<String, (Value, Layer)>,
    /// Keys of files and of nested objects that are no flags, and have no effect.
    pub(crate) idle_keys: Vec<String>,
    pub(crate) deepspeed: Findings,
    /// `shardtune eval` sets this.
    pub eval_request: Option<EvalRequest>,
}

impl FlagValues {
    pub(crate) fn new(method: Method) -> Self {
        Self { method, ..Self::default() }
    }

    /// Returns the value that was given, or else the flag's default, even if only other commands take the flag.
    pub(crate) fn get<T: DeserializeOwned>(&self, key: &Key<T>) -> T {
        serde_json::from_value(self.get_json(key))
            .expect("`Flag::validate` checks each value against its key's type")
    }

    /// As `get`, for a value that is passed on as JSON.
    pub(crate) fn get_json<T>(&self, key: &Key<T>) -> Value {
        key.mark_read();
        self.inspect(key)
    }

    /// Returns a value that is only shown to the user, which does not count as a use of the flag.
    pub(crate) fn inspect(&self, flag: &Flag) -> Value {
        let default = || flag.under(self.method).default_value();
        self.given.get(flag.name).map_or_else(default, |(value, _)| value.clone())
    }

    /// Returns `None` if the flag was not given, which orders before every layer.
    pub(crate) fn layer(&self, flag: &Flag) -> Option<Layer> {
        self.given.get(flag.name).map(|&(_, layer)| layer)
    }

    pub(crate) fn is_given(&self, flag: &Flag) -> bool {
        self.given.contains_key(flag.name)
    }

    /// Returns the value of each of the command's flags that is neither refused nor secret. A group holds its
    /// members' values.
    pub(crate) fn effective(&self) -> Map<String, Value> {
        let shown = || {
            flags::of(self.method)
                .filter(|flag| flag.support != Support::Refused && flag.kind != Kind::Secret)
        };
        let value = |flag: &Flag| match flag.kind {
            Kind::Group(prefix) => shown()
                .filter(|member| member.name != flag.name)
                .filter_map(|member| Some((member.name.strip_prefix(prefix)?, self.inspect(member))))
                .collect(),
            _ => self.inspect(flag),
        };
        shown().map(|flag| (flag.name.to_owned(), value(flag))).collect()
    }

    /// `value` must come from [`Flag::validate`].
    pub(crate) fn insert(&mut self, flag: &Flag, value: Value, layer: Layer) {
        self.given.insert(flag.name.to_owned(), (value, layer));
    }

    /// Returns the values without those of the `flags`.
    pub(crate) fn without(&self, flags: &[&Flag]) -> Self {
        let mut rest = self.clone();
        rest.given.retain(|name, _| flags.iter().all(|flag| flag.name != name));
        rest
    }

    /// Replaces the table's default with the launched script's own. A value that the user gave stays.
    pub(crate) fn set_script_default<T: Serialize>(&mut self, key: &Key<T>, value: T) {
        self.given.entry(key.name.to_owned()).or_insert((json!(value), Layer::ScriptDefault));
    }
}
