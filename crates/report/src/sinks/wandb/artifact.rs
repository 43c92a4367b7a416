//! Which saved folders become artifacts, and their files and checksums.
//!
//! A checkpoint may be pruned before its upload, so its files are staged as hard links, which costs no
//! copying. A staged folder also means that the upload is still owed: it is removed once that is done,
//! or when training needs the room.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use rustix::fs::statvfs;

use super::delivery::{Delivery, LogModel};
use super::history::{History, Object};
use super::online::client::ProgressReader;
use super::online::run_files::section;
use super::state_path;
use crate::journal::{Event, Header, Record, Run, Saved};
use crate::sinks::context::{SinkContext, Status};

/// Files from this size up are uploaded in parts.
const MULTIPART_FROM: u64 = if cfg!(test) { 3000 } else { 2 << 30 };
const SMALLEST_PART: u64 = if cfg!(test) { 1024 } else { 100 << 20 };
const MOST_PARTS: u64 = 10_000;

fn staging(output_dir: &Path, header: &Header) -> PathBuf {
    state_path(output_dir, format!("{}.staged-{}", header.run, header.seq))
}

/// Runs in the training process, so it cannot fail: a file with no link is read from the checkpoint itself.
/// Returns how many earlier checkpoints were given up.
pub(crate) fn stage(output_dir: &Path, header: &Header, saved: &Saved) -> usize {
    let Some(checkpoint) = &saved.checkpoint else { return 0 };
    let mut bytes = 0;
    for file in &saved.files {
        let (file, ctx) = (output_dir.join(checkpoint).join(file), staging(output_dir, header).join(file));
        bytes += file.metadata().map_or(0, |file| file.len());
        let _ = ctx.parent().map(fs::create_dir_all);
        let _ = fs::hard_link(file, ctx);
    }
    // The next checkpoint and the export must fit.
    give_up_earlier(output_dir, header, || {
        statvfs(output_dir).is_ok_and(|volume| volume.f_bavail.saturating_mul(volume.f_frsize) < 2 * bytes)
    })
}

/// Links undo pruning, so with W&B down they would fill the disk and end training. The oldest go first.
fn give_up_earlier(output_dir: &Path, header: &Header, mut is_short_of_room: impl FnMut() -> bool) -> usize {
    if !is_short_of_room() {
        return 0;
    }
    let prefix = format!("{}.staged-", header.run);
    let seq = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(&prefix)?.parse().ok();
    let entries = fs::read_dir(state_path(output_dir, String::new())).into_iter().flatten().flatten();
    let mut earlier: Vec<u64> = entries.filter_map(seq).filter(|&seq| seq < header.seq).collect();
    earlier.sort_unstable();
    let remove =
        |&seq: &u64| fs::remove_dir_all(staging(output_dir, &Header { seq, ..header.clone() })).is_ok();
    earlier.into_iter().take_while(|_| is_short_of_room()).filter(remove).count()
}

/// Picks out, from a run's records, the folders that `WANDB_LOG_MODEL` asks for.
pub(super) struct ArtifactCollector<'a> {
    delivery: &'a Delivery<'a>,
    export: Option<Saved>,
}

impl<'a> ArtifactCollector<'a> {
    pub(super) fn new(delivery: &'a Delivery) -> Self {
        Self { delivery, export: None }
    }

    /// The checkpoint that `record` announces, if it is owed.
    pub(super) fn observe(&mut self, record: &Record, history: &History) -> Option<ModelArtifact> {
        let Event::Saved(saved) = &record.event else { return None };
        if saved.checkpoint.is_none() {
            self.export = Some(saved.clone());
            return None;
        }
        let staged = staging(&self.delivery.run.dir, &record.header);
        (self.delivery.args.log_model == LogModel::Checkpoint && staged.is_dir()).then(|| {
            let epoch = (saved.epoch * 100.0).round() / 100.0;
            let aliases = vec![format!("epoch_{epoch:?}"), format!("checkpoint_global_step_{}", saved.step)];
            self.snapshot(saved.clone(), Some(staged), aliases, history)
        })
    }

    /// The export, once the run's records have all been observed.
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
        let mut snapshot = self.snapshot(saved, None, vec!["final_model".into()], history);
        snapshot.metadata.insert("final_model".into(), true.into());
        Ok(Some(snapshot))
    }

    fn snapshot(
        &self,
        saved: Saved,
        staged: Option<PathBuf>,
        aliases: Vec<String>,
        history: &History,
    ) -> ModelArtifact {
        let (run, start) = (self.delivery.run, &self.delivery.run.last().start);
        let output_dir = start.config.get("output_dir").and_then(|dir| dir.as_str());
        let name = run.name().filter(|&name| Some(name) != output_dir).unwrap_or(self.delivery.id());
        let allowed = |c: char| if c.is_ascii_alphanumeric() || "_.-".contains(c) { c } else { '-' };
        let mut metadata = history.numbers();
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
            // The journal may be a stranger's, and must not name a file of ours for upload.
            let is_plain = name.components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(
                is_plain && real.starts_with(&root) && real.is_file(),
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

    pub(super) fn release(&self) {
        let _ = self.staged.as_ref().map(fs::remove_dir_all);
    }
}

pub(super) type Checksum = [u8; 16];

pub(super) struct ManifestEntry {
    pub(super) name: String,
    pub(super) path: PathBuf,
    /// Kept open, so that what is uploaded is what was checksummed even if the name is replaced.
    pub(super) file: File,
    pub(super) size: u64,
    /// Base64 of the MD5.
    pub(super) digest: String,
    pub(super) part_size: u64,
    /// Empty unless the file is large.
    pub(super) parts: Vec<Checksum>,
}

impl ManifestEntry {
    fn read(name: String, path: PathBuf, what: &str, ctx: &SinkContext) -> Result<Self> {
        let file = File::open(&path)?;
        let size = file.metadata()?.len();
        let part_size =
            SMALLEST_PART.max(size.div_ceil(MOST_PARTS).next_multiple_of(SMALLEST_PART.min(4096)));
        let (mut whole, mut parts, mut buffer) = (Md5::new(), Vec::new(), vec![0; 1 << 18]);
        let mut reader = ProgressReader::new(section(&file, 0, size), what, ctx);
        for _ in 0..size.div_ceil(part_size) {
            let (mut part, mut bytes) =
                ((size >= MULTIPART_FROM).then(Md5::new), reader.by_ref().take(part_size));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_checkpoints_give_way_to_training_oldest_first() {
        let dir = tempfile::tempdir().unwrap();
        let header = |seq| Header { version: 1, run: "a".into(), seq, time: 0.0, runtime: 0.0 };
        let folders = [9, 10, 11].map(|seq| staging(dir.path(), &header(seq)));
        folders.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        let present = || folders.each_ref().map(|folder| folder.exists());
        assert_eq!(give_up_earlier(dir.path(), &header(11), || false), 0);
        assert_eq!(give_up_earlier(dir.path(), &header(11), || folders[0].exists()), 1);
        assert_eq!(present(), [false, true, true]);
        assert_eq!(give_up_earlier(dir.path(), &header(11), || true), 1);
        assert_eq!(present(), [false, false, true]);
    }
}
