//! No flag or command that a release had may go.

use std::collections::BTreeSet;

use clap::{Arg, Command};
use config::Method;
use config::flags::{self, Position};

use crate::commands::program;

/// Lists each spelling of the command's flags that is not refused.
fn spellings(method: Method) -> BTreeSet<String> {
    let table = flags::json(method);
    let working = table.as_array().unwrap().iter().filter(|flag| flag["fate"] != "refused");
    let spellings = working.flat_map(|flag| flag["spellings"].as_array().unwrap());
    spellings.map(|word| word.as_str().unwrap().to_owned()).collect()
}

/// Lists the flags of the table that all three commands take, and then each command with the flags that are its own.
fn offered() -> BTreeSet<String> {
    let tables = Method::ALL.map(spellings);
    let mut lines = BTreeSet::new();
    for (method, table) in Method::ALL.iter().zip(&tables) {
        for word in table {
            let is_shared = tables.iter().all(|table| table.contains(word));
            lines.insert(if is_shared { word.clone() } else { format!("{method} {word}") });
        }
    }
    let of_table = flags::arguments(Method::Sft, Position::BeforeScript);
    add_subcommands(&program(), "", &of_table, &mut lines);
    lines
}

fn add_subcommands(parent: &Command, prefix: &str, of_table: &[Arg], lines: &mut BTreeSet<String>) {
    for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
        let name = format!("{prefix}{}", command.get_name());
        let takes_table = command.get_arguments().any(|arg| arg.get_id() == "config_file");
        let is_own = |arg: &&Arg| {
            !(arg.is_hide_set() || takes_table && of_table.iter().any(|a| a.get_id() == arg.get_id()))
        };
        let own = command.get_arguments().filter(is_own).filter_map(Arg::get_long);
        lines.extend(own.map(|long| format!("{name} --{long}")));
        add_subcommands(command, &format!("{name} "), of_table, lines);
        lines.insert(name);
    }
}

#[test]
fn what_a_release_offered_is_still_offered() {
    let pinned = include_str!("../../../tests/fixtures/offered.txt").lines().map(str::to_owned).collect();
    let offered = offered();
    let lines =
        |from: &BTreeSet<String>, without| from.difference(without).cloned().collect::<Vec<_>>().join("\n");
    let (gone, new) = (lines(&pinned, &offered), lines(&offered, &pinned));
    assert!(gone.is_empty(), "users' commands would break without:\n{gone}");
    assert!(new.is_empty(), "add these to tests/fixtures/offered.txt:\n{new}\n");
}
