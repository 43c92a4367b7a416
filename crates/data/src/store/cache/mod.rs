//! The folder of tokenized data. A file's name is a hash of all its inputs, so no file is ever stale.
//!
//! Jobs and users may share the folder. A file gets its name only when it is complete, is checked against its checksum
//! whenever it is opened, and is not evicted while a job has a [`Lease`] on it.

mod eviction;

#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use twox_hash::XxHash3_128;

use super::lock::{BuildLock, Lease};
use super::{Dataset, DatasetWriter, checksum};

const FOLDER_VARIABLE: &str = "SHARDTUNE_CACHE";
/// Raise this with any change to the tokens, labels or layout that the same input gives.
const REVISION: u32 = 4;
/// Every file name starts with this, so that eviction can tell even a damaged file from the user's own.
const PREFIX: &str = "shardtune-";

/// The folder of all of shardtune's caches.
pub fn cache_root() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable(FOLDER_VARIABLE)
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("shardtune")))
        .or_else(|| Some(std::env::home_dir()?.join(".cache/shardtune")))
}

/// A handle on the cache. It lives while one split is prepared.
pub(crate) struct Cache {
    folder: PathBuf,
    limit: u64,
    /// Every file that the preparation has needed so far.
    leases: RefCell<BTreeMap<PathBuf, Lease>>,
    warnings: RefCell<Vec<String>>,
}

/// The result of looking for a cache file.
enum Lookup {
    Valid(Dataset),
    Missing,
    /// The lease prevents eviction while the file is being removed.
    Damaged(Lease, anyhow::Error),
    /// A file that cannot be opened, such as another user's. A job may be using it.
    Unreadable,
}

impl Cache {
    pub(crate) fn new(chosen: Option<&Path>) -> Result<Self> {
        let root = chosen.map(Path::to_owned).or_else(cache_root).with_context(|| {
            format!("there is no home folder to keep tokenized data in; set {FOLDER_VARIABLE}")
        })?;
        Ok(Self {
            folder: std::path::absolute(root.join("data"))?,
            limit: eviction::parse_limit(&std::env::var_os(eviction::LIMIT_VARIABLE).unwrap_or_default())?,
            leases: RefCell::default(),
            warnings: RefCell::default(),
        })
    }

    /// Opens the file for `key`. If it is missing or damaged, `build` first writes its rows and returns its
    /// metadata. A job that finds another building the same file waits for it.
    pub(crate) fn get<Note: Serialize>(
        &self,
        kind: &str,
        key: &impl Serialize,
        build: impl FnOnce(&mut DatasetWriter) -> Result<Note>,
    ) -> Result<(PathBuf, Dataset)> {
        let (mut slot, mut damage) = (0, None);
        let (path, dataset) = loop {
            let path = self.path(kind, key, slot)?;
            if let Lookup::Valid(dataset) = find(&path) {
                break (path, dataset);
            }
            fs::create_dir_all(&self.folder).with_context(|| self.unwritable())?;
            // The lock only avoids duplicate work. On a file system without locks, both jobs build.
            let _lock = BuildLock::wait(&path);
            let is_free = match find(&path) {
                Lookup::Valid(dataset) => break (path, dataset),
                Lookup::Missing => true,
                Lookup::Unreadable => false,
                Lookup::Damaged(_lease, why) => {
                    damage = Some(format!("cached file {} is damaged ({why})", path.display()));
                    fs::remove_file(&path).is_ok()
                }
            };
            if is_free {
                let dataset = self.write(&path, build).map_err(|error| match &damage {
                    Some(damage) => error.context(format!("the {damage}")),
                    None => error,
                })?;
                let warning = damage.map(|damage| format!("The {damage}, so it was rebuilt."));
                self.warnings.borrow_mut().extend(warning);
                break (path, dataset);
            }
            slot += 1;
        };
        dataset.lease().touch();
        self.leases.borrow_mut().insert(path.clone(), dataset.lease().clone());
        Ok((path, dataset))
    }

    /// Keeps the file for `key` from eviction, if there is one, until [`Self::get`] is asked for it.
    pub(crate) fn reserve(&self, kind: &str, key: &impl Serialize) -> Result<()> {
        let path = self.path(kind, key, 0)?;
        if let Ok(lease) = Lease::open(&path) {
            self.leases.borrow_mut().insert(path, lease);
        }
        Ok(())
    }

    /// Evicts files that no job uses, until the folder is within its limit.
    pub(crate) fn evict(&self) {
        eviction::evict(&self.folder, self.limit);
    }

    /// Returns a warning for each damaged file that was rebuilt.
    pub(crate) fn warnings(&self) -> Vec<String> {
        self.warnings.borrow().clone()
    }

    pub(crate) fn unwritable(&self) -> String {
        let folder = self.folder.display();
        format!(
            "cannot write tokenized data to {folder}; set {FOLDER_VARIABLE} to a writable folder with room"
        )
    }

    /// A key moves on to its next `slot` when the file in one can be neither used nor removed.
    fn path(&self, kind: &str, key: &impl Serialize, slot: u32) -> Result<PathBuf> {
        let hash =
            XxHash3_128::oneshot(&serde_json::to_vec(&(env!("CARGO_PKG_VERSION"), REVISION, key, slot))?);
        Ok(self.folder.join(format!("{PREFIX}{hash:032x}.{kind}")))
    }

    fn write<Note: Serialize>(
        &self,
        path: &Path,
        build: impl FnOnce(&mut DatasetWriter) -> Result<Note>,
    ) -> Result<Dataset> {
        let stem = path.file_stem().unwrap_or_default().display();
        // Only its owner can read a temporary file, which suits a copy of data that may be private.
        let partial =
            tempfile::Builder::new().prefix(&format!("{stem}.")).suffix(".partial").tempfile_in(&self.folder);
        let (file, partial) = partial.with_context(|| self.unwritable())?.into_parts();
        let lease = Lease::new(file.try_clone()?);
        let scratch = tempfile::tempfile_in(&self.folder).with_context(|| self.unwritable())?;
        let mut writer = DatasetWriter::new(checksum::ChecksumWriter::new(file, path), scratch);
        let metadata = build(&mut writer)?;
        writer.finish(&metadata).with_context(|| self.unwritable())?;
        // A job without the lock may have finished first. Replacing its file would void its lease.
        if let Lookup::Valid(theirs) = find(path) {
            return Ok(theirs);
        }
        partial.persist(path).with_context(|| self.unwritable())?;
        Dataset::map(lease)
    }
}

fn find(path: &Path) -> Lookup {
    let lease = match Lease::open(path) {
        Ok(lease) => lease,
        Err(error) if error.kind() != ErrorKind::NotFound && path.exists() => return Lookup::Unreadable,
        Err(_) => return Lookup::Missing,
    };
    let verified = checksum::verify(lease.file(), path).map_err(anyhow::Error::from);
    match verified.and_then(|()| Dataset::map(lease.clone())) {
        Ok(dataset) => Lookup::Valid(dataset),
        Err(why) => Lookup::Damaged(lease, why),
    }
}

/// Hashes a file's bytes. Its size and time would be cheaper, but copying and editing can both preserve them.
pub(crate) fn digest(path: &Path) -> std::io::Result<String> {
    let (mut file, mut digest, mut buffer) = (File::open(path)?, XxHash3_128::new(), vec![0; 1 << 17]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(format!("{:032x}", digest.finish_128())),
            count => digest.write(&buffer[..count]),
        }
    }
}
