//! The table written out, for people (`docs/flags.md`) and for scripts.

use std::fmt::Write;

use serde_json::{Value, json};

use super::{Fate, Flag, Kind, table};

const INTRODUCTION: &str = "\
# Flags

This page is the output of `shardtune flags`. It holds every flag of accelerate 1.16.0's launcher and of
TRL 1.20.0's `sft.py`, their spellings of May 2024, and shardtune's own. [Migrating](migrating.md) has the
syntax and the configuration files.

| Fate | Meaning |
|---|---|
| honoured | It does what it does under accelerate and TRL, or what is said here. |
| partial | It does only the part that is said here, and not the work that it is named for. The run says so. |
| accepted | It cannot change the result, so it does nothing. The run lists such flags in one line, and gives a line of its own to one that asks for work that is not done. |
| refused | It is an error that says what to do instead, unless it is given its default value. |
";

pub fn markdown() -> String {
    let mut page = INTRODUCTION.to_owned();
    for section in table::SECTIONS.iter().flat_map(|sections| *sections) {
        let _ =
            writeln!(page, "\n## {}\n\n| Flag | Default | Fate | Notes |\n|---|---|---|---|", section.title);
        let alike = |a: &Flag, b: &Flag| (a.fate, a.help) == (b.fate, b.help);
        for flags in section.flags.chunk_by(alike) {
            page += &row(flags);
        }
    }
    page
}

/// One flag, or several that share their fate and its reason.
fn row(flags: &[Flag]) -> String {
    let flag = &flags[0];
    let shorts = flags.iter().filter_map(|flag| flag.short).map(|short| format!("`-{short}`"));
    let names: Vec<_> =
        flags.iter().flat_map(Flag::names).map(|name| format!("`--{name}`")).chain(shorts).collect();
    let (mut default, mut notes) = (String::new(), flag.help.to_owned());
    if flags.len() == 1 && !flag.default.is_empty() {
        default = format!("`{}` ", flag.default);
    }
    if let ([_], Kind::Choice(choices)) = (flags, flag.kind) {
        let _ = write!(notes, " Takes `{}`.", choices.join("`, `"));
    }
    if !flag.remedy.is_empty() {
        let refused = if flag.needs_true { "`false` is" } else { "Other values are" };
        let _ = write!(notes, " {refused} refused. {}", flag.remedy);
    }
    format!("| {} | {default}| {} | {notes} |\n", names.join(", "), flag.fate.word())
}

pub fn json() -> Value {
    let entry = |flag: &Flag| {
        let short = flag.short.map(|short| format!("-{short}"));
        let spellings =
            flag.names().map(str::to_owned).chain(flag.negation()).map(|name| format!("--{name}"));
        json!({
            "name": flag.name,
            "spellings": spellings.chain(short).collect::<Vec<_>>(),
            "takes": flag.kind.describe(),
            "default": flag.default_value(),
            "fate": flag.fate.word(),
            "help": flag.help,
        })
    };
    super::all().map(entry).collect()
}

impl Fate {
    fn word(self) -> &'static str {
        match self {
            Self::Honoured => "honoured",
            Self::Partial => "partial",
            Self::Accepted => "accepted",
            Self::Refused => "refused",
        }
    }
}
