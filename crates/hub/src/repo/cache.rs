//! One repository's folder in the cache that `huggingface_hub` keeps, shared with it:
//!
//! ```text
//! models--owner--name/refs/main             the commit that the branch was last seen at
//!                     blobs/ETAG            a file's bytes, shared by all revisions
//!                     snapshots/COMMIT/...  the files by name: links to blobs, or plain files
//!                     listings/COMMIT.json  ours alone: the names of all files of a data set
//! ```

use std::fs::{self, File, OpenOptions};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Kind;
use crate::disk::{create_dir, read_json, remove_if_present, stays_inside, write_atomically, write_json};

pub(super) struct Cache {
    dir: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: &Path, kind: Kind, name: &str) -> Self {
        let folder = format!("{}--{}", kind.plural(), name.replace('/', "--"));
        Self { dir: root.join(&folder), locks: root.join(".locks").join(folder) }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit)
    }

    /// The cached commit that a branch, tag or commit stands for.
    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        let named = fs::read_to_string(self.dir.join("refs").join(revision));
        let commit = named.as_deref().map_or(revision, str::trim);
        (stays_inside(commit) && self.snapshot(commit).is_dir()).then(|| commit.to_owned())
    }

    /// Does its best: a read-only cache that holds the files is still of use.
    pub(super) fn set_commit(&self, revision: &str, commit: &str) {
        if self.commit(revision).as_deref() != Some(commit) {
            let path = self.dir.join("refs").join(revision);
            let _ = create_parent(&path).and_then(|()| write_atomically(&path, commit));
        }
    }

    /// Does its best, like [`Self::set_commit`].
    pub(super) fn save_listing(&self, commit: &str, files: &[String]) {
        let path = self.listing(commit);
        if !path.exists() {
            let _ = create_parent(&path).and_then(|()| write_json(&path, &files));
        }
    }

    pub(super) fn saved_listing(&self, commit: &str) -> Option<Vec<String>> {
        read_json(&self.listing(commit)).ok()
    }

    fn listing(&self, commit: &str) -> PathBuf {
        self.dir.join("listings").join(format!("{commit}.json"))
    }

    /// The names of the files that a snapshot holds.
    pub(super) fn files(&self, commit: &str) -> Result<Vec<String>> {
        let snapshot = self.snapshot(commit);
        let (mut files, mut folders) = (Vec::new(), vec![snapshot.clone()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(&folder).with_context(|| format!("cannot list {}", folder.display()))? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    folders.push(entry.path());
                } else {
                    files.push(entry.path().strip_prefix(&snapshot)?.to_string_lossy().into_owned());
                }
            }
        }
        Ok(files)
    }

    /// Puts `file` into a snapshot. Unless its blob is there, `complete` appends the rest of it to what
    /// an earlier attempt left. The lock is the one that `huggingface_hub` takes.
    pub(super) fn store(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        complete: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let blobs = self.dir.join("blobs");
        create_dir(&blobs)?;
        create_dir(&self.locks)?;
        let lock = append_to(&self.locks.join(format!("{etag}.lock")))?;
        lock.lock().context("cannot lock the cache")?;

        let blob = blobs.join(etag);
        if !blob.is_file() {
            let incomplete = blobs.join(format!("{etag}.incomplete"));
            let mut part = append_to(&incomplete)?;
            complete(&mut part)?;
            part.sync_all()?;
            fs::rename(incomplete, &blob)?;
        }
        let link = self.snapshot(commit).join(file);
        if !link.is_file() {
            create_parent(&link)?;
            remove_if_present(&link)?;
            let up = "../".repeat(Path::new(file).components().count() + 1);
            std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), &link)
                .with_context(|| format!("cannot make the link {}", link.display()))?;
        }
        Ok(())
    }
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), create_dir)
}

fn append_to(path: &Path) -> Result<File> {
    let file = OpenOptions::new().create(true).append(true).open(path);
    file.with_context(|| {
        format!("cannot write {}: set HF_HOME to a folder that you can write", path.display())
    })
}
