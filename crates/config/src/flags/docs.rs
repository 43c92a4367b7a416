//! Prints the table: as Markdown for `docs/flags.md`, and as JSON for scripts.

use std::fmt::Write;

use serde_json::{Value, json};

use super::{Flag, Kind, Support, table};
use crate::Method;

const INTRODUCTION: &str = "\
# Flags

This page is the output of `shardtune flags`. It holds every flag of accelerate 1.16.0's launcher and of
TRL 1.20.0's `sft.py`, `dpo.py` and `kto.py`, those of their earlier releases, and shardtune's own.
[Migrating](migrating.md) has the syntax and the configuration files.

A row whose notes start with commands in bold holds only for those. `shardtune flags COMMAND` lists the flags of one.

| Support | Meaning |
|---|---|
| honoured | It does what it does under accelerate and TRL, or what is said here. |
| partial | It does only the part that is said here, and not the work that it is named for. The run says so. |
| accepted | It cannot change the result, so it does nothing. The run lists such flags in one note. A flag that asks for work that is not done gets a note of its own. |
| refused | It is an error that says what to do instead, unless it is given its default value. |
";

/// A flag as some commands have it.
type Entry = (Flag, Vec<Method>);

pub fn markdown(methods: &[Method]) -> String {
    let mut page = INTRODUCTION.to_owned();
    for section in table::sections() {
        let entries: Vec<_> = section.flags.iter().flat_map(|flag| entries(flag, methods)).collect();
        if entries.is_empty() {
            continue;
        }
        let _ = writeln!(
            page,
            "\n## {}\n\n| Flag | Default | Support | Notes |\n|---|---|---|---|",
            section.title
        );
        let alike = |(a, a_methods): &Entry, (b, b_methods): &Entry| {
            (a.support, a.help, a_methods) == (b.support, b.help, b_methods)
        };
        for entries in entries.chunk_by(alike) {
            let flags: Vec<_> = entries.iter().map(|&(flag, _)| flag).collect();
            let taken_by = &entries[0].1;
            page += &row(&flags, (taken_by != methods).then_some(taken_by));
        }
    }
    page
}

/// Returns an entry for each form that the flag has among `methods`.
fn entries(flag: &Flag, methods: &[Method]) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    for &method in methods.iter().filter(|&&method| flag.is_taken_by(method)) {
        let flag = flag.under(method);
        match entries.iter_mut().find(|(other, _)| (other.default, other.help) == (flag.default, flag.help)) {
            Some((_, taken_by)) => taken_by.push(method),
            None => entries.push((flag, vec![method])),
        }
    }
    entries
}

/// Makes the row of one flag, or of several that share their support and their help.
fn row(flags: &[Flag], only: Option<&[Method]>) -> String {
    let flag = &flags[0];
    let shorts = flags.iter().filter_map(|flag| flag.short).map(|short| format!("`-{short}`"));
    let names: Vec<_> =
        flags.iter().flat_map(Flag::names).map(|name| format!("`--{name}`")).chain(shorts).collect();
    let (mut default, mut notes) = (String::new(), flag.help.to_owned());
    if let Some(methods) = only {
        let names: Vec<_> = methods.iter().map(|method| method.name()).collect();
        notes = format!("**{}:** {notes}", names.join(", "));
    }
    if flags.len() == 1 && !flag.default.is_empty() {
        default = format!("`{}` ", flag.default);
    }
    if let ([_], Kind::Choice(choices) | Kind::Choices(choices)) = (flags, flag.kind) {
        let _ = write!(notes, " Takes `{}`.", choices.join("`, `"));
    }
    for (spelling, value) in flag.synonyms {
        let _ = write!(notes, " `{spelling}` is `{value}`.");
    }
    if !flag.remedy.is_empty() {
        let _ = write!(notes, " Other values are refused. {}", flag.remedy);
    }
    format!("| {} | {default}| {} | {notes} |\n", names.join(", "), flag.support.label())
}

pub fn json(method: Method) -> Value {
    let entry = |flag: &Flag| {
        let short = flag.short.map(|short| format!("-{short}"));
        let spellings =
            flag.names().map(str::to_owned).chain(flag.negation()).map(|name| format!("--{name}"));
        json!({
            "name": flag.name,
            "spellings": spellings.chain(short).collect::<Vec<_>>(),
            "takes": flag.kind.describe(),
            "default": flag.default_value(),
            // Users' scripts read this key, so it keeps its released name.
            "fate": flag.support.label(),
            "help": flag.help,
        })
    };
    super::of(method).map(entry).collect()
}

impl Support {
    fn label(self) -> &'static str {
        match self {
            Self::Honoured => "honoured",
            Self::Partial => "partial",
            Self::Accepted => "accepted",
            Self::Refused => "refused",
        }
    }
}
