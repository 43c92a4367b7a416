//! The record that lies beside an exported model: which files are the model's, and what it was made from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::records::{Checksum, Checksums, FinishedRun, TRAINER_STATE, read_json, write_json};
use crate::weights::identity::Base;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct ExportRecord {
    format_version: u32,
    /// This is `None` if the record was made from the journal.
    pub(crate) base: Option<Base>,
    /// This is `None` for a merged model.
    pub(crate) run: Option<FinishedRun>,
    pub files: FileList,
}

/// Files by their paths inside a folder. Those that only the journal lists have no checksum.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileList(BTreeMap<PathBuf, Option<Checksum>>);

impl ExportRecord {
    pub const FILE: &str = "shardtune_export.json";

    pub fn new(base: Base, run: Option<FinishedRun>, checksums: Checksums) -> Self {
        let files = FileList(checksums.into_iter().map(|(path, checksum)| (path, Some(checksum))).collect());
        Self { format_version: VERSION, base: Some(base), run, files }
    }

    /// Makes the record of an export that only the journal describes. Its files have no checksums.
    pub(crate) fn from_journal(run: FinishedRun, files: Vec<PathBuf>) -> Self {
        let files = FileList(files.into_iter().map(|path| (path, None)).collect());
        Self { format_version: VERSION, base: None, run: Some(run), files }
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        write_json(dir, Self::FILE, self)
    }

    pub fn read(dir: &Path) -> Option<Self> {
        read_json::<Self>(dir, Self::FILE).ok().filter(|record| record.format_version <= VERSION)
    }

    /// Returns all files, in the order in which they take their places. A model cannot be loaded before its weights
    /// have come, `trainer_state.json` tells people that a run is over, and the record tells shardtune.
    pub(crate) fn paths(&self) -> Vec<PathBuf> {
        let mut paths: Vec<PathBuf> = self.files.iter().map(|(path, _)| path.clone()).collect();
        paths.sort_by_key(|path| (path == Path::new(TRAINER_STATE), hub::is_weights_file(path)));
        paths.push(Self::FILE.into());
        paths
    }

    /// Whether the model is still there. Its card and its log may be gone, and its configs may have been edited.
    pub(crate) fn is_whole(&self, dir: &Path) -> bool {
        self.files.iter().all(|(path, checksum)| match checksum {
            Some(checksum) if hub::is_weights_file(path) => checksum.has_size_of(&dir.join(path)),
            _ => {
                [hub::ModelCard::FILE, TRAINER_STATE].map(Path::new).contains(&path.as_path())
                    || dir.join(path).exists()
            }
        })
    }

    /// Returns those of the export's files that are among `paths`, its record included.
    pub(crate) fn list_of(&self, paths: &[PathBuf]) -> FileList {
        FileList(paths.iter().map(|path| (path.clone(), self.files.0.get(path).copied().flatten())).collect())
    }
}

impl FileList {
    /// The list is untrusted, and must name nothing outside its folder.
    fn iter(&self) -> impl Iterator<Item = (&PathBuf, &Option<Checksum>)> {
        let is_exported = |path: &Path| {
            let name = path.iter().next().unwrap_or_default().to_string_lossy();
            hub::is_model_or_tokenizer_file(&name)
                || [TRAINER_STATE, hub::ModelCard::FILE, ExportRecord::FILE].contains(&&*name)
        };
        self.0.iter().filter(move |(path, _)| hub::stays_inside(path) && is_exported(path))
    }

    pub(crate) fn holds(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    /// Returns the files in `dir` that are as they were written, as far as can be told. Each is read whole.
    pub(crate) fn unchanged(&self, dir: &Path) -> Vec<PathBuf> {
        let is_unchanged = |(path, checksum): &(&PathBuf, &Option<Checksum>)| {
            let file = dir.join(path);
            let is_inside = hub::leads_outside(&file, dir).is_ok_and(|target| target.is_none());
            is_inside && file.is_file() && checksum.is_none_or(|checksum| checksum.matches(&file))
        };
        self.iter().filter(is_unchanged).map(|(path, _)| path.clone()).collect()
    }
}
