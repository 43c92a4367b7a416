//! The output folder. Only rank 0 changes it, and by three rules:
//!
//! - A file is a run's only if that run recorded it ([`RunFiles`]), and an input is never touched ([`InputFiles`]).
//! - Every refusal comes before the first move or deletion (`setup/cleanup.rs`).
//! - Whenever the job is killed, each model is whole in one folder, or the next job makes it so ([`moves`]).

pub(crate) mod checkpoints;
mod input_files;
pub mod moves;
pub(crate) mod overwritten;
mod run_files;

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub use checkpoints::newest_checkpoint;
pub(crate) use input_files::InputFiles;
pub(crate) use overwritten::delete_overwritten;
pub(crate) use run_files::RunFiles;
pub use run_files::exported_files;

pub const LOCK: &str = ".lock";
/// The ranks of a job that was just killed may take this long to release the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Makes the folder, and keeps other jobs out of it until the file is closed.
pub fn lock(dir: &Path) -> Result<File> {
    let file = fs::create_dir_all(dir)
        .and_then(|()| File::options().append(true).create(true).open(dir.join(LOCK)))
        .with_context(|| format!("cannot write to {}; choose another --output_dir", dir.display()))?;
    let start = Instant::now();
    // Any other error means a file system without locks, which is no reason not to train.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        ensure!(
            start.elapsed() < LOCK_TIMEOUT,
            "another job is training into {}: give this one its own --output_dir",
            dir.display()
        );
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(file)
}

/// Returns the names in a folder, sorted. One that is not UTF-8 is none of ours.
pub fn names(dir: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.with_context(|| format!("cannot list {}", dir.display()))?;
    let mut names: Vec<_> = entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

/// Returns the N of each `PREFIX-N` among `names`, in rising order.
fn numbers(names: &[String], prefix: &str) -> Vec<u64> {
    let number = |name: &String| {
        let digits = name.strip_prefix(prefix)?.strip_prefix('-')?;
        digits.parse().ok().filter(|number: &u64| number.to_string() == digits)
    };
    let mut numbers: Vec<u64> = names.iter().filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}

/// A device and an inode. Unlike a path, it is the same through every link and mount.
type FileId = (u64, u64);

fn file_id(file: &Metadata) -> FileId {
    (file.dev(), file.ino())
}

/// Unlike `Path::exists`, this counts a link that leads nowhere.
pub(crate) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Whether this is a folder itself, and not a link to one.
fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

pub(crate) fn is_same(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

/// Returns all that is `entry` or lies below it, but for folders, as paths inside `dir`. Links are not followed.
pub(crate) fn files_under(dir: &Path, entry: &Path) -> Vec<PathBuf> {
    let walk = walkdir::WalkDir::new(dir.join(entry)).follow_root_links(false).into_iter().flatten();
    let files = walk.filter(|found| !found.file_type().is_dir());
    files.filter_map(|file| Some(file.path().strip_prefix(dir).ok()?.to_owned())).collect()
}

/// Removes `entry` of `dir` with all below it, and then the folders between the two that it leaves empty.
pub(crate) fn remove(dir: &Path, entry: &Path) -> Result<()> {
    let path = dir.join(entry);
    let removed = if is_folder(&path) { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
    match removed {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            return Err(error).with_context(|| format!("cannot remove {}", path.display()));
        }
        _ => remove_empty_parents(dir, entry),
    }
    Ok(())
}

fn remove_empty_parents(dir: &Path, entry: &Path) {
    for parent in entry.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty()) {
        // This fails for a folder that holds anything.
        let _ = fs::remove_dir(dir.join(parent));
    }
}

/// Removes a hidden folder in which something was being written.
pub fn remove_partial(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn sync_folder(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

/// Renames the folder `partial` to `path`, once the names of its `files` are on the disk.
fn publish(partial: &Path, files: &[PathBuf], path: &Path) -> Result<()> {
    let parents = files.iter().filter_map(|file| file.parent());
    let mut folders: Vec<PathBuf> = parents.map(|parent| partial.join(parent)).collect();
    folders.sort();
    folders.dedup();
    (folders.iter().try_for_each(|folder| sync_folder(folder)))
        .and_then(|()| fs::rename(partial, path))
        .and_then(|()| sync_folder(&path.join("..")))
        .with_context(|| format!("cannot write {}", path.display()))
}
