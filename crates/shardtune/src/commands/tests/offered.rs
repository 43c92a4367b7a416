//! No flag or command that a release had may go.

use std::collections::BTreeSet;

use clap::Arg;
use config::flags::Position;

use crate::commands::program;

/// Lists each spelling in the table that is not refused, and then each command with the flags that are its own.
fn offered() -> BTreeSet<String> {
    let table = config::flags::json();
    let working = table.as_array().unwrap().iter().filter(|flag| flag["fate"] != "refused");
    let spellings = working.flat_map(|flag| flag["spellings"].as_array().unwrap());
    let mut lines: BTreeSet<_> = spellings.map(|word| word.as_str().unwrap().to_owned()).collect();
    let of_table: Vec<Arg> = config::flags::arguments(Position::Anywhere).into_iter().collect();
    for command in program().get_subcommands().filter(|command| !command.is_hide_set()) {
        let name = command.get_name();
        let takes_table = ["sft", "launch", "plan"].contains(&name);
        let is_own = |arg: &&Arg| {
            !(arg.is_hide_set() || takes_table && of_table.iter().any(|a| a.get_id() == arg.get_id()))
        };
        let own = command.get_arguments().filter(is_own).filter_map(Arg::get_long);
        lines.extend(own.map(|long| format!("{name} --{long}")).chain([name.to_owned()]));
    }
    lines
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
