//! Command lines and files as people write them, and the options that they must give.

mod command_line;
mod deepspeed;
mod files;
mod messages;
mod method;
mod offered;
mod preferences;
mod scripts;

use std::io::Write;

use config::{Method, Options};
use tempfile::NamedTempFile;

use super::train_args::TrainArgs;
use super::{launch, program};
use crate::exit::Failure;

const REQUIRED_FLAGS: &str = "--model_name_or_path m --dataset_name d";

/// `+` stands for a space inside a word.
fn parse(line: &str) -> Result<TrainArgs, Failure> {
    let words = line.split_whitespace().map(|word| word.replace('+', " "));
    let matches = program().try_get_matches_from(["shardtune".into()].into_iter().chain(words)).unwrap();
    match matches.subcommand().unwrap() {
        ("launch", matches) => launch::train_args(matches),
        (name, matches) => TrainArgs::from_matches(Method::named(name).unwrap(), matches),
    }
}

fn job(command: &str, flags: &str) -> TrainArgs {
    parse(&format!("{command} {REQUIRED_FLAGS} {flags}")).unwrap()
}

fn refusal(command: &str, flags: &str) -> String {
    parse(&format!("{command} {REQUIRED_FLAGS} {flags}")).err().expect(flags).message
}

fn sft(flags: &str) -> TrainArgs {
    job("sft", flags)
}

fn options(flags: &str) -> Options {
    sft(flags).job.options
}

fn error(flags: &str) -> String {
    refusal("sft", flags)
}

/// Runs `check` with the path of a file that holds `content`.
fn with_file<T>(content: impl AsRef<[u8]>, check: impl FnOnce(&str) -> T) -> T {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    check(file.path().to_str().unwrap())
}
