//! What reporting has written into an output folder.
//!
//! A file is recognised by its contents or from the journal, and never by its name alone.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::journal::{Event, JOURNAL_FILE, Run, Saved, SinkConfig, Start};
use crate::page;
use crate::sinks::REGISTRY;

/// Every journal begins with these bytes.
const FIRST_BYTES: &[u8] = br#"{"event":"start","rank_pids":"#;

/// Fails unless a run may append to the journal in `output_dir`, or begin one there. Returns its path.
pub fn check_journal(output_dir: &Path) -> Result<PathBuf> {
    let path = output_dir.join(JOURNAL_FILE);
    if path.symlink_metadata().is_ok() {
        ensure!(
            is_journal(&path),
            "{} is not a journal of shardtune, which needs that name; move it away or choose another --output_dir",
            path.display()
        );
        File::options()
            .append(true)
            .open(&path)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(path)
}

/// A kill or a full disk can truncate the first line anywhere, so any prefix of [`FIRST_BYTES`] counts.
fn is_journal(path: &Path) -> bool {
    let mut first = Vec::new();
    let read = |file: File| file.take(FIRST_BYTES.len() as u64).read_to_end(&mut first);
    let is_read = path.is_file() && File::open(path).and_then(read).is_ok();
    is_read && FIRST_BYTES.starts_with(&first) && !(first.is_empty() && path.is_symlink())
}

/// The journal and what its runs' sinks wrote, as paths inside `output_dir`. The journal comes last.
pub fn written_files(output_dir: &Path) -> Vec<PathBuf> {
    if !is_journal(&output_dir.join(JOURNAL_FILE)) {
        return Vec::new();
    }
    let runs = Run::all(output_dir).unwrap_or_default();
    let mut files: Vec<_> =
        REGISTRY.iter().flat_map(|(_, sink)| sink.written_files(output_dir, &runs)).collect();
    files.extend(page::is_page(&output_dir.join(page::PAGE_FILE)).then(|| page::PAGE_FILE.into()));
    files.push(JOURNAL_FILE.into());
    files
}

/// Whether `folder` is an offline W&B run, or a link to one such as `latest-run`.
pub fn is_offline_run(folder: &Path) -> bool {
    let folder = &folder.read_link().map_or(folder.to_owned(), |target| folder.with_file_name(target));
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let id = name.strip_prefix("offline-run-").and_then(|rest| rest.split_once('-')).map(|(_time, id)| id);
    id.is_some_and(|id| folder.join(format!("run-{id}.wandb")).is_file())
}

/// The last export that the journal's last run recorded, and the start event of that attempt.
pub fn last_export(output_dir: &Path) -> Option<(Start, Saved)> {
    let mut records = Run::newest(output_dir).ok()?.records();
    let (mut start, mut export) = (Start::default(), None);
    while let Some(record) = records.next().ok()? {
        match record.event {
            Event::Start(next) => start = *next,
            Event::Saved(saved) if saved.checkpoint.is_none() => export = Some((start.clone(), saved)),
            _ => {}
        }
    }
    export
}

/// When the journal's last run began, in Unix seconds.
pub fn run_start_time(output_dir: &Path) -> Option<f64> {
    Some(Run::newest(output_dir).ok()?.attempts[0].header.time)
}

/// About how many bytes the journal and the sinks add to the output folder for these numbers of steps, log entries and
/// saves.
pub fn estimate_bytes(sinks: &SinkConfig, ranks: usize, [steps, entries, saves]: [f64; 3]) -> f64 {
    // A log entry holds each rank's peak memory.
    let in_journal = 512 + 12 * ranks;
    let in_sinks: usize = sinks.enabled_sinks().map(|sink| sink.bytes_per_log_entry(ranks)).sum();
    224.0 * steps + (in_journal + in_sinks) as f64 * entries + 448.0 * saves
}
