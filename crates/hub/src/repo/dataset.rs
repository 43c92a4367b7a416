//! A data set's repository, whose files are fetched one by one.

use std::path::PathBuf;

use anyhow::Result;

use super::{HubEnv, Repo, RepoKind};

/// A data set on the Hub.
pub struct DatasetRepo(Repo);

impl DatasetRepo {
    /// Lists the data set at `revision` (`main` if none). Without the Hub, the cache stands in.
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        Self::open_with(&HubEnv::from_env()?, name, revision)
    }

    pub(crate) fn open_with(env: &HubEnv, name: &str, revision: Option<&str>) -> Result<Self> {
        let mut repo = Repo::open(env, RepoKind::Dataset, name, revision)?;
        // Without the saved listing, an interrupted download would look like a smaller data set.
        match repo.why_offline {
            None => repo.cache.save_listing(&repo.commit, &repo.files),
            Some(_) => repo.files = repo.cache.saved_listing(&repo.commit).unwrap_or(repo.files),
        }
        repo.files.sort();
        Ok(Self(repo))
    }

    /// The names of all files, sorted, with `/` between folders.
    pub fn files(&self) -> &[String] {
        &self.0.files
    }

    /// The local path of a file, downloaded if need be.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        self.0.fetch(name)
    }

    /// Makes this the revision that is used without the Hub. Call it once the needed files are fetched.
    pub fn remember_revision(&self) {
        self.0.remember_revision();
    }
}
