//! A command line, checked from end to end before anything is started.

use std::path::PathBuf;

use anyhow::Result;
use clap::ArgMatches;
use serde_json::Value;

use crate::commands;
use crate::exit::{self, Failure};
use config::compat::script;
use config::flags::{self, Flag};
use config::layering::RawFlags;
use config::validate::JobConfig;
use config::validate::notes;
use config::validate::upload::UploadOptions;
use config::values::FlagValues;

pub(crate) struct Request {
    pub(crate) values: FlagValues,
    pub(crate) job: JobConfig,
    pub(crate) upload: Option<UploadOptions>,
    notes: Vec<String>,
}

impl Request {
    pub(crate) fn from_sft(matches: &ArgMatches) -> Result<Self, Failure> {
        Self::new(flags::from_matches(matches), None, None).map_err(Failure::usage)
    }

    pub(crate) fn from_launch(matches: &ArgMatches) -> Result<Self, Failure> {
        let words: Vec<&String> = matches.get_many("script").into_iter().flatten().collect();
        let mut typed: Vec<_> = flags::from_matches(matches);
        // Before its flags are read: those of another script would only give puzzling errors.
        RawFlags::new(typed.clone())
            .and_then(|flags| script::check(words[0], &flags))
            .map_err(Failure::usage)?;
        typed.extend(flags::from_matches(&commands::parse(commands::sft(), &words)?));
        let default_file = hub::hf_home().join("accelerate/default_config.yaml");
        Self::new(typed, Some(words[0]), Some(default_file)).map_err(Failure::usage)
    }

    pub(crate) fn tell_notes(&self) {
        self.notes.iter().for_each(|note| exit::tell("note", note));
    }

    fn new(
        typed: Vec<(&'static Flag, Value)>,
        script: Option<&str>,
        default_file: Option<PathBuf>,
    ) -> Result<Self> {
        let raw = RawFlags::new(typed)?.with_files(default_file)?;
        let mut values = raw.validate()?;
        set_environment(&raw.environment);
        let mut notes =
            Vec::from_iter(raw.default_file.as_ref().map(|file| format!("using {}", file.display())));
        notes.extend(script.into_iter().flat_map(|script| script::apply(script, &mut values)));
        let job = JobConfig::new(&values)?;
        notes.extend(notes::collect(&values, &job.options));
        let upload = UploadOptions::new(&values, &raw, &job.options.output_dir)?;
        Ok(Self { values, job, upload, notes })
    }
}

/// What `shardtune sft` makes of these words. It prints nothing, and sets no variable.
pub fn options_of(words: &[&str]) -> Result<config::Options> {
    let matches = commands::sft().no_binary_name(true).try_get_matches_from(words)?;
    let values = RawFlags::new(flags::from_matches(&matches))?.with_files(None)?.validate()?;
    let options = JobConfig::new(&values)?.options;
    notes::collect(&values, &options);
    Ok(options)
}

/// For this process, which may be a rank itself, and for all that it spawns.
#[allow(unsafe_code)]
fn set_environment(variables: &[(String, String)]) {
    for (name, value) in variables {
        // SAFETY: the command line is read before any thread is started.
        unsafe { std::env::set_var(name, value) };
    }
}

#[cfg(test)]
mod tests;
