//! Moves of many files that a kill cannot break: an earlier run into `previous-N/`, and an export into its place.
//!
//! Each is prepared in a hidden folder, and one rename of that folder decides it. What is left to do after that can
//! be done again, so [`recover`] completes a move that was interrupted.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{file_id, is_folder, is_present, overwritten, remove_empty_parents, remove_partial, sync_folder};
use crate::records::{ExportRecord, FileList, read_json, write_json};

/// This folder becomes `previous-N`.
pub(super) const PARTIAL_PREVIOUS: &str = ".previous.partial";
/// This file lists, in `previous-N`, the entries that may not have left the output folder yet.
const MOVING: &str = ".moving.json";
/// This folder holds the export while it is written.
pub const PARTIAL_EXPORT: &str = ".export.partial";
/// This folder holds the export from when it is whole until its last file has moved out.
const WHOLE_EXPORT: &str = ".export.whole";

/// Returns each `previous-N` in `dir`, the oldest first.
pub(super) fn previous_folders(dir: &Path) -> Result<Vec<PathBuf>> {
    Ok(previous_numbers(dir)?.into_iter().map(|number| previous(dir, number)).collect())
}

fn previous_numbers(dir: &Path) -> Result<Vec<u64>> {
    Ok(super::numbers(&super::names(dir)?, "previous"))
}

fn previous(dir: &Path, number: u64) -> PathBuf {
    dir.join(format!("previous-{number}"))
}

/// Moves `entries` of `dir` into a new `previous-N`, which it returns. Those of `overwritten` are to be deleted later.
///
/// Files are linked there before any of them loses its old name, so a model is always whole in one of the two places.
pub(crate) fn set_aside(dir: &Path, entries: &[PathBuf], overwritten: Option<&FileList>) -> Result<PathBuf> {
    let last = previous_numbers(dir)?.pop().unwrap_or(0);
    let (partial, aside) = (dir.join(PARTIAL_PREVIOUS), previous(dir, last.saturating_add(1)));
    let prepare = || {
        remove_partial(&partial)?;
        fs::create_dir(&partial)?;
        for entry in entries {
            let (from, to) = (dir.join(entry), partial.join(entry));
            fs::create_dir_all(to.parent().unwrap_or(&partial))?;
            // Without a true link the entry is renamed later, as a folder is.
            if !is_folder(&from) && fs::hard_link(&from, &to).is_ok() && !is_same_file(&from, &to) {
                fs::remove_file(&to)?;
            }
        }
        overwritten.map_or(Ok(()), |files| overwritten::mark(&partial, files))?;
        write_json(&partial, MOVING, &entries)?;
        super::publish(&partial, &[entries, &[MOVING.into()]].concat(), &aside)
    };
    (prepare().inspect_err(|_| drop(remove_partial(&partial))))
        .with_context(|| format!("cannot make {}", aside.display()))?;
    finish_setting_aside(dir, &aside)?;
    Ok(aside)
}

fn finish_setting_aside(dir: &Path, aside: &Path) -> Result<()> {
    let entries: Vec<PathBuf> = read_json(aside, MOVING)?;
    for entry in entries.iter().filter(|entry| hub::stays_inside(entry)) {
        let (from, to) = (dir.join(entry), aside.join(entry));
        // Any other file under the old name has been put there since.
        let moved = if is_same_file(&from, &to) {
            fs::remove_file(&from)
        } else if is_present(&from) && !is_present(&to) {
            fs::rename(&from, &to)
        } else {
            Ok(())
        };
        moved.with_context(|| format!("cannot move {} to {}", from.display(), aside.display()))?;
        remove_empty_parents(dir, entry);
    }
    sync_folder(aside).and_then(|()| sync_folder(dir))?;
    super::remove(aside, MOVING.as_ref())
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let id = |path: &Path| path.symlink_metadata().ok().map(|file| file_id(&file));
    id(a).is_some() && id(a) == id(b)
}

/// Moves the export that is whole in [`PARTIAL_EXPORT`] to the top of `dir`. Returns where the files went that had
/// taken its names meanwhile, if any had.
pub fn publish_export(dir: &Path, record: &ExportRecord) -> Result<Option<PathBuf>> {
    super::publish(&dir.join(PARTIAL_EXPORT), &record.paths(), &dir.join(WHOLE_EXPORT))?;
    finish_export(dir)
}

/// Returns what to tell the user of the folder that [`publish_export`] returned.
pub fn displaced(aside: &Path) -> String {
    format!("Files had appeared under the model's names. They are now in {}.", aside.display())
}

fn finish_export(dir: &Path) -> Result<Option<PathBuf>> {
    let whole = dir.join(WHOLE_EXPORT);
    let mut files = ExportRecord::read(&whole).map(|record| record.paths()).unwrap_or_default();
    files.retain(|file| is_present(&whole.join(file)));
    let in_the_way: Vec<PathBuf> = files.iter().filter(|file| is_present(&dir.join(file))).cloned().collect();
    let aside = (!in_the_way.is_empty()).then(|| set_aside(dir, &in_the_way, None)).transpose()?;
    for file in &files {
        let to = dir.join(file);
        fs::create_dir_all(to.parent().unwrap_or(dir))
            .and_then(|()| fs::rename(whole.join(file), &to))
            .with_context(|| format!("cannot write {}", to.display()))?;
    }
    sync_folder(dir)?;
    // Only empty folders are left, unless the record was damaged: then nothing is thrown away.
    let folders = walkdir::WalkDir::new(&whole).contents_first(true).into_iter().flatten();
    for folder in folders {
        fs::remove_dir(folder.path())
            .with_context(|| format!("cannot remove {}", folder.path().display()))?;
    }
    Ok(aside)
}

/// Completes the moves that a job had decided on when it was killed. Returns whether an export was among them.
/// The folder must be locked.
pub fn recover(dir: &Path) -> Result<bool> {
    if let Some(aside) =
        previous_folders(dir)?.pop().filter(|aside| is_folder(aside) && aside.join(MOVING).exists())
    {
        finish_setting_aside(dir, &aside)?;
    }
    let has_export = is_folder(&dir.join(WHOLE_EXPORT));
    has_export.then(|| finish_export(dir)).transpose()?;
    Ok(has_export)
}
