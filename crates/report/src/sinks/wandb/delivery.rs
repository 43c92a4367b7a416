//! Decides which W&B run a journal's run goes to, from what the journal recorded and the current environment.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::init_args::{InitArgs, Resume};
use super::python_json::Object;
use super::run_path::WandbRunPath;
use super::settings::{WandbSettings, is_same_server};
use super::sync_state::SyncState;
use crate::format::shell_quote;
use crate::journal::Run;
use crate::sinks::context::{SinkContext, Status};

/// One run on its way to W&B, online or offline.
pub(crate) struct Delivery<'a> {
    pub(super) run: &'a Run,
    pub(super) settings: &'a WandbSettings,
    pub(super) ctx: &'a SinkContext,
    pub(super) args: InitArgs,
}

impl<'a> Delivery<'a> {
    /// Takes the arguments that the run recorded last, or those of this environment if it recorded none.
    ///
    /// Each part of the run path is the latest that was given, so a resume stays in the same W&B run unless it names
    /// another. What is set in `overrides` comes last.
    pub(crate) fn new(
        run: &'a Run,
        settings: &'a WandbSettings,
        overrides: &WandbRunPath,
        ctx: &'a SinkContext,
    ) -> Result<Self> {
        let by_attempt: Vec<_> =
            run.attempts.iter().map(|attempt| InitArgs::recorded_in(&attempt.start.sinks)).collect();
        let newest_first = || by_attempt.iter().rev().flatten();
        let mut args = match newest_first().next().cloned() {
            Some(args) => InitArgs { resume: Resume::parse(settings)?.or(args.resume), ..args },
            None => {
                let mut warnings = Vec::new();
                let args = InitArgs::new(settings, &mut warnings)?;
                warnings.into_iter().for_each(|text| ctx.send(Status::Warning(text)));
                args
            }
        };
        if settings.get("WANDB_BASE_URL").is_none() && !is_same_server(&args.base_url, &settings.base_url()?)
        {
            bail!(
                "this run was meant for another server: set WANDB_BASE_URL={} if you trust it",
                shell_quote(&args.base_url)
            );
        }
        let trial = newest_first().chain([&args]).find(|args| args.sweep.is_some()).cloned();

        let state = SyncState::load(run);
        for (i, recorded) in by_attempt.iter().enumerate() {
            let requested = recorded.as_ref().map(|args| &args.path);
            let used = state.as_ref().filter(|state| state.attempts == i + 1).map(|state| &state.path);
            for path in requested.into_iter().chain(used) {
                args.path = path.clone().or(args.path);
            }
        }
        args.path = overrides.clone().or(args.path);
        args.path.validate()?;

        // A resume stays in its sweep. A copy that is sent elsewhere does not, since the sweep may not exist there.
        let trial = trial.filter(|trial| trial.path.is_subset_of(&args.path)).unwrap_or_default();
        (args.sweep, args.sweep_parameters) = (trial.sweep, trial.sweep_parameters);
        args.name = run.name().map(String::from).or(args.name);
        Ok(Self { run, settings, ctx, args })
    }

    pub(super) fn project(&self) -> &str {
        self.args.path.project.as_deref().unwrap_or("huggingface")
    }

    /// The W&B run's id.
    pub(super) fn id(&self) -> &str {
        // The id becomes part of file names, and the journal is untrusted.
        let is_valid = |id: &&str| id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let original = self.run.attempts[0].start.original_run_id.as_deref().filter(is_valid);
        self.args.path.id.as_deref().or(original).unwrap_or(self.run.id())
    }

    /// The W&B run's config. A sweep's values override the flags', as in W&B's client.
    ///
    /// The sweep's search looks for its values in the runs' configs, and would not recognise `2` as `SHARD_GRAD_OP`.
    pub(super) fn config(&self) -> Object {
        let mut config = self.run.last_attempt().start.logger_config();
        config.extend(self.args.sweep_parameters.clone());
        config
    }

    pub(super) fn info(&self, text: String) {
        if !self.settings.is_on("WANDB_SILENT") {
            self.ctx.send(Status::Info(text));
        }
    }

    /// `WANDB_RESUME=auto` keeps the id in a file until the run has succeeded.
    pub(super) fn write_auto_resume_file(&self) -> Result<()> {
        if self.args.resume == Some(Resume::Auto) {
            let path = self.settings.auto_resume_file();
            fs::create_dir_all(self.settings.wandb_dir())
                .and_then(|()| fs::write(&path, json!({"run_id": self.id()}).to_string()))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    pub(super) fn remove_auto_resume_file(&self) {
        if self.args.resume == Some(Resume::Auto) {
            let _ = fs::remove_file(self.settings.auto_resume_file());
        }
    }
}

/// Tells the user of a failure that trying again will not mend, and sleeps until training ends.
pub(super) fn warn_and_wait_for_end(ctx: &SinkContext, why: &str) {
    ctx.send(Status::Warning(format!(
        "W&B: {why}\nTraining goes on; `shardtune sync` can send the run later."
    )));
    ctx.wait_for_end(Duration::MAX);
}
