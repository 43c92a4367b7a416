//! The output folder: its lock, its checkpoints, and which of its files are a run's. Only rank 0 comes here.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::format::{self, CHECKSUMS, RECORD};

const LOCK: &str = ".lock";
/// The ranks of a job that was just killed may take this long to let go.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Makes the folder, and keeps other jobs out of it until the file is closed.
pub(crate) fn lock(dir: &Path) -> Result<File> {
    let file = fs::create_dir_all(dir)
        .and_then(|()| File::options().append(true).create(true).open(dir.join(LOCK)))
        .with_context(|| format!("cannot write to {}; choose another --output_dir", dir.display()))?;
    let start = Instant::now();
    // Any other error means a file system without locks, which is no reason not to train.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        ensure!(
            start.elapsed() < LOCK_PATIENCE,
            "another job is training into {}: give this one its own --output_dir",
            dir.display()
        );
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(file)
}

pub(super) fn name(step: u64) -> String {
    format!("checkpoint-{step}")
}

/// The name of a checkpoint while it is written or removed.
pub(super) fn partial_name(name: &str) -> String {
    format!(".{name}.partial")
}

/// The names in a folder, sorted. One that is not UTF-8 is none of ours.
pub(super) fn names(dir: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.with_context(|| format!("cannot list {}", dir.display()))?;
    let mut names: Vec<_> = entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

/// The N of each `checkpoint-N`, whoever wrote it, in rising order.
pub(super) fn steps(dir: &Path) -> Result<Vec<u64>> {
    let step =
        |found: &String| found.strip_prefix("checkpoint-")?.parse().ok().filter(|&n| name(n) == *found);
    let mut steps: Vec<u64> = names(dir)?.iter().filter_map(step).collect();
    steps.sort_unstable();
    Ok(steps)
}

/// Whether shardtune wrote this checkpoint, which may be damaged by now.
pub(super) fn is_ours(checkpoint: &Path) -> bool {
    [RECORD, CHECKSUMS].iter().any(|name| checkpoint.join(name).exists())
}

pub(super) fn is_of_run(checkpoint: &Path, id: &str) -> bool {
    #[derive(Deserialize)]
    struct Owner {
        run: String,
    }
    format::read_json(checkpoint, RECORD).is_ok_and(|Owner { run }| run == id)
}

/// Moves `entries` of `dir` into a new numbered subfolder, which it returns.
pub(super) fn set_aside(dir: &Path, entries: &[String]) -> Result<PathBuf> {
    let number = |name: &String| name.strip_prefix("previous-")?.parse::<u32>().ok();
    let last = names(dir)?.iter().filter_map(number).max().unwrap_or(0);
    let aside = dir.join(format!("previous-{}", u64::from(last) + 1));
    fs::create_dir(&aside).with_context(|| format!("cannot make {}", aside.display()))?;
    for name in entries {
        fs::rename(dir.join(name), aside.join(name))
            .with_context(|| format!("cannot move {name} to {}", aside.display()))?;
    }
    Ok(aside)
}

/// Removes a file or a folder. A folder loses its name first, so that a crash leaves no half of one.
pub(super) fn remove(dir: &Path, name: &str) -> Result<()> {
    let (path, doomed) = (dir.join(name), dir.join(partial_name(name)));
    let removed = if path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
        remove_partial(&doomed)
            .and_then(|()| fs::rename(&path, &doomed))
            .and_then(|()| remove_partial(&doomed))
    } else {
        fs::remove_file(&path)
    };
    removed.with_context(|| format!("cannot remove {}", path.display()))
}

pub(super) fn remove_partial(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Returns once the names of a folder's `files` are on the disk, and gives it its own.
pub(super) fn publish(partial: &Path, files: &[PathBuf], path: &Path) -> Result<()> {
    let sync = |dir: &Path| File::open(dir)?.sync_all();
    let mut folders: Vec<&Path> = files.iter().filter_map(|file| file.parent()).collect();
    folders.sort();
    folders.dedup();
    (folders.iter().try_for_each(|folder| sync(&partial.join(folder))))
        .and_then(|()| fs::rename(partial, path))
        .and_then(|()| sync(&path.join("..")))
        .with_context(|| format!("cannot write {}", path.display()))
}
