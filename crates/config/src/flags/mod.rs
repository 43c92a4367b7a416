//! The one table of flags: every flag of accelerate's launcher and of TRL's script, and ours.
//!
//! The parser, the help, the configuration files and `docs/flags.md` all come from it. To honour a flag
//! that is refused today, change its line in `table/` and read it in `job.rs`.

mod args;
mod kind;
mod manual;
mod table;

use anyhow::{Result, anyhow};
use serde_json::Value;

pub use args::{Position, arguments, given};
pub use kind::{Kind, boolean, says_nothing};
pub use manual::{json, markdown};

pub struct Section {
    title: &'static str,
    flags: &'static [Flag],
}

#[derive(Clone, Copy)]
pub struct Flag {
    pub name: &'static str,
    /// Older and other names.
    aliases: &'static [&'static str],
    short: Option<char>,
    pub kind: Kind,
    /// As it would be typed; empty if there is none.
    default: &'static str,
    pub fate: Fate,
    /// What it does, why it has no effect, or why it is refused and what to do instead.
    help: &'static str,
    /// What to say about a value that the flag does not take.
    remedy: &'static str,
    /// For a list, the words that it may hold; empty if any will do.
    members: &'static [&'static str],
    /// For a boolean, whether it is refused if it is given as false.
    needs_true: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Honoured,
    /// It changes the result, but does not do the work that it is named for.
    Partial,
    /// It cannot change the result.
    Accepted,
    /// An error, unless it is given its default value.
    Refused,
}

pub fn all() -> impl Iterator<Item = &'static Flag> {
    table::SECTIONS.iter().flat_map(|sections| *sections).flat_map(|section| section.flags)
}

/// The flag with this name or alias, written with dashes or underscores.
pub fn find(name: &str) -> Option<&'static Flag> {
    let name = name.replace('-', "_");
    all().find(|flag| flag.names().any(|known| known == name))
}

/// Whether the value of the flag with this name may be a key, and so must never be shown.
pub fn is_secret(name: &str) -> bool {
    // Old scripts took a token there, or a boolean.
    find(name).is_some_and(|flag| flag.kind == Kind::Secret || flag.name == "use_auth_token")
}

/// The name of the flag that was probably meant by `name`. One that does something is the likelier.
pub fn nearest(name: &str) -> Option<&'static str> {
    // Comparing takes time in proportion to the word's length, and no name is near this.
    let word = name.chars().take(100).collect::<String>().replace('-', "_").to_lowercase();
    // Other trainers' names for it. To leave one of them out would change the result.
    if ["block_size", "cutoff_len", "model_max_length", "sequence_len"].contains(&word.as_str()) {
        return Some("max_length");
    }
    let likeness = |candidate: &str| {
        let spelling = strsim::normalized_damerau_levenshtein(&word, candidate);
        // argparse takes abbreviations, so people write --gradient_accumulation.
        if word.len() >= 4 && candidate.contains(&word) { 0.75 + spelling / 4.0 } else { spelling }
    };
    let doubt = |flag: &Flag| match flag.fate {
        Fate::Honoured | Fate::Partial => 0.0,
        Fate::Accepted => 0.1,
        Fate::Refused => 0.25,
    };
    let scored = all().flat_map(|flag| flag.names().map(move |name| (flag, name)));
    // A shared ending such as _config is not enough: a wrong suggestion gets taken.
    let scored = scored.map(|(flag, name)| (likeness(name), flag)).filter(|scored| scored.0 >= 0.7);
    let scored = scored.map(|(likeness, flag)| (likeness - doubt(flag), flag.name));
    scored.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|scored| scored.1)
}

impl Flag {
    fn names(&self) -> impl Iterator<Item = &'static str> {
        std::iter::once(self.name).chain(self.aliases.iter().copied())
    }

    /// Each way to write it, since the parser does not say which one was typed.
    pub fn spellings(&self) -> String {
        self.names().map(|name| format!("--{name}")).collect::<Vec<_>>().join(" or ")
    }

    pub fn default_value(&self) -> Value {
        if self.default.is_empty() {
            return Value::Null;
        }
        self.kind.parse(&self.default.into()).expect("a test parses every default")
    }

    /// As in transformers, `--no_NAME` exists where the default is true.
    fn negation(&self) -> Option<String> {
        (self.default == "true").then(|| format!("no_{}", self.name))
    }

    /// The typed value of `raw`. The error reads on from the flag's name and value.
    pub fn judge(&self, raw: &Value) -> Result<Value> {
        let parsed = self.kind.parse(raw);
        match (self.fate, parsed) {
            (Fate::Refused, Ok(value)) if value == self.default_value() => Ok(value),
            (Fate::Refused, _) if self.default.is_empty() && says_nothing(raw) => Ok(Value::Null),
            (Fate::Refused, _) => Err(anyhow!("is refused. {}", self.help)),
            (_, Err(error)) if self.remedy.is_empty() || self.needs_true => Err(error),
            (_, Err(error)) => Err(anyhow!("{error} {}", self.remedy)),
            (_, Ok(value)) if self.has_stranger(&value) => {
                Err(anyhow!("is refused: give --{} any of {}.", self.name, self.members.join(", ")))
            }
            (_, Ok(value)) if self.needs_true && value == false => {
                Err(anyhow!("is refused. {}", self.remedy))
            }
            (_, Ok(value)) => Ok(value),
        }
    }

    fn has_stranger(&self, list: &Value) -> bool {
        let mut words = list.as_array().into_iter().flatten().filter_map(Value::as_str);
        !self.members.is_empty() && words.any(|word| !self.members.contains(&word))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn the_table_is_sound() {
        let mut names = HashSet::new();
        for flag in all() {
            assert!(flag.names().all(|name| names.insert(name)), "{} shares a name", flag.name);
            assert!(
                flag.default.is_empty() || flag.kind.parse(&flag.default.into()).is_ok(),
                "{}",
                flag.name
            );
            assert!(flag.help.ends_with('.'), "{}", flag.name);
        }
    }

    #[test]
    fn slips_and_abbreviations_find_their_flag() {
        for (written, meant) in [
            ("lerning-rate", "learning_rate"),
            ("model", "model_name_or_path"),
            ("train_batch_size", "per_device_train_batch_size"),
            ("gradient_accumulation", "gradient_accumulation_steps"),
            ("max_seq_len", "max_length"),
            ("Output_Dir", "output_dir"),
            ("epochs", "num_train_epochs"),
            ("block_size", "max_length"),
        ] {
            assert_eq!(nearest(written), Some(meant));
        }
        assert_eq!(["zzzzqqq", "quantization_config", "swanlab_workspace"].map(nearest), [None; 3]);
    }
}
