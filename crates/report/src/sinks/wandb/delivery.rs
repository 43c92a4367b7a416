//! Which W&B run a journal's run belongs to, and what was asked for it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::history::Object;
use super::settings::{Mode, WandbSettings, is_same_server, sweep};
use super::{shell_quote, state_path};
use crate::journal::Run;
use crate::sinks::context::{SinkContext, Status};

/// A W&B run's place. Left unset, the entity is the key's own, the project is `huggingface`, and the id is
/// the journal's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WandbRunPath {
    pub entity: Option<String>,
    pub project: Option<String>,
    pub id: Option<String>,
}

impl WandbRunPath {
    pub(crate) fn check(&self) -> Result<()> {
        let check = |what: &str, name: &Option<String>, forbidden: &str| {
            let Some(name) = name else { return Ok(()) };
            let is_fit = (1..=128).contains(&name.chars().count())
                && !name.contains(|c: char| forbidden.contains(c) || c.is_control())
                && !["", ".", ".."].contains(&name.trim());
            ensure!(
                is_fit,
                "{name:?} cannot be a W&B {what}: use 1 to 128 characters, and none of {forbidden}"
            );
            Ok(())
        };
        check("entity (WANDB_ENTITY)", &self.entity, "/")?;
        check("project (WANDB_PROJECT)", &self.project, "/\\#?%:")?;
        check("run id (WANDB_RUN_ID)", &self.id, ":;,#?/'")?;
        ensure!(self.id.iter().all(|id| id.trim() == id), "WANDB_RUN_ID must not begin or end with a space");
        Ok(())
    }

    fn or(self, other: Self) -> Self {
        Self {
            entity: self.entity.or(other.entity),
            project: self.project.or(other.project),
            id: self.id.or(other.id),
        }
    }

