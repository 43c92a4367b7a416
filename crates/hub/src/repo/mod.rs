//! One revision of a Hub repository, served from the standard cache and downloaded into it.
//!
//! The `hf-hub` crate makes the commit of an upload, with its Xet transfer. The other requests are made here,
//! since that crate hides the `RateLimit` header, drops the hashes of large files from a listing, sends the token
//! to any host that a page links to, and cannot ask without a saved token.

mod blobs;
mod cache;
mod client;
mod dataset;
mod download;
mod env;
pub(crate) mod file_names;
pub(crate) mod hash;
mod listing;
mod location;
pub(crate) mod model_files;
mod retry;
mod upload;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::disk::stays_inside;
use cache::RepoCache;
use client::Client;
pub use dataset::DatasetRepo;
use download::Download;
pub(crate) use env::HubEnv;
pub use env::hf_home;
use file_names::is_weights_file;
use listing::{Blob, Listing};
use retry::Fallback;
pub use upload::UploadRepo;

/// The timeout for listing a repository that is already cached.
const TIMEOUT_WHEN_CACHED: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
enum RepoKind {
    Model,
    Dataset,
}

impl RepoKind {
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

    /// A repository's path on the Hub's site.
    fn page(self, name: &str) -> String {
        match self {
            Self::Model => name.to_owned(),
            Self::Dataset => format!("datasets/{name}"),
        }
    }
}

struct Repo {
    name: String,
    revision: String,
    commit: String,
    files: Vec<String>,
    cache: RepoCache,
    page: String,
    /// The hashes and sizes that came with the listing.
    blobs: BTreeMap<String, Option<Blob>>,
    why_offline: Option<String>,
    env: HubEnv,
    /// The client for downloads, or why there is none. A repository that is fully cached never builds it.
    client: OnceLock<Result<Client, String>>,
}

impl Repo {
    fn open(env: &HubEnv, kind: RepoKind, name: &str, revision: Option<&str>) -> Result<Self> {
        let noun = kind.noun();
        ensure!(
            is_repo_name(name),
            "the {noun} `{name}` is neither a folder nor a Hub name like `owner/name`"
        );
        let revision = revision.unwrap_or("main").to_owned();
        ensure!(stays_inside(&revision), "`{revision}` is not the name of a branch, a tag or a commit");
        let cache = RepoCache::new(&env.cache, kind, name);
        let cached = cache.commit(&revision);

        let held = cached.as_ref().map(|commit| cache.files(commit)).transpose()?.unwrap_or_default();
        // With an index of shards or a listing in the cache, whatever is missing is asked for by name.
        let fallback = match (&cached, kind) {
            (None, _) => Fallback::Nothing,
            (Some(_), RepoKind::Model) if held.iter().any(is_weights_file) => Fallback::Enough,
            (Some(commit), RepoKind::Dataset) if cache.saved_listing(commit).is_some() => Fallback::Enough,
            (Some(_), _) => Fallback::Part,
        };
        let timeout = if cached.is_some() { env.timeout.min(TIMEOUT_WHEN_CACHED) } else { env.timeout };
        let listing_client = connect(env, timeout);
        let listing = match &listing_client {
            Ok(client) => client.list(kind, name, &revision, fallback).map_err(|error| format!("{error:#}")),
            Err(reason) => Err(reason.clone()),
        };
        // A download must get the full timeout, so it cannot reuse a client with a shorter one.
        let client = if timeout == env.timeout { OnceLock::from(listing_client) } else { OnceLock::new() };
        let (page, commit, mut files, blobs, why_offline) = match (listing, cached) {
            (Ok(Listing { name, commit, files }), _) => {
                (kind.page(&name), commit, files.keys().cloned().collect(), files, None)
            }
            (Err(reason), Some(commit)) => {
                if env.offline_variable.is_none() {
                    announce(format!("Using the cached copy of {name}: {reason}"));
                }
                (kind.page(name), commit, held, BTreeMap::new(), Some(reason))
            }
            (Err(reason), None) => bail!(
                "there is no file or folder `{name}`. As a {noun} on the Hub, its revision `{revision}` is not in the cache \
                 at {}: {reason}",
                env.cache.display()
            ),
        };
        files.sort();
        Ok(Self {
            name: name.to_owned(),
            revision,
            commit,
            files,
            cache,
            page,
            blobs,
            why_offline,
            env: env.clone(),
            client,
        })
    }

    fn files(&self) -> &[String] {
        &self.files
    }

    /// Why the listing holds only what is cached, if it does.
    fn why_offline(&self) -> Option<&str> {
        self.why_offline.as_deref()
    }

    fn fetch(&self, file: &str) -> Result<PathBuf> {
        ensure!(stays_inside(file), "{} names a file outside itself: `{file}`", self.name);
        let path = self.cache.snapshot(&self.commit).join(file);
        let listed = self.blobs.get(file).and_then(Option::as_ref);
        let is_there = path.is_file();
        if is_there && !self.cache.is_damaged(&path, listed.map(|blob| blob.etag.as_str()))? {
            return Ok(path);
        }
        let state = if is_there { "in the cache does not match its hash" } else { "is not in the cache" };
        let state = format!("{file} of {} {state}", self.name);
        let client = self.client.get_or_init(|| connect(&self.env, self.env.timeout));
        let client = client.as_ref().map_err(|reason| anyhow!("{state}: {reason}"))?;
        if is_there {
            announce(format!("{state}, so it is downloaded again"));
        }
        let download = || {
            let url = client.url(&format!("{}/resolve/{}/{file}", self.page, self.commit), None);
            let blob = &listed.cloned().map_or_else(|| client.locate(&url), Ok)?;
            let download = Download { client, name: file, url, blob };
            self.cache.store(&self.commit, file, &blob.etag, |part| download.complete(part))
        };
        download().with_context(|| format!("cannot download {file} of {}", self.name))?;
        Ok(path)
    }

    /// Points the revision's name at this commit for offline use. Callers do so only once their files
    /// are there, so that an interrupted download does not hide an older, complete snapshot.
    fn remember_revision(&self) {
        if self.why_offline.is_none() {
            self.cache.set_commit(&self.revision, &self.commit);
        }
    }
}

/// Builds a client, or says why the Hub cannot be used.
fn connect(env: &HubEnv, timeout: Duration) -> Result<Client, String> {
    if let Some(variable) = env.offline_variable {
        return Err(format!("{variable} is set; unset it to download"));
    }
    Client::new(env, timeout).map_err(|error| format!("{error:#}"))
}

/// Whether this is `name` or `owner/name`, in the characters that the Hub allows.
fn is_repo_name(name: &str) -> bool {
    let is_part = |part: &str| {
        !part.is_empty()
            && !part.starts_with(['.', '-'])
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

fn announce(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}
