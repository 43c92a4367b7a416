//! The settings that belong to a run, and not to the machine that delivers it. Most are arguments of `wandb.init`.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::python_json::Object;
use super::run_path::WandbRunPath;
use super::settings::{Mode, WandbSettings, sweep};
use crate::journal::SinkConfig;

/// The sink's name in `--report_to`, and the key under which the start event records the [`InitArgs`].
pub(crate) const NAME: &str = "wandb";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct InitArgs {
    /// This is compared with the environment's URL and never contacted, so a journal cannot redirect the API key.
    pub(super) base_url: String,
    pub(crate) offline: bool,
    #[serde(rename = "address")]
    pub(super) path: WandbRunPath,
    pub(super) resume: Option<Resume>,
    pub(super) name: Option<String>,
    pub(super) notes: Option<String>,
    pub(super) tags: Vec<String>,
    pub(super) group: Option<String>,
    pub(super) job_type: Option<String>,
    /// The id of the sweep that the run is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) sweep: Option<String>,
    #[serde(skip_serializing_if = "Object::is_empty")]
    pub(super) sweep_parameters: Object,
    pub(super) log_model: LogModel,
    /// Whether the terminal's lines are sent too.
    pub(super) console: bool,
}

impl InitArgs {
    pub(super) fn new(settings: &WandbSettings, warnings: &mut Vec<String>) -> Result<Self> {
        let text = |name| settings.get(name).map(String::from);
        let resume = Resume::parse(settings)?;
        let sweep = text("WANDB_SWEEP_ID");
        ensure!(
            sweep.iter().all(|id| id.trim() == id && !id.contains('/')),
            "WANDB_SWEEP_ID must be the sweep's id alone, with no space around it: its entity and project go in \
             WANDB_ENTITY and WANDB_PROJECT"
        );
        // transformers always passes a project, which overrides that of the settings files except in a sweep.
        let project =
            if sweep.is_some() { settings.get("WANDB_PROJECT") } else { settings.var("WANDB_PROJECT") };
        let id = match text("WANDB_RUN_ID") {
            None if resume == Some(Resume::Auto) => auto_resume_id(settings),
            id => id,
        };
        let path = WandbRunPath { entity: text("WANDB_ENTITY"), project: project.map(String::from), id };
        path.validate()?;
        let tags = parse_tags(settings)?;
        let log_model = LogModel::parse(settings, warnings);
        // Only the reporter uses these three, but a bad value should be refused before training.
        settings.http_timeout()?;
        settings.finish_timeout()?;
        settings.user()?;
        Ok(Self {
            base_url: settings.base_url()?,
            offline: settings.mode()? == Mode::Offline,
            path,
            resume,
            name: text("WANDB_NAME"),
            notes: text("WANDB_NOTES"),
            tags,
            group: text("WANDB_RUN_GROUP"),
            job_type: text("WANDB_JOB_TYPE"),
            sweep,
            sweep_parameters: sweep::parameters(settings, warnings),
            log_model,
            console: settings.get("WANDB_CONSOLE") != Some("off"),
        })
    }

    /// Returns `None` if `config` does not report to W&B.
    pub(crate) fn recorded_in(config: &SinkConfig) -> Option<Self> {
        config.settings(NAME)
    }

    /// The id that a sweep's agent gave the run.
    pub(super) fn sweep_trial_id(self) -> Option<String> {
        self.sweep.and(self.path.id)
    }
}

fn auto_resume_id(settings: &WandbSettings) -> Option<String> {
    let file: Value = serde_json::from_slice(&fs::read(settings.auto_resume_file()).ok()?).ok()?;
    file["run_id"].as_str().map(String::from)
}

fn parse_tags(settings: &WandbSettings) -> Result<Vec<String>> {
    let list = settings.get("WANDB_TAGS").unwrap_or_default();
    let tags = list.split(',').map(str::trim).filter(|tag| !tag.is_empty());
    if let Some(tag) = tags.clone().find(|tag| tag.chars().count() > 64) {
        bail!("WANDB_TAGS has {tag:?}, but a tag has at most 64 characters");
    }
    Ok(tags.map(String::from).collect())
}

/// The values of `WANDB_RESUME`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Resume {
    Allow,
    Must,
    Never,
    Auto,
}

impl Resume {
    pub(super) fn parse(settings: &WandbSettings) -> Result<Option<Self>> {
        let Some(text) = settings.get("WANDB_RESUME") else { return Ok(None) };
        serde_json::from_value(text.to_lowercase().into())
            .ok()
            .with_context(|| format!("WANDB_RESUME={text} is not known: use allow, must, never or auto"))
    }
}

/// The values of `WANDB_LOG_MODEL`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum LogModel {
    #[default]
    False,
    End,
    Checkpoint,
}

impl LogModel {
    fn parse(settings: &WandbSettings, warnings: &mut Vec<String>) -> Self {
        match settings.var("WANDB_LOG_MODEL").unwrap_or("false").to_lowercase().as_str() {
            "false" => Self::False,
            "end" => Self::End,
            "checkpoint" => Self::Checkpoint,
            other => {
                warnings.push(format!(
                    "WANDB_LOG_MODEL={other} means false, as in transformers: use end or checkpoint"
                ));
                Self::False
            }
        }
    }
}