    /// Whether `other` has each part that this one names.
    fn agrees_with(&self, other: &Self) -> bool {
        self.clone().or(other.clone()) == *other
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Resume {
    Allow,
    Must,
    Never,
    Auto,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LogModel {
    #[default]
    False,
    End,
    Checkpoint,
}

/// The settings that belong to the run rather than to the machine that delivers it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct InitArgs {
    /// Only ever compared: a journal must not be able to say where the key is sent.
    pub(super) base_url: String,
    pub(crate) offline: bool,
    pub(super) address: WandbRunPath,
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
    sweep_parameters: Object,
    pub(crate) log_model: LogModel,
    pub(super) console: bool,
}

impl InitArgs {
    pub(crate) fn new(settings: &WandbSettings, warnings: &mut Vec<String>) -> Result<Self> {
        let text = |name| settings.get(name).map(String::from);
        let resume = resume(settings)?;
        let remembered = || {
            let file: Value = serde_json::from_slice(&fs::read(auto_resume_path(settings)).ok()?).ok()?;
            file["run_id"].as_str().map(String::from).filter(|_| resume == Some(Resume::Auto))
        };
        let sweep = text("WANDB_SWEEP_ID");
        ensure!(
            sweep.iter().all(|id| id.trim() == id && !id.contains('/')),
            "WANDB_SWEEP_ID must be the sweep's id alone, with no space around it: its entity and project go in \
             WANDB_ENTITY and WANDB_PROJECT"
        );
        // transformers always names a project, which wins over the settings files' own except in a sweep.
        let project =
            if sweep.is_some() { settings.get("WANDB_PROJECT") } else { settings.var("WANDB_PROJECT") };
        let project = project.map(String::from);
        let address = WandbRunPath {
            entity: text("WANDB_ENTITY"),
            project,
            id: text("WANDB_RUN_ID").or_else(remembered),
        };
        address.check()?;
        let tags = settings
            .get("WANDB_TAGS")
            .unwrap_or_default()
            .split(',')
            .map(str::trim)
            .filter(|tag| !tag.is_empty());
        if let Some(tag) = tags.clone().find(|tag| tag.chars().count() > 64) {
            bail!("WANDB_TAGS has {tag:?}, but a tag has at most 64 characters");
        }
        let log_model = match settings.var("WANDB_LOG_MODEL").unwrap_or("false").to_lowercase().as_str() {
            "false" => LogModel::False,
            "end" => LogModel::End,
            "checkpoint" => LogModel::Checkpoint,
            other => {
                warnings.push(format!(
                    "WANDB_LOG_MODEL={other} means false, as in transformers: use end or checkpoint"
                ));
                LogModel::False
            }
        };
        settings.http_timeout()?;
        settings.finish_timeout()?;
        settings.user()?;
        Ok(Self {
            base_url: settings.base_url()?,
            offline: settings.mode()? == Mode::Offline,
            address,
            resume,
            name: text("WANDB_NAME"),
            notes: text("WANDB_NOTES"),
            tags: tags.map(String::from).collect(),
            group: text("WANDB_RUN_GROUP"),
            job_type: text("WANDB_JOB_TYPE"),
            sweep,
            sweep_parameters: sweep::parameters(settings, warnings),
            log_model,
            console: settings.get("WANDB_CONSOLE") != Some("off"),
        })
    }

    /// The id that a sweep's agent gave the run.
    pub(crate) fn trial(&self) -> Option<&str> {
        self.address.id.as_deref().filter(|_| self.sweep.is_some())
    }
}

fn resume(settings: &WandbSettings) -> Result<Option<Resume>> {
    let parse = |text: &str| {
        serde_json::from_value(text.to_lowercase().into())
            .ok()
            .with_context(|| format!("WANDB_RESUME={text} is not known: use allow, must, never or auto"))
    };
    settings.get("WANDB_RESUME").map(parse).transpose()
}

fn auto_resume_path(settings: &WandbSettings) -> PathBuf {
    settings.wandb_dir().join("wandb-resume.json")
}

/// Where a run went. It keeps a later delivery, under another key or environment, to the same W&B run.
#[derive(Serialize, Deserialize)]
struct SyncState {
    address: WandbRunPath,
    /// How many legs the run had then.
    #[serde(rename = "legs")]
    attempts: usize,
    complete: bool,
}

impl SyncState {
    fn path(run: &Run) -> PathBuf {
        state_path(&run.dir, format!("{}.json", run.id()))
    }

    fn read(run: &Run) -> Option<Self> {
        serde_json::from_slice(&fs::read(Self::path(run)).ok()?).ok()
    }
}

/// Whether `run` was meant for the server in `settings`, and is not known to have arrived whole.
pub(crate) fn needs_sync(run: &Run, settings: &WandbSettings) -> bool {
    let args = run.last().start.sinks.wandb.as_ref().filter(|args| !args.offline);
    args.is_some_and(|args| settings.base_url().is_ok_and(|url| is_same_server(&url, &args.base_url)))
        && !SyncState::read(run).is_some_and(|state| state.complete && state.attempts == run.attempts.len())
}

/// One run on its way to W&B.
pub(crate) struct Delivery<'a> {
    pub(super) run: &'a Run,
    pub(super) settings: &'a WandbSettings,
    pub(super) ctx: &'a SinkContext,
    pub(crate) args: InitArgs,
}

impl<'a> Delivery<'a> {
    /// The target is the one that the run recorded last, or this environment's if it recorded none. Each
    /// part of the address is the latest that was named, so a resume stays in the same W&B run unless told.
    pub(crate) fn new(
        run: &'a Run,
        settings: &'a WandbSettings,
        chosen: &WandbRunPath,
        ctx: &'a SinkContext,
    ) -> Result<Self> {
        let recorded = run.attempts.iter().rev().find_map(|attempt| attempt.start.sinks.wandb.clone());
        let mut args = match recorded {
            Some(args) => InitArgs { resume: resume(settings)?.or(args.resume), ..args },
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
        let earlier = run.attempts.iter().rev().filter_map(|attempt| attempt.start.sinks.wandb.as_ref());
        let swept = earlier.chain([&args]).find(|args| args.sweep.is_some()).cloned();
        let state = SyncState::read(run);
        for (i, attempt) in run.attempts.iter().enumerate() {
            let asked = attempt.start.sinks.wandb.as_ref().map(|args| &args.address);
            let used = state.as_ref().filter(|state| state.attempts == i + 1).map(|state| &state.address);
            for address in asked.into_iter().chain(used) {
                args.address = address.clone().or(args.address);
            }
        }
        args.address = chosen.clone().or(args.address);
        args.address.check()?;
        // A resume stays in the sweep. A copy that is sent elsewhere is no trial of it, and may not find it.
        let swept = swept.filter(|swept| swept.address.agrees_with(&args.address)).unwrap_or_default();
        (args.sweep, args.sweep_parameters) = (swept.sweep, swept.sweep_parameters);
        args.name = run.name().map(String::from).or(args.name);
        Ok(Self { run, settings, ctx, args })
    }

    pub(super) fn project(&self) -> &str {
        self.args.address.project.as_deref().unwrap_or("huggingface")
    }

    pub(super) fn id(&self) -> &str {
        // It becomes part of file names, and the journal may be a stranger's.
        let is_id = |id: &&str| id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let continued = self.run.attempts[0].start.original_run_id.as_deref().filter(is_id);
        self.args.address.id.as_deref().or(continued).unwrap_or(self.run.id())
    }

    /// As in W&B's client, a sweep's values win. Its search looks for them in the runs' configs, and would not
    /// know `2` again as `SHARD_GRAD_OP`.
    pub(super) fn config(&self) -> Object {
        let mut config = self.run.last().start.logger_config();
        config.extend(self.args.sweep_parameters.clone());
        config
    }

    pub(super) fn say(&self, text: String) {
        if !self.settings.is_on("WANDB_SILENT") {
            self.ctx.send(Status::Info(text));
        }
    }

    /// A folder that cannot be written to can still be delivered, so failure here is no error.
    pub(super) fn save_state(&self, address: WandbRunPath, complete: bool) {
        let (path, state) =
            (SyncState::path(self.run), SyncState { address, attempts: self.run.attempts.len(), complete });
        let write = || -> Result<()> {
            let dir = path.parent().context("the receipt has a folder")?;
            fs::create_dir_all(dir)?;
            let mut builder = tempfile::Builder::new();
            let file =
                builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666)).tempfile_in(dir)?;
            serde_json::to_writer(&file, &state)?;
            Ok(file.persist(&path).map(drop)?)
        };
        let _ = write();
    }

    /// `WANDB_RESUME=auto` keeps the id in a file until the run has succeeded.
    pub(crate) fn remember_for_auto_resume(&self) -> Result<()> {
        let path = auto_resume_path(self.settings);
        if self.args.resume == Some(Resume::Auto) {
            fs::create_dir_all(self.settings.wandb_dir())
                .and_then(|()| fs::write(&path, json!({"run_id": self.id()}).to_string()))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    pub(crate) fn forget_auto_resume(&self) {
        if self.args.resume == Some(Resume::Auto) {
            let _ = fs::remove_file(auto_resume_path(self.settings));
        }
    }
}
