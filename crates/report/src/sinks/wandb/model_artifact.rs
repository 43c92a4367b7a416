//! Which of a run's saved folders become versions of its model artifact.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::artifact::{Artifact, MAX_NAME_CHARS, ManifestEntry, is_allowed_in_name};
use super::delivery::Delivery;
use super::history::History;
use super::init_args::LogModel;
use super::python_json::{self, Object};
use crate::journal::{Event, Record, Run, Saved, random_id, staging_dir};
use crate::sinks::context::{SinkContext, Status};

/// Finds in a run's records the folders that `WANDB_LOG_MODEL` asks to upload.
pub(super) struct ModelCollector<'a> {
    delivery: &'a Delivery<'a>,
    export: Option<Saved>,
}

impl<'a> ModelCollector<'a> {
    pub(super) fn new(delivery: &'a Delivery) -> Self {
        Self { delivery, export: None }
    }

    /// Returns the checkpoint that `record` announces, if its upload is pending.
    pub(super) fn observe(&mut self, record: &Record, history: &History) -> Option<ModelArtifact> {
        let Event::Saved(saved) = &record.event else { return None };
        if saved.checkpoint.is_none() {
            self.export = Some(saved.clone());
            return None;
        }
        let staged = staging_dir(&self.delivery.run.dir, &record.header);
        (self.delivery.args.log_model == LogModel::Checkpoint && staged.is_dir()).then(|| {
            let epoch = (saved.epoch * 100.0).round() / 100.0;
            let aliases = vec![format!("epoch_{epoch:?}"), format!("checkpoint_global_step_{}", saved.step)];
            self.artifact(saved.clone(), Some(staged), aliases, history)
        })
    }

    /// Returns the export. Call this when all of the run's records have been observed.
    pub(super) fn final_model(&mut self, history: &History) -> Result<Option<ModelArtifact>> {
        let Some(saved) = self.export.take().filter(|_| self.delivery.args.log_model != LogModel::False)
        else {
            return Ok(None);
        };
        if Run::newest(&self.delivery.run.dir)?.id() != self.delivery.run.id() {
            let text = format!(
                "the model of run {} is not uploaded: a later run has used its folder",
                self.delivery.id()
            );
            self.delivery.ctx.send(Status::Warning(text));
            return Ok(None);
        }
        let mut artifact = self.artifact(saved, None, vec!["final_model".into()], history);
        artifact.metadata.insert("final_model".into(), true.into());
        Ok(Some(artifact))
    }

    fn artifact(
        &self,
        saved: Saved,
        staged: Option<PathBuf>,
        aliases: Vec<String>,
        history: &History,
    ) -> ModelArtifact {
        let (run, start) = (self.delivery.run, &self.delivery.run.last_attempt().start);
        let output_dir = start.config.get("output_dir").and_then(|dir| dir.as_str());
        let name = run.name().filter(|&name| Some(name) != output_dir).unwrap_or(self.delivery.id());
        let allowed = |c: char| if is_allowed_in_name(c) { c } else { '-' };
        let mut metadata = history.finite_summary();
        metadata.insert("model/num_parameters".into(), start.plan.parameters.into());
        ModelArtifact {
            collection: format!("model-{name}").chars().map(allowed).take(MAX_NAME_CHARS).collect(),
            history_step: history.summary.get("_step").and_then(|step| step.as_i64()),
            dir: run.dir.clone(),
            aliases,
            metadata,
            saved,
            staged,
        }
    }
}

/// A checkpoint or the export that is to be uploaded. Its files have not been read yet.
pub(super) struct ModelArtifact {
    pub(super) collection: String,
    aliases: Vec<String>,
    metadata: Object,
    history_step: Option<i64>,
    dir: PathBuf,
    saved: Saved,
    staged: Option<PathBuf>,
}

impl ModelArtifact {
    /// Opens and checksums the files.
    pub(super) fn read(&self, ctx: &SinkContext) -> Result<Artifact> {
        let label = match &self.saved.checkpoint {
            Some(checkpoint) => checkpoint.display().to_string(),
            None => "the model".into(),
        };
        Ok(Artifact {
            entries: self.entries(&label, ctx)?,
            label,
            kind: "model",
            collection: self.collection.clone(),
            aliases: self.aliases.iter().cloned().chain(["latest".into()]).collect(),
            metadata: Some(python_json::object_to_string(&self.metadata)),
            history_step: self.history_step,
            client_id: random_id(128),
            sequence_client_id: random_id(128),
        })
    }

    fn entries(&self, label: &str, ctx: &SinkContext) -> Result<Vec<ManifestEntry>> {
        let root = self.dir.canonicalize()?;
        let folder = self.dir.join(self.saved.checkpoint.as_deref().unwrap_or(Path::new("")));
        let mut entries = Vec::new();
        for name in &self.saved.files {
            let staged = self.staged.as_ref().map(|staged| staged.join(name)).filter(|path| path.exists());
            let path = staged.unwrap_or_else(|| folder.join(name));
            let real = path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
            // The journal is untrusted, so it must not be able to name a file outside the output folder.
            let is_relative = name.components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(
                is_relative && real.starts_with(&root) && real.is_file(),
                "{} is not a file inside {}",
                path.display(),
                root.display()
            );
            entries.push(ManifestEntry::read(name.to_string_lossy().into(), real, label, ctx)?);
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    pub(super) fn remove_staged_files(&self) {
        let _ = self.staged.as_ref().map(fs::remove_dir_all);
    }
}
