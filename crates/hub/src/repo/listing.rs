//! What a revision of a repository holds: its commit, and each file's name, size and hash.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, ensure};
use reqwest::header::HeaderMap;
use reqwest::{Method, Url};
use serde::Deserialize;

use super::client::{Client, json};
use super::retry::{Failure, Fallback, Retries};
use super::{RepoKind, hash, is_repo_name};

/// From this many files on, the list in a repository's info may be truncated.
const TRUSTED_SIBLINGS: usize = 1000;
/// A page has up to 1,000 entries.
const MAX_PAGES: usize = 10_000;

#[derive(Clone)]
pub(super) struct Blob {
    /// The blob's name in the cache. On the Hub itself this is its hash.
    pub etag: String,
    pub size: Option<u64>,
}

pub(super) struct Listing {
    /// The repository's current name. It differs from the requested one after a rename.
    pub name: String,
    pub commit: String,
    /// The Hub hides the hashes of a gated repository from those who may not read it.
    pub files: BTreeMap<String, Option<Blob>>,
}

#[derive(Deserialize)]
pub(super) struct RepoInfo {
    id: Option<String>,
    sha: String,
    pub private: Option<bool>,
    siblings: Option<Vec<Sibling>>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    oid: Option<String>,
    size: Option<u64>,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: Option<String>,
}

impl Client {
    pub(super) fn repo_info(&self, kind: RepoKind, name: &str, revision: &str) -> Result<RepoInfo, Failure> {
        let url = self.url(&format!("api/{}/{name}/revision", kind.plural()), Some(revision));
        json(self.read(&Method::GET, &url, 0)?)
    }

    pub(super) fn list(
        &self,
        kind: RepoKind,
        name: &str,
        revision: &str,
        fallback: Fallback,
    ) -> Result<Listing> {
        let RepoInfo { id, sha: commit, siblings, .. } =
            Retries::with(fallback).run(|| self.repo_info(kind, name, revision))?;
        ensure!(is_cache_name(&commit), "the Hub's answer names no commit");
        let name = id.filter(|id| is_repo_name(id)).unwrap_or(name.to_owned());
        let mut url = self.url(&format!("api/{}/{name}/tree", kind.plural()), Some(&commit));
        url.set_query(Some("recursive=true&expand=false"));
        let files = match (self.tree(url, fallback), siblings) {
            // Some mirrors serve no trees.
            (Err(failure), Some(siblings))
                if failure.has_status(&[400, 401, 403, 404, 405, 501])
                    && siblings.len() < TRUSTED_SIBLINGS =>
            {
                siblings.into_iter().map(|sibling| (sibling.rfilename, None)).collect()
            }
            (files, _) => files?,
        };
        Ok(Listing { name, commit, files })
    }

    fn tree(&self, mut url: Url, fallback: Fallback) -> Result<BTreeMap<String, Option<Blob>>, Failure> {
        let (mut files, mut pages) = (BTreeMap::new(), HashSet::new());
        while pages.len() < MAX_PAGES && pages.insert(url.clone()) {
            let page = Retries::with(fallback).run(|| {
                let response = self.read(&Method::GET, &url, 0)?;
                Ok((next_page(response.headers()), json::<Vec<Entry>>(response)?))
            });
            // Only a refusal of the first page can mean that there are no trees.
            let (next, entries) =
                page.map_err(|failure| if pages.len() > 1 { Failure::permanent(failure) } else { failure })?;
            for entry in entries.into_iter().filter(|entry| entry.r#type == "file") {
                let etag = entry.lfs.map_or(entry.oid, |lfs| lfs.oid).filter(|oid| hash::is_hash(oid));
                files.insert(entry.path, etag.map(|etag| Blob { etag, size: entry.size }));
            }
            match next.map(|next| url.join(&next)) {
                None => return Ok(files),
                Some(Ok(next)) if self.is_hub(&next) && self.url("", None).password().is_none() => url = next,
                // A mirror may pass on the link of the Hub behind it. The place in the list is in the query.
                Some(Ok(next)) => url.set_query(next.query()),
                Some(Err(_)) => break,
            }
        }
        Err(Failure::permanent("the Hub's list of files has no last page"))
    }

    /// Asks for the hash and the size of a file that was listed without them.
    pub(super) fn locate(&self, url: &Url) -> Result<Blob> {
        let response = Retries::default().run(|| self.read(&Method::HEAD, url, 0))?;
        let header = |name| net::header(response.headers(), name);
        let etag = header("x-linked-etag").or(header("etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        ensure!(is_cache_name(etag), "the Hub gave no usable ETag");
        let own_length = header("content-length").filter(|_| response.status().is_success());
        let size = header("x-linked-size").or(own_length).and_then(|size| size.parse().ok());
        Ok(Blob { etag: etag.to_owned(), size })
    }
}

/// `ADDRESS` of `Link: <ADDRESS>; rel="next"`.
fn next_page(headers: &HeaderMap) -> Option<String> {
    let lines = headers.get_all("link").into_iter().filter_map(|line| line.to_str().ok());
    let mut links = lines.flat_map(|line| line.split('<')).filter_map(|link| link.split_once('>'));
    let (address, _) = links.find(|(_, rest)| rest.replace(['"', ' '], "").contains("rel=next"))?;
    Some(address.to_owned())
}

/// Commits and ETags become names in the cache.
fn is_cache_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}
