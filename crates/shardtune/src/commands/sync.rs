//! `shardtune sync`: sends a run's journal to W&B after the fact.

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Command};

use super::args::{option, output_dir, value};

pub(super) const NAME: &str = "sync";

pub(super) fn command() -> Command {
    Command::new(NAME).about("Send W&B whatever it lacks of a run").args([
        output_dir(),
        option("entity", "NAME", "The team or user, in place of the run's own"),
        option("project", "NAME", "The project, in place of the run's own"),
        option("id", "ID", "W&B's id for the run, in place of the run's own"),
    ])
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    let [entity, project, id] = ["entity", "project", "id"].map(|name| matches.get_one(name).cloned());
    report::sync(&value::<PathBuf>(matches, "OUTPUT_DIR"), &report::WandbRunPath { entity, project, id })
}
