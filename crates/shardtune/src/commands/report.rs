//! `shardtune report`: writes the HTML page about one or more runs.

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Command, value_parser};

use super::args::{option, output_dir, values};
use crate::console::print;

pub(super) const NAME: &str = "report";

pub(super) fn command() -> Command {
    let page = option("output", "FILE", "Where to write it [default: report.html in the first folder]");
    Command::new(NAME)
        .about("Write one self-contained HTML page about finished or running jobs")
        .args([output_dir().num_args(1..), page.short('o').value_parser(value_parser!(PathBuf))])
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    let folders: Vec<PathBuf> = values(matches, "OUTPUT_DIR");
    let page = report::write_page(&folders, matches.get_one("output").map(PathBuf::as_path))?;
    print(format!("{}\n", page.display()))
}
