//! File locks by which jobs tell each other which cache files they use and which they build.
//!
//! A job holds a shared `flock` on each file that it uses, and a file is evicted only under an exclusive one.
//! That needs no write permission in the cache, and the kernel releases the locks of a job that is killed.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, futimens};

/// Keeps a file from eviction for as long as any clone lives.
#[derive(Clone, Debug)]
pub(crate) struct Lease(Arc<File>);

impl Lease {
    pub(crate) fn new(file: File) -> Self {
        // A file system that refuses this lock refuses the one for eviction too.
        let _ = file.lock_shared();
        Self(Arc::new(file))
    }

    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let lease = Self::new(File::open(path)?);
        // The file may have been evicted between opening and locking.
        ensure_still_at(path, lease.file())?;
        Ok(lease)
    }

    pub(crate) fn file(&self) -> &File {
        &self.0
    }

    /// Sets the modification time to now, if the file is writable. Eviction removes the oldest files first.
    pub(crate) fn touch(&self) {
        // Unlike `File::set_modified`, this is allowed on a file that another user owns.
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let _ = futimens(self.file(), &Timestamps { last_access: now, last_modification: now });
    }
}

/// The exclusive right to build one file.
pub(super) struct BuildLock {
    path: PathBuf,
    _file: File,
}

impl BuildLock {
    pub(super) fn wait(built: &Path) -> io::Result<Self> {
        let path = built.with_extension("lock");
        loop {
            // Another user's lock file may be read-only.
            let file = File::create(&path).or_else(|_| File::open(&path))?;
            let locked = file.lock().and_then(|()| ensure_still_at(&path, &file));
            // The previous holder removes the lock file on release, so this one may have locked a removed file.
            if !locked.is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for BuildLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Removes a file only if it is certain that no job has a lease on it.
pub(super) fn remove_if_unused(path: &Path) -> io::Result<()> {
    // NFS gives an exclusive lock only to a writer.
    let file = File::options().write(true).open(path).or_else(|_| File::open(path))?;
    file.try_lock()?;
    ensure_still_at(path, &file)?;
    fs::remove_file(path)
}

fn ensure_still_at(path: &Path, file: &File) -> io::Result<()> {
    let (named, opened) = (path.metadata()?, file.metadata()?);
    if (named.dev(), named.ino()) != (opened.dev(), opened.ino()) {
        return Err(ErrorKind::NotFound.into());
    }
    Ok(())
}
