//! A command line, checked from end to end before anything is started.

use std::path::PathBuf;

use anyhow::Result;
use clap::ArgMatches;
use serde_json::Value;

use crate::commands;
use crate::exit::{self, Failure};
use crate::launch::upload::Upload;
use config::compat::script;
use config::flags::{self, Flag};
use config::layering::{Draft, Settings};
use config::validate::Job;
use config::validate::notes;

pub(crate) struct Request {
    pub(crate) settings: Settings,
    pub(crate) job: Job,
    pub(crate) upload: Option<Upload>,
    notes: Vec<String>,
}

impl Request {
    pub(crate) fn from_sft(matches: &ArgMatches) -> Result<Self, Failure> {
        Self::new(flags::given(matches).collect(), None, None).map_err(Failure::usage)
    }

    pub(crate) fn from_launch(matches: &ArgMatches) -> Result<Self, Failure> {
        let words: Vec<&String> = matches.get_many("script").into_iter().flatten().collect();
        let mut typed: Vec<_> = flags::given(matches).collect();
        // Before its flags are read: those of another script would only give puzzling errors.
        script::check(words[0], typed.iter().any(|(flag, _)| flag.name == "module"))
            .map_err(Failure::usage)?;
        typed.extend(flags::given(&commands::parse(commands::sft(), &words)?));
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
        let draft = Draft::gather(typed, default_file)?;
        let mut settings = draft.judge()?;
        set_environment(&draft.environment);
        let mut notes =
            Vec::from_iter(draft.unnamed_file.as_ref().map(|file| format!("using {}", file.display())));
        notes.extend(script.into_iter().flat_map(|script| script::apply(script, &mut settings)));
        let job = Job::new(&settings)?;
        notes.extend(notes::about(&settings, &job.options)?);
        let upload = Upload::asked_for(&settings, draft.text("hub_token"), &job.options.output_dir)?;
        Ok(Self { settings, job, upload, notes })
    }
}

/// What `shardtune sft` makes of these words. It prints nothing, and sets no variable.
pub fn options_of(words: &[&str]) -> Result<config::Options> {
    let matches = commands::sft().no_binary_name(true).try_get_matches_from(words)?;
    let settings = Draft::gather(flags::given(&matches).collect(), None)?.judge()?;
    let options = Job::new(&settings)?.options;
    notes::about(&settings, &options)?;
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
