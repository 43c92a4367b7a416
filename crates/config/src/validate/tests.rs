//! Checks that no flag is declared as honoured and then ignored.

use super::upload::UploadOptions;
use super::{JobConfig, notes};
use crate::Method;
use crate::compat::script;
use crate::flags::{self, FLAGS_READ, Position, Support};
use crate::layering::{self, RawFlags};
use crate::values::FlagValues;

/// Some flags are read only beside another one. Between them, these command lines reach every read.
const COMMAND_LINES: &[&str] =
    &["", "--use_peft", "--use_deepspeed", "--push_to_hub", "--eval_strategy steps --load_best_model_at_end"];

/// Does what `shardtune launch` does, except for the notes: a flag that only gets a note is not honoured.
fn configure(method: Method, line: &str) -> (FlagValues, JobConfig) {
    let command = clap::Command::new("launch").args(flags::arguments(method, Position::Anywhere));
    let line = format!("launch --model_name_or_path m --dataset_name d {line}");
    let matches = command.try_get_matches_from(line.split_whitespace()).unwrap();
    let command_line = flags::from_matches(&matches);
    assert_eq!(script::method(&format!("{method}.py"), &command_line).unwrap(), method);
    let raw = RawFlags::new(method, command_line).unwrap().with_files(None).unwrap();
    let values = raw.validate().unwrap();
    let job = JobConfig::new(&values).unwrap();
    UploadOptions::new(&values, &raw, &job.options.output_dir).unwrap();
    (values, job)
}

#[test]
fn every_honoured_flag_is_read() {
    Method::ALL.into_iter().for_each(check_reads);
}

fn check_reads(method: Method) {
    let jobs: Vec<_> = COMMAND_LINES.iter().map(|line| configure(method, line)).collect();
    let read = FLAGS_READ.take();
    for (values, job) in &jobs {
        notes::collect(values, &job.options);
    }
    let noted = FLAGS_READ.take();
    let unread: Vec<_> = flags::of(method)
        .filter(|flag| {
            flag.support == Support::Honoured
                || flag.support == Support::Partial && !noted.contains(flag.name)
        })
        .filter(|flag| !read.contains(flag.name) && !layering::holds_other_flags(flag))
        .map(|flag| flag.name)
        .collect();
    assert!(
        unread.is_empty(),
        "these flags of {method} are declared as honoured, but their values are never read: {unread:?}. Read each in \
         validate/, or add a line to COMMAND_LINES if it is read only beside another flag"
    );
}
