//! The job's inputs, and every name on the way to them. Moving or deleting any such name would take an input away.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use super::{FileId, file_id};

/// Linux follows no more links than this in one path.
const MAX_LINKS: usize = 40;

/// Each value says which input it is, as in "the starting model, base".
#[derive(Clone, Default)]
pub(crate) struct InputFiles {
    /// Each key is a folder and a name in it.
    names: HashMap<(FileId, OsString), String>,
    files: HashMap<FileId, String>,
}

impl InputFiles {
    pub(crate) fn add(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>, input: &str) {
        for path in paths {
            let (path, mut links_left) = (path.as_ref(), MAX_LINKS);
            if let Ok(file) = path.metadata() {
                self.files.insert(file_id(&file), input.to_owned());
                self.walk(PathBuf::from("."), path, input, &mut links_left);
            }
        }
    }

    /// Follows `path` from the folder `at` as the kernel would, and returns where it ends, by a way without links.
    fn walk(&mut self, mut at: PathBuf, path: &Path, input: &str, links_left: &mut usize) -> Option<PathBuf> {
        for part in path.components() {
            if let Component::Normal(name) = part {
                self.names
                    .entry((file_id(&at.metadata().ok()?), name.to_owned()))
                    .or_insert_with(|| input.to_owned());
            }
            at = match at.join(part).read_link() {
                Ok(target) => {
                    *links_left = links_left.checked_sub(1)?;
                    self.walk(at, &target, input, links_left)?
                }
                Err(_) => at.join(part),
            };
        }
        Some(at)
    }

    /// Returns an input that would be lost if `path` went.
    pub(crate) fn reached_through(&self, path: &Path) -> Option<&str> {
        let folder = file_id(&Path::new(".").join(path.parent()?).metadata().ok()?);
        self.names.get(&(folder, path.file_name()?.to_owned())).map(String::as_str)
    }

    /// Returns an input that would change if `path` were written to.
    pub(crate) fn stored_in(&self, path: &Path) -> Option<&str> {
        self.files.get(&file_id(&path.metadata().ok()?)).map(String::as_str)
    }
}
