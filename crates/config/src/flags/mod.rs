//! The table of flags: every flag of accelerate's launcher and of TRL's script, and shardtune's own.
//!
//! A flag is declared once, in `table/`:
//!
//! ```text
//! weight_decay: f64 = honoured(Number, "0", Hyperparameter, "Weight decay, for everything but ...");
//! ```
//!
//! That gives its name, the type that it is read as, its [`Support`], its [`Kind`], its default, what a change
//! means [on resume](OnResume), and its help. `.aliases(..)`, `.per_machine()` and others may follow. The parser,
//! the help, the configuration files, `docs/flags.md`, and the comparisons on resume and between machines all
//! come from the declaration.
//!
//! To add a flag, declare it and read it in `validate/` with `values.get(key::weight_decay)`. Tests then ask for
//! a new `docs/flags.md`, and for a line in `crates/shardtune/tests/fixtures/offered.txt`.

mod args;
mod declaration;
mod docs;
mod kind;
mod suggestions;
mod table;
pub mod value_types;

pub use args::{Position, arguments, from_matches};
#[cfg(test)]
pub(crate) use declaration::FLAGS_READ;
pub use declaration::{Flag, Key, OnResume, Support};
pub use docs::{json, markdown};
pub use kind::Kind;
pub(crate) use kind::{is_unset, parse_bool, scalar_text};
pub use suggestions::hint;

/// The typed key of each flag that code reads, under the flag's own name.
pub mod key {
    pub use super::table::launcher::*;
    pub use super::table::older::*;
    pub use super::table::trainer::*;
}

pub fn all() -> impl Iterator<Item = &'static Flag> {
    table::sections().flat_map(|section| section.flags)
}

/// Finds the flag that a user or a file names, by name or alias, with dashes or underscores.
pub fn find(name: &str) -> Option<&'static Flag> {
    let name = name.replace('-', "_");
    all().find(|flag| flag.names().any(|known| known == name))
}

/// Whether the value of the flag with this name may be a token, and so must never be shown.
pub fn is_secret(name: &str) -> bool {
    find(name).is_some_and(|flag| flag.may_hold_secret)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_that_name_input_files_may_differ_by_machine() {
        for name in [
            "model_name_or_path",
            "adapter_name_or_path",
            "dataset_name",
            "data_files",
            "eval_dataset_name",
            "chat_template_path",
        ] {
            assert!(find(name).unwrap().is_per_machine, "{name}");
        }
    }
}
