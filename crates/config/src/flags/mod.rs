//! The table of flags: every flag of accelerate's launcher and of TRL's scripts, and shardtune's own.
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
//! Every command takes a flag, unless `.only(..)` names those that do. `.defaults(..)` gives a command its own
//! default, and `.variants(..)` its own kind, support and help. [`of`] lists the flags as one command has them.
//!
//! To add a flag, declare it and read it in `validate/` with `values.get(key::weight_decay)`. Tests then ask for
//! a new `docs/flags.md` and `python/shardtune/_flags.py`, and for a line in
//! `crates/shardtune/tests/fixtures/offered.txt`.

mod args;
mod declaration;
mod docs;
mod kind;
mod python;
mod suggestions;
mod table;
pub mod value_types;

use std::sync::LazyLock;

use crate::Method;

pub use args::{Position, arguments, from_matches};
#[cfg(test)]
pub(crate) use declaration::FLAGS_READ;
pub use declaration::{Flag, Key, OnResume, Support};
pub use docs::{json, markdown};
pub use kind::Kind;
pub(crate) use kind::{is_unset, parse_bool, scalar_text};
pub use python::python;
pub use suggestions::hint;

/// The typed key of each flag that code reads, under the flag's own name.
pub mod key {
    pub use super::table::launcher::*;
    pub use super::table::older::*;
    pub use super::table::preferences::*;
    pub use super::table::trainer::*;
}

/// Lists the flags of every command, as they are declared.
pub fn all() -> impl Iterator<Item = &'static Flag> {
    table::sections().flat_map(|section| section.flags)
}

/// Lists the flags that `method` takes, each [as it is there](Flag::under).
pub fn of(method: Method) -> impl Iterator<Item = &'static Flag> {
    static TABLES: LazyLock<[Vec<Flag>; Method::ALL.len()]> = LazyLock::new(|| {
        let table =
            |method| all().filter(move |flag| flag.is_taken_by(method)).map(move |flag| flag.under(method));
        Method::ALL.map(|method| table(method).collect())
    });
    TABLES[method as usize].iter()
}

/// Lists the flags under one heading of the help.
pub(crate) fn in_section(title: &str) -> impl Iterator<Item = &'static Flag> {
    table::sections().find(|section| section.title == title).expect("the table has that section").flags.iter()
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
            "sample_prompts",
        ] {
            assert!(find(name).unwrap().is_per_machine, "{name}");
        }
    }
}
