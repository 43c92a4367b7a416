//! `--overwrite_output_dir` deletes a finished model only once the next one is saved. Until then the model waits in
//! `previous-N/`, with a list of its files.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::moves::previous_folders;
use super::{InputFiles, is_folder};
use crate::records::{FileList, read_json, write_json};

const LIST: &str = ".overwritten.json";

pub(crate) fn mark(folder: &Path, files: &FileList) -> Result<()> {
    write_json(folder, LIST, files)
}

fn marked_folders(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut folders = previous_folders(dir)?;
    folders.retain(|folder| is_folder(folder) && folder.join(LIST).exists());
    Ok(folders)
}

/// A job that is not told to overwrite is no replacement for a model that waits.
pub(crate) fn keep_all(dir: &Path) -> Result<()> {
    marked_folders(dir)?.iter().try_for_each(|folder| super::remove(folder, LIST.as_ref()))
}

/// Deletes the models that wait, unless one has become an input. Returns the folders in which something stays.
pub(crate) fn delete_overwritten(dir: &Path, inputs: &InputFiles) -> Result<Vec<PathBuf>> {
    let mut kept = Vec::new();
    for folder in marked_folders(dir)? {
        if inputs.reached_through(&folder).is_none() {
            let files: FileList = read_json(&folder, LIST)?;
            // A file that someone has edited is their work.
            for file in files.unchanged(&folder) {
                super::remove(&folder, &file)?;
            }
        }
        super::remove(&folder, LIST.as_ref())?;
        if std::fs::remove_dir(&folder).is_err() {
            kept.push(folder);
        }
    }
    Ok(kept)
}
