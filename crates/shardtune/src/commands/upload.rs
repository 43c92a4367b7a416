//! `shardtune upload`: sends a saved model to the Hub, as `--push_to_hub` does at the end of a run.

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Command, value_parser};
use hub::UploadRepo;

use super::args::{option, output_dir, value};
use crate::console::print;

pub(super) const NAME: &str = "upload";

pub(super) fn command() -> Command {
    Command::new(NAME).about("Upload a run's model or a merged one to the Hub").args([
        output_dir(),
        option("hub_model_id", "NAME", "The repository to upload to").required(true),
        option("hub_revision", "BRANCH", "The branch to upload to"),
        option("hub_private_repo", "BOOL", "Make the repository private, if it is new")
            .value_parser(value_parser!(bool))
            .num_args(0..=1)
            .default_missing_value("true")
            .default_value("false"),
        option("commit_message", "TEXT", "The commit's message").default_value("End of training"),
    ])
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    let dir: PathBuf = value(matches, "OUTPUT_DIR");
    let files = train::exported_files(&dir)?;
    let name: String = value(matches, "hub_model_id");
    let branch = matches.get_one::<String>("hub_revision").map(String::as_str);
    let repo = UploadRepo::prepare(&name, branch, value(matches, "hub_private_repo"), None)?;
    let url = repo.commit(&dir, &files, &value::<String>(matches, "commit_message"))?;
    print(format!("Uploaded to {url}\n"))
}
