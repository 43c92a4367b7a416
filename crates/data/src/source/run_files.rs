//! Excludes the files that runs wrote, since an output folder may lie inside the data's folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

/// Lists the files and folders that runs wrote into a folder, as paths inside it.
pub type ListRunFiles = fn(&Path) -> Vec<PathBuf>;

pub(super) struct RunFiles {
    list: ListRunFiles,
    listed_folders: HashSet<PathBuf>,
    paths: HashSet<PathBuf>,
}

impl RunFiles {
    pub(super) fn new(list: ListRunFiles) -> Self {
        Self { list, listed_folders: HashSet::new(), paths: HashSet::new() }
    }

    /// Whether a run wrote `path` or a folder that it lies in. Only the `depth` folders above it are asked.
    pub(super) fn holds(&mut self, path: &Path, depth: usize) -> bool {
        for folder in path.ancestors().skip(1).take(depth) {
            if self.listed_folders.insert(folder.to_owned()) {
                // The parent of a bare name is the empty path, which cannot be listed.
                let entries = (self.list)(&Path::new(".").join(folder));
                self.paths.extend(entries.iter().map(|entry| folder.join(entry)));
            }
        }
        path.ancestors().take(depth).any(|part| self.paths.contains(part))
    }
}
