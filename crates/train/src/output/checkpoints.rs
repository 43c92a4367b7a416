//! The `checkpoint-N` folders of an output folder: whose they are, and how they come and go in one step.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use report::Event;
use serde::Deserialize;

use super::{files_under, is_folder, is_present, moves, remove_partial};
use crate::records::{CHECKSUMS, Checksums, RECORD, TRAINER_STATE, read_json};

pub(crate) fn name(step: u64) -> String {
    format!("checkpoint-{step}")
}

pub(crate) fn path(dir: &Path, step: u64) -> PathBuf {
    dir.join(name(step))
}

/// Returns where a checkpoint lies while it is written.
pub(crate) fn partial_path(dir: &Path, step: u64) -> PathBuf {
    dir.join(format!(".{}.partial", name(step)))
}

/// Returns where a checkpoint lies while it is removed.
fn trash_path(dir: &Path, step: u64) -> PathBuf {
    dir.join(format!(".{}.old.partial", name(step)))
}

/// Whether this is the name of one of those two.
pub(crate) fn is_partial(name: &str) -> bool {
    let middle = name.strip_prefix(".checkpoint-").and_then(|rest| rest.strip_suffix(".partial"));
    middle.is_some_and(|middle| middle.trim_end_matches(".old").parse::<u64>().is_ok())
}

/// Returns the N of each `checkpoint-N`, whoever wrote it, in rising order.
pub(crate) fn steps(dir: &Path) -> Result<Vec<u64>> {
    Ok(steps_among(&super::names(dir)?))
}

pub(crate) fn steps_among(names: &[String]) -> Vec<u64> {
    super::numbers(names, "checkpoint")
}

/// Returns the newest checkpoint of a run that has exported no model or adapter, as one that was stopped.
/// `dir` need not be a folder: it may be a model's name on the Hub.
pub fn newest_checkpoint(dir: &Path) -> Result<Option<PathBuf>> {
    let has_export = ["config.json", hub::ADAPTER_CONFIG].iter().any(|config| dir.join(config).exists());
    if !dir.is_dir() || has_export {
        return Ok(None);
    }
    Ok(steps(dir)?.into_iter().rev().map(|step| path(dir, step)).find(|checkpoint| is_ours(checkpoint)))
}

/// Whether shardtune wrote this checkpoint, which may be damaged by now.
pub(crate) fn is_ours(checkpoint: &Path) -> bool {
    checkpoint.join(RECORD).exists() || listed_files(checkpoint).is_some()
}

pub(crate) fn is_of_run(checkpoint: &Path, id: &str) -> bool {
    #[derive(Deserialize)]
    struct Owner {
        run: String,
    }
    read_json(checkpoint, RECORD).is_ok_and(|Owner { run }| run == id)
}

/// Returns the files that the checkpoint lists as its own, or `None` if the list is damaged.
fn listed_files(checkpoint: &Path) -> Option<Vec<PathBuf>> {
    let checksums: Checksums = read_json(checkpoint, CHECKSUMS).ok()?;
    let is_ours = checksums.contains_key(Path::new(RECORD));
    is_ours.then(|| checksums.into_keys().chain([CHECKSUMS.into()]).collect())
}

/// Returns the files in a checkpoint that [`remove`] deletes, and the others, which someone has added. A link has
/// neither.
pub(crate) fn own_and_added_files(checkpoint: &Path) -> (Vec<PathBuf>, Vec<PathBuf>) {
    if !is_folder(checkpoint) {
        return (Vec::new(), Vec::new());
    }
    let listed = listed_files(checkpoint);
    let is_own = |file: &PathBuf| match &listed {
        Some(listed) => listed.contains(file),
        None => is_checkpoint_file_name(file),
    };
    files_under(checkpoint, Path::new("")).into_iter().partition(is_own)
}

fn is_checkpoint_file_name(file: &Path) -> bool {
    let name = file.iter().next().unwrap_or_default().to_string_lossy();
    let is_state = [RECORD, CHECKSUMS, TRAINER_STATE].contains(&&*name);
    // An optimizer state that is not known by its name here stays, as a file that someone added would.
    let is_optimizer_state = name.starts_with("exp_avg");
    is_state || is_optimizer_state || hub::is_model_or_tokenizer_file(&name)
}

/// Deletes one of our checkpoints. Files that someone has added to it stay where they are.
pub(crate) fn remove(dir: &Path, step: u64) -> Result<()> {
    let (path, trash) = (path(dir, step), trash_path(dir, step));
    let (mut own, added) = own_and_added_files(&path);
    if !added.is_empty() {
        // The list goes last, so that after a kill the rest is still known as ours.
        own.sort_by_key(|file| file == Path::new(CHECKSUMS));
        return own.iter().try_for_each(|file| super::remove(&path, file));
    }
    // The folder loses its name first, so that a kill leaves no half of a checkpoint.
    remove_partial(&trash)
        .and_then(|()| fs::rename(&path, &trash))
        .and_then(|()| remove_partial(&trash))
        .with_context(|| format!("cannot remove {}", path.display()))
}

/// Gives the partial checkpoint of `step` its name. Returns a notice if something else had that name.
pub(crate) fn publish(dir: &Path, step: u64, files: &[PathBuf], run: &str) -> Result<Option<Event>> {
    let (path, trash, mut notice) = (path(dir, step), trash_path(dir, step), None);
    if is_of_run(&path, run) && own_and_added_files(&path).1.is_empty() {
        // The same step is saved again, with more in it.
        fs::rename(&path, &trash).with_context(|| format!("cannot replace {}", path.display()))?;
    } else if is_present(&path) {
        let aside = moves::set_aside(dir, &[name(step).into()], None)?;
        notice =
            Some(Event::warning(format!("The {} that was there is now in {}.", name(step), aside.display())));
    }
    super::publish(&partial_path(dir, step), files, &path)?;
    let _ = remove_partial(&trash);
    Ok(notice)
}

/// Makes a checkpoint from another folder the partial one of `step`: of links if it can, else of copies.
pub(crate) fn stage_copy(dir: &Path, step: u64, source: &Path, files: &[PathBuf]) -> Result<()> {
    let partial = partial_path(dir, step);
    for name in files {
        let (from, to) = (source.join(name), partial.join(name));
        let copy = |_| fs::copy(&from, &to).and_then(|_| File::open(&to)?.sync_all());
        fs::create_dir_all(to.parent().unwrap_or(&partial))
            .and_then(|()| fs::hard_link(from.canonicalize()?, &to).or_else(copy))
            .with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))?;
    }
    Ok(())
}
