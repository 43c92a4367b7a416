//! The reference's log-probabilities in a checkpoint. With them a run resumes anywhere, with no pass and no cache.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use data::Split;

use super::read::VerifiedCheckpoint;
use crate::engine::splits::Data;

fn file_name(split: Split) -> &'static Path {
    Path::new(match split {
        Split::Train => "reference_train.bin",
        Split::Eval => "reference_eval.bin",
    })
}

/// Returns the names of the files, of which a run with no reference has none.
pub(super) fn write(dir: &Path, data: &Data) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for (split, data) in data.splits() {
        let records = data.reference.records();
        if !records.is_empty() {
            hub::write_atomically(&dir.join(file_name(split)), records)?;
            files.push(file_name(split).to_owned());
        }
    }
    Ok(files)
}

pub(super) fn read(checkpoint: &VerifiedCheckpoint, split: Split, data: &mut Data) -> Result<()> {
    if checkpoint.files().any(|file| file == file_name(split)) {
        let path = checkpoint.dir.join(file_name(split));
        let records = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        data.add_reference(split, &records);
    }
    Ok(())
}
