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

use super::client::Metered;
use super::files::section;
use super::rows::{Object, Rows};
use super::{Job, LogModel, state_path};
use crate::journal::Stamp;
use crate::link::{Link, Status};
use crate::reader::{Record, Run};
use crate::{Event, Saved};

/// Files from this size up are uploaded in parts.
const MULTIPART_FROM: u64 = if cfg!(test) { 3000 } else { 2 << 30 };
const SMALLEST_PART: u64 = if cfg!(test) { 1024 } else { 100 << 20 };
const MOST_PARTS: u64 = 10_000;

fn staging(output_dir: &Path, stamp: &Stamp) -> PathBuf {
    state_path(output_dir, format!("{}.staged-{}", stamp.run, stamp.seq))
}

/// Runs in the training process, so it cannot fail: a file with no link is read from the checkpoint itself.
/// Returns how many earlier checkpoints were given up.
pub(crate) fn stage(output_dir: &Path, stamp: &Stamp, saved: &Saved) -> usize {
    let Some(checkpoint) = &saved.checkpoint else { return 0 };
    let mut bytes = 0;
    for file in &saved.files {
        let (file, link) = (output_dir.join(checkpoint).join(file), staging(output_dir, stamp).join(file));
        bytes += file.metadata().map_or(0, |file| file.len());
        let _ = link.parent().map(fs::create_dir_all);
        let _ = fs::hard_link(file, link);
    }
    // The next checkpoint and the export must fit.
    give_up_earlier(output_dir, stamp, || {
        statvfs(output_dir).is_ok_and(|volume| volume.f_bavail.saturating_mul(volume.f_frsize) < 2 * bytes)
    })
}

/// Links undo pruning, so with W&B down they would fill the disk and end training. The oldest go first.
fn give_up_earlier(output_dir: &Path, stamp: &Stamp, mut is_short_of_room: impl FnMut() -> bool) -> usize {
    if !is_short_of_room() {
        return 0;
    }
    let prefix = format!("{}.staged-", stamp.run);
    let seq = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(&prefix)?.parse().ok();
    let entries = fs::read_dir(state_path(output_dir, String::new())).into_iter().flatten().flatten();
    let mut earlier: Vec<u64> = entries.filter_map(seq).filter(|&seq| seq < stamp.seq).collect();
    earlier.sort_unstable();
    let remove =
        |&seq: &u64| fs::remove_dir_all(staging(output_dir, &Stamp { seq, ..stamp.clone() })).is_ok();
    earlier.into_iter().take_while(|_| is_short_of_room()).filter(remove).count()
}

/// Picks out, from a run's records, the folders that `WANDB_LOG_MODEL` asks for.
pub(super) struct Snapshots<'a> {
    job: &'a Job<'a>,
    export: Option<Saved>,
}

impl<'a> Snapshots<'a> {
    pub(super) fn new(job: &'a Job) -> Self {
        Self { job, export: None }
    }

    /// The checkpoint that `record` announces, if it is owed.
    pub(super) fn observe(&mut self, record: &Record, rows: &Rows) -> Option<Snapshot> {
        let Event::Saved(saved) = &record.event else { return None };
        if saved.checkpoint.is_none() {
            self.export = Some(saved.clone());
            return None;
        }
        let staged = staging(&self.job.run.dir, &record.stamp);
        (self.job.target.log_model == LogModel::Checkpoint && staged.is_dir()).then(|| {
            let epoch = (saved.epoch * 100.0).round() / 100.0;
            let aliases = vec![format!("epoch_{epoch:?}"), format!("checkpoint_global_step_{}", saved.step)];
            self.snapshot(saved.clone(), Some(staged), aliases, rows)
        })
    }

    /// The export, once the run's records have all been observed.
    pub(super) fn final_model(&mut self, rows: &Rows) -> Result<Option<Snapshot>> {
        let Some(saved) = self.export.take().filter(|_| self.job.target.log_model != LogModel::False) else {
            return Ok(None);
        };
        if Run::newest(&self.job.run.dir)?.id() != self.job.run.id() {
            let text = format!(
                "the model of run {} is not uploaded: a later run has used its folder",
                self.job.id()
            );
            self.job.link.tell(Status::Warn(text));
            return Ok(None);
        }
        let mut snapshot = self.snapshot(saved, None, vec!["final_model".into()], rows);
        snapshot.metadata.insert("final_model".into(), true.into());
        Ok(Some(snapshot))
    }

    fn snapshot(&self, saved: Saved, staged: Option<PathBuf>, aliases: Vec<String>, rows: &Rows) -> Snapshot {
        let (run, start) = (self.job.run, &self.job.run.last().start);
        let output_dir = start.config.get("output_dir").and_then(|dir| dir.as_str());
        let name = run.name().filter(|&name| Some(name) != output_dir).unwrap_or(self.job.id());
        let allowed = |c: char| if c.is_ascii_alphanumeric() || "_.-".contains(c) { c } else { '-' };
        let mut metadata = rows.numbers();
        metadata.insert("model/num_parameters".into(), start.plan.parameters.into());
        Snapshot {
            collection: format!("model-{name}").chars().map(allowed).take(128).collect(),
            history_step: rows.summary.get("_step").and_then(|step| step.as_i64()),
            dir: run.dir.clone(),
            aliases,
            metadata,
            saved,
            staged,
        }
    }
}

/// One version of the run's model artifact.
pub(super) struct Snapshot {
    pub(super) collection: String,
    pub(super) aliases: Vec<String>,
    pub(super) metadata: Object,
    pub(super) history_step: Option<i64>,
    dir: PathBuf,
    saved: Saved,
    staged: Option<PathBuf>,
}

impl Snapshot {
    pub(super) fn label(&self) -> String {
        self.saved
            .checkpoint
            .as_ref()
            .map_or("the model".into(), |checkpoint| checkpoint.display().to_string())
    }

    /// Opens and checksums the files, sorted by name.
    pub(super) fn entries(&self, link: &Link) -> Result<Vec<Entry>> {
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
            entries.push(Entry::read(name, real, &what, link).context(what)?);
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    pub(super) fn release(&self) {
        let _ = self.staged.as_ref().map(fs::remove_dir_all);
    }
}

pub(super) type Checksum = [u8; 16];

pub(super) struct Entry {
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

impl Entry {
    fn read(name: String, path: PathBuf, what: &str, link: &Link) -> Result<Self> {
        let file = File::open(&path)?;
        let size = file.metadata()?.len();
        let part_size =
            SMALLEST_PART.max(size.div_ceil(MOST_PARTS).next_multiple_of(SMALLEST_PART.min(4096)));
        let (mut whole, mut parts, mut buffer) = (Md5::new(), Vec::new(), vec![0; 1 << 18]);
        let mut reader = Metered::new(section(&file, 0, size), what, link);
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
pub(super) fn digest(entries: &[Entry]) -> String {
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
        let stamp = |seq| Stamp { version: 1, run: "a".into(), seq, time: 0.0, runtime: 0.0 };
        let folders = [9, 10, 11].map(|seq| staging(dir.path(), &stamp(seq)));
        folders.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        let present = || folders.each_ref().map(|folder| folder.exists());
        assert_eq!(give_up_earlier(dir.path(), &stamp(11), || false), 0);
        assert_eq!(give_up_earlier(dir.path(), &stamp(11), || folders[0].exists()), 1);
        assert_eq!(present(), [false, true, true]);
        assert_eq!(give_up_earlier(dir.path(), &stamp(11), || true), 1);
        assert_eq!(present(), [false, false, true]);
    }
}
