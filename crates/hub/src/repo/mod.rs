//! One revision of a Hub repository, served from the standard cache and downloaded into it.
//!
//! This needs three requests of the Hub's API: a listing, a `HEAD` and a `GET`. The `hf-hub` crate would
//! bring an async runtime and a second HTTP stack for them.

mod cache;
mod client;
mod settings;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::disk::stays_inside;
use cache::Cache;
use client::Client;
pub(crate) use settings::Settings;
pub use settings::hf_home;

/// A data set on the Hub.
pub struct DatasetRepo(Repo);

impl DatasetRepo {
    /// Lists the data set at `revision` (`main` if none). Without the Hub, the cache stands in.
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        Self::open_with(&Settings::from_env(), name, revision)
    }

    pub(crate) fn open_with(settings: &Settings, name: &str, revision: Option<&str>) -> Result<Self> {
        let mut repo = Repo::open(settings, Kind::Dataset, name, revision)?;
        // Judged by its files alone, a download that was cut short would pass for a smaller data set.
        match repo.client {
            Ok(_) => repo.cache.save_listing(&repo.commit, &repo.files),
            Err(_) => repo.files = repo.cache.saved_listing(&repo.commit).unwrap_or(repo.files),
        }
        Ok(Self(repo))
    }

    /// The names of all files, sorted, with `/` between folders.
    pub fn files(&self) -> &[String] {
        &self.0.files
    }

    /// The local path of a file, downloaded if need be.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        let path = self.0.fetch(name)?;
        self.0.remember_revision();
        Ok(path)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Model,
    Dataset,
}

impl Kind {
    fn noun(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Dataset => "data set",
        }
    }

    /// How the API's paths and the cache's folders name this kind.
    fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::Dataset => "datasets",
        }
    }
}

pub(crate) struct Repo {
    name: String,
    revision: String,
    commit: String,
    files: Vec<String>,
    cache: Cache,
    /// The way to the Hub, or why there is none.
    client: Result<Client, String>,
}

impl Repo {
    pub(crate) fn open(settings: &Settings, kind: Kind, name: &str, revision: Option<&str>) -> Result<Self> {
        let noun = kind.noun();
        ensure!(
            is_repo_name(name),
            "the {noun} `{name}` is neither a folder nor a Hub name like `owner/name`"
        );
        let revision = revision.unwrap_or("main").to_owned();
        ensure!(stays_inside(&revision), "`{revision}` is not the name of a branch, a tag or a commit");
        let cache = Cache::new(&settings.cache, kind, name);
        let cached = cache.commit(&revision);

        let online = match settings.offline {
            true => Err("HF_HUB_OFFLINE is set; unset it to download".to_owned()),
            false => Client::connect(settings, kind, name, &revision, cached.is_some())
                .map_err(|error| format!("{error:#}")),
        };
        let (commit, mut files, client) = match (online, cached) {
            (Ok((client, listing)), _) => (listing.commit, listing.files, Ok(client)),
            (Err(reason), Some(commit)) => {
                if !settings.offline {
                    _ = writeln!(io::stderr(), "Using the cached copy of {name}: {reason}");
                }
                let files = cache.files(&commit)?;
                (commit, files, Err(reason))
            }
            (Err(reason), None) => bail!(
                "the {noun} `{name}` is not a folder, and its revision `{revision}` is not in the cache at {}: {reason}",
                settings.cache.display()
            ),
        };
        files.sort();
        Ok(Self { name: name.to_owned(), revision, commit, files, cache, client })
    }

    pub(crate) fn files(&self) -> &[String] {
        &self.files
    }

    /// Why the listing holds only what is cached, if it does.
    pub(crate) fn why_offline(&self) -> Option<&str> {
        self.client.as_ref().err().map(String::as_str)
    }

    pub(crate) fn fetch(&self, file: &str) -> Result<PathBuf> {
        ensure!(stays_inside(file), "{} names a file outside itself: `{file}`", self.name);
        let path = self.cache.snapshot(&self.commit).join(file);
        if path.is_file() {
            return Ok(path);
        }
        match &self.client {
            Err(reason) => bail!("{file} of {} is not in the cache: {reason}", self.name),
            Ok(client) => {
                let download = || {
                    let remote = client.locate(&self.commit, file)?;
                    self.cache.store(&self.commit, file, &remote.etag, |blob| client.download(&remote, blob))
                };
                download().with_context(|| format!("cannot download {file} of {}", self.name))?;
                Ok(path)
            }
        }
    }

    /// Points the revision's name at this commit for offline use. Callers do so only once their files
    /// are there, so that a download cut short does not hide an older, complete snapshot.
    pub(crate) fn remember_revision(&self) {
        if self.client.is_ok() {
            self.cache.set_commit(&self.revision, &self.commit);
        }
    }
}

/// `name` or `owner/name`, in the letters that the Hub allows.
fn is_repo_name(name: &str) -> bool {
    let is_part = |part: &str| {
        !part.is_empty()
            && !part.starts_with(['.', '-'])
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}
