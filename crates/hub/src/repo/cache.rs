//! One repository's folder in the cache that `huggingface_hub` keeps, shared with it:
//!
//! ```text
//! models--owner--name/refs/main             the commit that the branch was last seen at
//!                     blobs/ETAG            a file's bytes, shared by all revisions
//!                     snapshots/COMMIT/...  the files by name: links to blobs, or plain files
//!                     trees/COMMIT.json     huggingface_hub's: all files of a commit
//!                     listings/COMMIT.json  shardtune's: the names of all files of a data set
//!                     checked/ETAG          shardtune's: the size and time of a blob that was verified
//!                     incomplete/ETAG.*     shardtune's: unfinished downloads
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use walkdir::WalkDir;

use super::RepoKind;
use crate::disk::{create_dir, read_json, stays_inside, write_atomically, write_json};

pub(super) struct RepoCache {
    pub dir: PathBuf,
    pub locks: PathBuf,
}

impl RepoCache {
    pub(super) fn new(root: &Path, kind: RepoKind, name: &str) -> Self {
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

    /// Errors are ignored, so that a read-only cache still works.
    pub(super) fn set_commit(&self, revision: &str, commit: &str) {
        if self.commit(revision).as_deref() != Some(commit) {
            let path = self.dir.join("refs").join(revision);
            let _ = create_parent(&path).and_then(|()| write_atomically(&path, commit));
        }
    }

    /// Errors are ignored, as in [`Self::set_commit`].
    pub(super) fn save_listing(&self, commit: &str, files: &[String]) {
        let path = self.listing(commit);
        if read_json::<Vec<String>>(&path).ok().as_deref() != Some(files) {
            let _ = create_parent(&path).and_then(|()| write_json(&path, &files));
        }
    }

    pub(super) fn saved_listing(&self, commit: &str) -> Option<Vec<String>> {
        let theirs = || {
            let tree: Value = read_json(&self.dir.join("trees").join(format!("{commit}.json"))).ok()?;
            Some(tree["files"].as_object()?.keys().cloned().collect())
        };
        theirs().or_else(|| read_json(&self.listing(commit)).ok())
    }

    fn listing(&self, commit: &str) -> PathBuf {
        self.dir.join("listings").join(format!("{commit}.json"))
    }

    /// The names of the files that a snapshot holds.
    pub(super) fn files(&self, commit: &str) -> Result<Vec<String>> {
        let snapshot = self.snapshot(commit);
        let mut files = Vec::new();
        for entry in WalkDir::new(&snapshot).min_depth(1) {
            let entry = entry.with_context(|| format!("cannot list {}", snapshot.display()))?;
            if !entry.file_type().is_dir() {
                files.push(entry.path().strip_prefix(&snapshot)?.to_string_lossy().into_owned());
            }
        }
        Ok(files)
    }
}

pub(super) fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), create_dir)
}
