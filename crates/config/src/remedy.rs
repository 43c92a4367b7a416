//! Says which flags to give so that a refused resume would work.

use report::shell_quote;
use serde_json::Value;

use crate::flags::{Flag, Kind};
use crate::recorded::{RecordedFlags, mean_the_same};

/// The values that a job's flags need, where they have others.
pub struct Remedy<'a> {
    now: &'a RecordedFlags,
    needed: Vec<(&'static Flag, Value)>,
}

impl<'a> Remedy<'a> {
    pub fn new(now: &'a RecordedFlags) -> Self {
        Self { now, needed: Vec::new() }
    }

    pub fn set(mut self, flag: &'static Flag, value: impl Into<Value>) -> Self {
        let value = value.into();
        if self.now.get(flag).is_none_or(|now| !mean_the_same(flag, now, &value)) {
            self.needed.push((flag, value));
        }
        self
    }

    /// Asks for the values that `flags` had in `earlier`, as far as it has recorded them.
    pub fn restore(self, earlier: &RecordedFlags, flags: impl IntoIterator<Item = &'static Flag>) -> Self {
        let recorded = flags.into_iter().filter_map(|flag| Some((flag, earlier.get(flag)?.clone())));
        recorded.fold(self, |remedy, (flag, value)| remedy.set(flag, value))
    }

    /// Returns a clause such as "give --max_length 48, and leave out --eos_token", or `None` if no flag differs.
    pub fn clause(&self) -> Option<String> {
        let (mut given, mut left_out) = (Vec::new(), Vec::new());
        for (Flag { name, kind, .. }, value) in &self.needed {
            match (kind, value) {
                (Kind::Limit, Value::Null) => given.push(format!("--{name} None")),
                (_, Value::Null) => left_out.push(format!("--{name}")),
                (Kind::Mappings, _) => given.push(format!("`{name}: {value}` in --config")),
                _ => given.push(format!("--{name} {}", as_words(value))),
            }
        }
        let given = (!given.is_empty()).then(|| format!("give {}", given.join(" ")));
        let left_out = (!left_out.is_empty()).then(|| format!("leave out {}", left_out.join(" and ")));
        [given, left_out].into_iter().flatten().reduce(|given, left_out| format!("{given}, and {left_out}"))
    }
}

/// Writes a value as it is typed in a shell.
fn as_words(value: &Value) -> String {
    match value {
        Value::String(text) if text.is_empty() => "''".into(),
        Value::String(text) => shell_quote(text),
        Value::Array(items) => Vec::from_iter(items.iter().map(as_words)).join(" "),
        _ => shell_quote(&value.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::flags::key;

    #[test]
    fn only_the_flags_that_differ_are_named_and_as_they_are_typed() {
        let recorded = |values| serde_json::from_value::<RecordedFlags>(values).unwrap();
        let earlier = recorded(json!({
            "max_length": null, "dataset_name": "my rows", "eos_token": null, "packing": false,
            "data_files": ["a*", "b"],
        }));
        let now = recorded(json!({
            "max_length": 8, "dataset_name": "rows", "eos_token": "</s>", "packing": false, "data_files": null,
            "seed": 1,
        }));
        let clause = |flags: &[&'static Flag]| Remedy::new(&now).restore(&earlier, flags.to_vec()).clause();
        assert_eq!(
            clause(&[key::max_length, key::eos_token, key::dataset_name, key::data_files]).unwrap(),
            "give --max_length None --dataset_name 'my rows' --data_files 'a*' b, and leave out --eos_token"
        );
        assert_eq!(clause(&[key::packing, key::seed]), None);
    }
}
