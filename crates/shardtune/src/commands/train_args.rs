//! The command line of `sft`, `dpo`, `kto`, `launch`, `plan` or `eval`, validated from end to end before anything is started.

use std::path::PathBuf;

use anyhow::Result;
use clap::ArgMatches;
use config::Method;
use config::compat::script;
use config::flags::{self, Flag};
use config::layering::RawFlags;
use config::options::EvalRequest;
use config::validate::upload::UploadOptions;
use config::validate::{JobConfig, notes};
use config::values::FlagValues;
use serde_json::Value;

use crate::exit::Failure;
use crate::{console, launch};

pub(super) struct TrainArgs {
    pub(super) values: FlagValues,
    pub(super) job: JobConfig,
    pub(super) upload: Option<UploadOptions>,
    pub(super) notes: Vec<String>,
}

impl TrainArgs {
    pub(super) fn from_matches(method: Method, matches: &ArgMatches) -> Result<Self, Failure> {
        Self::new(method, flags::from_matches(matches), None, None).map_err(Failure::usage)
    }

    pub(super) fn for_eval(
        method: Method,
        matches: &ArgMatches,
        request: EvalRequest,
    ) -> Result<Self, Failure> {
        let read = || {
            let raw = RawFlags::new(method, flags::from_matches(matches))?.with_files(None)?;
            let mut values = raw.validate()?;
            values.eval_request = Some(request);
            Self::validate(&raw, values, Vec::new())
        };
        read().map_err(Failure::usage)
    }

    /// `default_file` is read if there is no `--config_file`.
    pub(super) fn new(
        method: Method,
        command_line: Vec<(&'static Flag, Value)>,
        script: Option<&str>,
        default_file: Option<PathBuf>,
    ) -> Result<Self> {
        let raw = RawFlags::new(method, command_line)?.with_files(default_file)?;
        let mut values = raw.validate()?;
        let mut notes = Vec::new();
        if let Some(file) = &raw.default_file {
            notes.push(format!("using {}", file.display()));
        }
        if let Some(script) = script {
            notes.extend(script::apply(script, &mut values));
        }
        Self::validate(&raw, values, notes)
    }

    /// This also sets the variables of the `--config` file.
    fn validate(raw: &RawFlags, values: FlagValues, mut notes: Vec<String>) -> Result<Self> {
        set_environment(&raw.environment);
        let job = JobConfig::new(&values)?;
        if job.eval.is_some() {
            notes.extend(notes::of_eval_job(&values, &job.options));
            return Ok(Self { values, job, upload: None, notes });
        }
        notes.extend(notes::collect(&values, &job.options));
        let upload = UploadOptions::new(&values, raw, &job.options.output_dir)?;
        Ok(Self { values, job, upload, notes })
    }

    pub(super) fn print_notes(&self) {
        self.notes.iter().for_each(|note| console::note(note));
    }

    /// Runs the job under shardtune's own launcher.
    pub(super) fn launch(&self) -> Result<(), Failure> {
        self.print_notes();
        launch::run(&self.values, &self.job, self.upload.as_ref())
    }
}

/// Sets the variables for this process, which may be a rank itself, and for all that it spawns.
#[allow(unsafe_code)]
fn set_environment(variables: &[(String, String)]) {
    for (name, value) in variables {
        // SAFETY: the command line is read before any thread is started.
        unsafe { std::env::set_var(name, value) };
    }
}
