//! Stores blobs in a cache that other processes and machines write to at the same time.
//!
//! Correctness does not depend on locks, since on Lustre and GPFS `flock` may succeed on every machine at once.
//! Each download has its own file, which is verified and then renamed. The lock only avoids a duplicate
//! download.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::DecimalBytes;
use tempfile::NamedTempFile;

use super::cache::{RepoCache, create_parent};
use super::retry::LONGEST_WAIT;
use super::{announce, hash};
use crate::disk::create_dir;

impl RepoCache {
    /// Whether a snapshot's file links to a blob with the wrong hash. The expected hash is `listed`, or else
    /// the blob's name. A plain file is not checked.
    pub(super) fn is_damaged(&self, path: &Path, listed: Option<&str>) -> Result<bool> {
        let target = fs::read_link(path).unwrap_or_default();
        let is_blob = target.parent().is_some_and(|folder| folder.ends_with("blobs"));
        match listed.or(target.file_name().and_then(|name| name.to_str())) {
            Some(etag) if is_blob => Ok(!self.is_valid(path, etag)?),
            _ => Ok(false),
        }
    }

    /// Verifies a blob's hash. The file is read only if it has changed since it was last verified.
    fn is_valid(&self, path: &Path, etag: &str) -> Result<bool> {
        let check = || {
            let file = File::open(path)?;
            let stamp = stamp(&file)?;
            if fs::read_to_string(self.stamp_path(etag)).is_ok_and(|passed| passed == stamp) {
                return Ok(true);
            }
            if let size @ 1_000_000_000.. = file.metadata()?.len() {
                announce(format!("Checking {} ({})", path.display(), DecimalBytes(size)));
            }
            let is_valid = hash::matches(&file, etag)?;
            if is_valid {
                self.record_verified(etag, &stamp);
            }
            io::Result::Ok(is_valid)
        };
        check().with_context(|| format!("cannot read {}", path.display()))
    }

    fn stamp_path(&self, etag: &str) -> PathBuf {
        self.dir.join("checked").join(etag)
    }

    /// Errors are ignored: without this record, the blob is only verified again.
    fn record_verified(&self, etag: &str, stamp: &str) {
        let path = self.stamp_path(etag);
        let _ = create_parent(&path).map(|()| fs::write(path, stamp));
    }

    /// Puts `file` into a snapshot. Unless a valid blob exists, `complete` finishes the partial download and
    /// verifies it.
    pub(super) fn store(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        complete: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        let (blob, path) = (self.dir.join("blobs").join(etag), self.snapshot(commit).join(file));
        let parts = PartialDownloads { dir: self.dir.join("incomplete"), prefix: format!("{etag}.") };
        create_dir(&parts.dir).context("set HF_HOME to a folder that you can write")?;
        create_parent(&blob)?;
        let _lock = self.lock(etag, file);
        let is_stored = || anyhow::Ok(path.is_file() && !self.is_damaged(&path, Some(etag))?);
        let has_blob = || anyhow::Ok(blob.is_file() && self.is_valid(&blob, etag)?);
        if is_stored()? {
            return Ok(());
        }
        let target = format!("{}blobs/{etag}", "../".repeat(Path::new(file).components().count() + 1));
        let make_link = || tempfile::Builder::new().make_in(&parts.dir, |name| symlink(&target, name));
        // Where there are no links, the snapshot holds the bytes themselves.
        let has_links = make_link().is_ok();
        let place = if has_links { &blob } else { &path };

        let valid_blob = has_blob()?.then(|| blob.clone());
        if !has_links || valid_blob.is_none() {
            let part = parts.begin(valid_blob)?;
            let name = part.path().to_owned();
            let write = || {
                complete(part.as_file())?;
                part.as_file().sync_all()?;
                create_parent(place)?;
                self.record_verified(etag, &stamp(&part.persist(place)?)?);
                anyhow::Ok(())
            };
            // A machine that finished first may have removed this one's partial file.
            if let Err(error) = write()
                && !(is_stored()? || has_links && has_blob()?)
            {
                if name.metadata().is_ok_and(|part| part.len() == 0) {
                    let _ = fs::remove_file(name);
                }
                return Err(error);
            }
        }
        if has_links {
            create_parent(&path)?;
            make_link()?
                .persist(&path)
                .with_context(|| format!("cannot make the link {}", path.display()))?;
        }
        parts.remove(|_| true);
        Ok(())
    }

    /// The lock that `huggingface_hub` takes, if the file system has locks.
    fn lock(&self, etag: &str, file: &str) -> Option<File> {
        create_dir(&self.locks).ok()?;
        let lock = OpenOptions::new()
            .create(true)
            .append(true)
            .open(self.locks.join(format!("{etag}.lock")))
            .ok()?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            announce(format!("Waiting for another process, which is downloading {file}"));
            lock.lock().ok()?;
        }
        Some(lock)
    }
}

fn stamp(file: &File) -> io::Result<String> {
    let file = file.metadata()?;
    Ok(format!("{} {}.{:09}\n", file.len(), file.mtime(), file.mtime_nsec()))
}

/// The unfinished downloads of one blob.
struct PartialDownloads {
    dir: PathBuf,
    prefix: String,
}

impl PartialDownloads {
    /// Starts a partial file, which is kept after a failure. It begins as a copy of `source`, or else of the
    /// longest partial file so far. That one cannot be reused in place, since another machine may still be
    /// writing to it.
    fn begin(&self, source: Option<PathBuf>) -> Result<NamedTempFile> {
        let longest = || self.all().into_iter().max_by_key(|(_, part)| part.len()).map(|(path, _)| path);
        let source = source.or_else(longest).and_then(|path| File::open(path).ok());
        // The source is already open, so it stays readable if it is removed here.
        self.remove(|part| {
            part.modified().is_ok_and(|time| time.elapsed().is_ok_and(|idle| idle > LONGEST_WAIT))
        });
        let part = tempfile::Builder::new()
            .prefix(&self.prefix)
            .permissions(Permissions::from_mode(0o666))
            .append(true)
            .disable_cleanup(true)
            .tempfile_in(&self.dir)
            .context("set HF_HOME to a folder that you can write")?;
        // A failed copy still leaves a valid prefix.
        let _ = source.map(|mut source| io::copy(&mut source, &mut part.as_file()));
        Ok(part)
    }

    fn all(&self) -> Vec<(PathBuf, fs::Metadata)> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let parts = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&self.prefix));
        parts.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect()
    }

    fn remove(&self, is_useless: impl Fn(&fs::Metadata) -> bool) {
        for (path, _) in self.all().iter().filter(|(_, part)| is_useless(part)) {
            let _ = fs::remove_file(path);
        }
    }
}
