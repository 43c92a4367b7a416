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
mod table;
pub mod value_types;

pub use args::{Position, arguments, from_matches};
#[cfg(test)]
pub(crate) use declaration::FLAGS_READ;
pub use declaration::{Flag, Key, OnResume, Support};
pub use docs::{json, markdown};
pub use kind::Kind;
pub(crate) use kind::{is_unset, parse_bool, scalar_text};

/// The typed key of each flag that code reads, under the flag's own name.
pub mod key {
    pub use super::table::launcher::*;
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

/// Suggests the flag that was probably meant by the unknown `name`.
pub fn nearest(name: &str) -> Option<&'static str> {
    // The comparison takes time in proportion to the word's length, and no flag's name is this long.
    let word = name.chars().take(100).collect::<String>().replace('-', "_").to_lowercase();
    // These are other trainers' names for --max_length. The advice to leave one out would change the result.
    if ["block_size", "cutoff_len", "model_max_length", "sequence_len"].contains(&word.as_str()) {
        return Some(key::max_length.name);
    }
    let similarity = |candidate: &str| {
        let spelling = strsim::normalized_damerau_levenshtein(&word, candidate);
        // argparse takes abbreviations, so people write --gradient_accumulation.
        if word.len() >= 4 && candidate.contains(&word) { 0.75 + spelling / 4.0 } else { spelling }
    };
    // A flag that does something is more likely to be meant.
    let penalty = |flag: &Flag| match flag.support {
        Support::Honoured | Support::Partial => 0.0,
        Support::Accepted => 0.1,
        Support::Refused => 0.25,
    };
    all()
        .flat_map(|flag| flag.names().map(move |name| (flag, name)))
        .map(|(flag, name)| (similarity(name), flag))
        // Users take a wrong suggestion too, so a shared ending such as _config must not be enough.
        .filter(|&(similarity, _)| similarity >= 0.7)
        .map(|(similarity, flag)| (similarity - penalty(flag), flag.name))
        .reduce(|best, next| if next.0 > best.0 { next } else { best })
        .map(|(_, name)| name)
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

    #[test]
    fn typos_and_abbreviations_find_their_flag() {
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
