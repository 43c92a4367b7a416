//! The folder of tokenised data. A file's name is a hash of all that made it, so none is ever out of date.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use crate::store::{Dataset, Writer};

const FOLDER_VARIABLE: &str = "SHARDTUNE_CACHE";
/// Raise this with any change to the tokens, labels or layout that the same input gives.
const REVISION: u32 = 1;
const PARTIAL: &str = ".partial";
/// A partial file that has not grown for this long was left by a job that was killed.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

/// The folder of all of shardtune's caches.
pub fn cache_root() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable(FOLDER_VARIABLE)
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("shardtune")))
        .or_else(|| Some(std::env::home_dir()?.join(".cache/shardtune")))
}

pub(crate) struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub(crate) fn new(chosen: Option<&Path>) -> Result<Self> {
        let root = chosen.map(Path::to_owned).or_else(cache_root).with_context(|| {
            format!("there is no home folder to keep tokenised data in; set {FOLDER_VARIABLE}")
        })?;
        Ok(Self { folder: std::path::absolute(root.join("data"))? })
    }

    /// Opens the file for `key`, which `build` writes first if it is missing or damaged. `build` returns the
    /// file's note. A job that finds another building the same file waits for it.
    pub(crate) fn get<Note: Serialize>(
        &self,
        kind: &str,
        key: &impl Serialize,
        build: impl FnOnce(&mut Writer) -> Result<Note>,
    ) -> Result<(PathBuf, Dataset)> {
        let key = xxh3_128(&serde_json::to_vec(&(env!("CARGO_PKG_VERSION"), REVISION, key))?);
        let path = self.folder.join(format!("{key:032x}.{kind}"));
        if let Ok(dataset) = Dataset::open_file(&path) {
            return Ok((path, dataset));
        }

        fs::create_dir_all(&self.folder).with_context(|| self.unwritable())?;
        self.remove_abandoned();
        // The lock only saves work. Where there is none, both jobs build, and the second rename changes nothing.
        let lock_path = path.with_extension("lock");
        let _lock = File::create(&lock_path).and_then(|file| file.lock().map(|()| file));
        let built = Dataset::open_file(&path).or_else(|_| self.write(&path, build));
        let _ = fs::remove_file(lock_path);
        Ok((path, built?))
    }

    fn write<Note: Serialize>(
        &self,
        path: &Path,
        build: impl FnOnce(&mut Writer) -> Result<Note>,
    ) -> Result<Dataset> {
        let partial = tempfile::Builder::new().suffix(PARTIAL).tempfile_in(&self.folder);
        let (file, partial) = partial.with_context(|| self.unwritable())?.into_parts();
        let mut writer =
            Writer::new(file, tempfile::tempfile_in(&self.folder).with_context(|| self.unwritable())?);
        let note = build(&mut writer)?;
        writer.finish(&note).with_context(|| self.unwritable())?;
        partial.persist(path).with_context(|| self.unwritable())?;
        Dataset::open_file(path)
    }

    pub(crate) fn unwritable(&self) -> String {
        let folder = self.folder.display();
        format!(
            "cannot write tokenised data to {folder}; set {FOLDER_VARIABLE} to a writable folder with room"
        )
    }

    fn remove_abandoned(&self) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let age = || entry.metadata().and_then(|metadata| metadata.modified()).ok()?.elapsed().ok();
            if entry.file_name().to_string_lossy().ends_with(PARTIAL)
                && age().is_some_and(|age| age > ABANDONED)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// A hash of a file's bytes. Sizes and times would be cheaper, but copying and editing can both preserve them.
pub(crate) fn digest(path: &Path) -> std::io::Result<String> {
    let (mut file, mut digest, mut buffer) = (File::open(path)?, Xxh3Default::new(), vec![0; 1 << 17]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(format!("{:032x}", digest.digest128())),
            count => digest.update(&buffer[..count]),
        }
    }
}
