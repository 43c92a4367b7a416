//! Model artifacts: which saved folders become one, and their files and checksums.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};

use super::delivery::Delivery;
use super::history::History;
use super::init_args::LogModel;
use super::python_json::Object;
use super::readers::{ProgressReader, section};
use crate::journal::{Event, Record, Run, Saved, staging_dir};
use crate::sinks::context::{SinkContext, Status};

pub(super) const STORAGE_POLICY: &str = "wandb-storage-policy-v1";

/// Files from this size up are uploaded in parts.
const MULTIPART_THRESHOLD: u64 = if cfg!(test) { 3000 } else { 2 << 30 };
const MIN_PART_BYTES: u64 = if cfg!(test) { 1024 } else { 100 << 20 };
const MAX_PARTS: u64 = 10_000;

/// Finds in a run's records the folders that `WANDB_LOG_MODEL` asks to upload.
pub(super) struct ArtifactCollector<'a> {
    delivery: &'a Delivery<'a>,
    export: Option<Saved>,
}

impl<'a> ArtifactCollector<'a> {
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
        let allowed = |c: char| if c.is_ascii_alphanumeric() || "_.-".contains(c) { c } else { '-' };
        let mut metadata = history.finite_summary();
        metadata.insert("model/num_parameters".into(), start.plan.parameters.into());
        ModelArtifact {
            collection: format!("model-{name}").chars().map(allowed).take(128).collect(),
            history_step: history.summary.get("_step").and_then(|step| step.as_i64()),
            dir: run.dir.clone(),
            aliases,
            metadata,
            saved,
            staged,
        }
    }
}

/// One version of the run's model artifact.
pub(super) struct ModelArtifact {
    pub(super) collection: String,
    pub(super) aliases: Vec<String>,
    pub(super) metadata: Object,
    pub(super) history_step: Option<i64>,
    dir: PathBuf,
    saved: Saved,
    staged: Option<PathBuf>,
}

impl ModelArtifact {
    pub(super) fn label(&self) -> String {
        self.saved
            .checkpoint
            .as_ref()
            .map_or("the model".into(), |checkpoint| checkpoint.display().to_string())
    }

    /// Opens and checksums the files, sorted by name.
    pub(super) fn entries(&self, ctx: &SinkContext) -> Result<Vec<ManifestEntry>> {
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
            let name = name.to_string_lossy().into_owned();
            let what = format!("checksumming {name} of {}", self.label());
            entries.push(ManifestEntry::read(name, real, &what, ctx).context(what)?);
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    pub(super) fn remove_staged_files(&self) {
        let _ = self.staged.as_ref().map(fs::remove_dir_all);
    }
}

pub(super) type Checksum = [u8; 16];

pub(super) struct ManifestEntry {
    pub(super) name: String,
    pub(super) path: PathBuf,
    /// The file stays open, so that the upload matches the checksum even if the path is replaced.
    pub(super) file: File,
    pub(super) size: u64,
    /// The file's MD5, in base64.
    pub(super) digest: String,
    pub(super) part_size: u64,
    /// The MD5 of each part. It is empty unless the file is large.
    pub(super) parts: Vec<Checksum>,
}

impl ManifestEntry {
    fn read(name: String, path: PathBuf, what: &str, ctx: &SinkContext) -> Result<Self> {
        let file = File::open(&path)?;
        let size = file.metadata()?.len();
        let part_size =
            MIN_PART_BYTES.max(size.div_ceil(MAX_PARTS).next_multiple_of(MIN_PART_BYTES.min(4096)));
        let (mut whole, mut parts, mut buffer) = (Md5::new(), Vec::new(), vec![0; 1 << 18]);
        let mut reader = ProgressReader::new(section(&file, 0, size), what, ctx);
        for _ in 0..size.div_ceil(part_size) {
            let (mut part, mut bytes) =
                ((size >= MULTIPART_THRESHOLD).then(Md5::new), reader.by_ref().take(part_size));
            while let count @ 1.. = bytes.read(&mut buffer)? {
                part.iter_mut().chain([&mut whole]).for_each(|md5| md5.update(&buffer[..count]));
            }
            parts.extend(part.map(|md5| Checksum::from(md5.finalize())));
        }
        drop(reader);
        Ok(Self {
            name,
            path,
            file,
            size,
            digest: BASE64_STANDARD.encode(whole.finalize()),
            part_size,
            parts,
        })
    }
}

/// The digest of a whole artifact.
pub(super) fn digest(entries: &[ManifestEntry]) -> String {
    let listing: String = entries.iter().map(|entry| format!("{}:{}\n", entry.name, entry.digest)).collect();
    hex(&Md5::digest(format!("wandb-artifact-manifest-v1\n{listing}")))
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
