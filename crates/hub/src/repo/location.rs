//! Where a model's files come from: a folder, or a repository on the Hub.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::file_names::TEMPLATE_FOLDER;
use super::{HubEnv, Repo, RepoKind};
use crate::disk::{leads_outside, read_json, stays_inside};

pub(super) enum Location {
    Folder { dir: PathBuf, names: Vec<String> },
    Hub(Box<Repo>),
}

impl Location {
    pub(super) fn open(env: &HubEnv, name: &str, revision: Option<&str>) -> Result<Self> {
        let path = Path::new(name);
        ensure!(
            !path.is_file(),
            "the model {name} is a file: name the folder that holds it and its config.json"
        );
        if !path.is_dir() {
            return Ok(Self::Hub(Box::new(Repo::open(env, RepoKind::Model, name, revision)?)));
        }
        if let Some(revision) = revision.filter(|revision| *revision != "main") {
            bail!("the model {name} is a folder, so it has no revision `{revision}`: leave the revision out");
        }
        let dir = std::path::absolute(path)?;
        let top = fs::read_dir(&dir).with_context(|| format!("cannot list {name}"))?;
        let mut names = Vec::new();
        for entry in top.chain(fs::read_dir(dir.join(TEMPLATE_FOLDER)).into_iter().flatten()) {
            names.push(entry?.path().strip_prefix(&dir)?.to_string_lossy().into_owned());
        }
        Ok(Self::Folder { dir, names })
    }

    pub(super) fn names(&self) -> &[String] {
        match self {
            Self::Folder { names, .. } => names,
            Self::Hub(repo) => repo.files(),
        }
    }

    pub(super) fn has(&self, file: &str) -> bool {
        self.names().iter().any(|name| name == file)
    }

    pub(super) fn fetch(&self, file: &str) -> Result<PathBuf> {
        match self {
            Self::Hub(repo) => repo.fetch(file),
            Self::Folder { dir, .. } => {
                ensure!(stays_inside(file), "{} names a file outside itself: `{file}`", dir.display());
                let path = dir.join(file);
                ensure!(path.is_file(), "{} is missing, or is not a file", path.display());
                // These files are copied into the export, so a link must not smuggle in a private file.
                if let Some(real) = leads_outside(&path, dir)? {
                    ensure!(
                        real.file_name() == path.file_name(),
                        "{} is a link to {}, outside the model's folder; if that is meant, copy the file in",
                        path.display(),
                        real.display()
                    );
                }
                Ok(path)
            }
        }
    }

    /// The index, if there is one, and the files that hold tensors.
    pub(super) fn fetch_weights(
        &self,
        name: &str,
        choices: &[&str],
    ) -> Result<(Option<PathBuf>, Vec<PathBuf>)> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let Some(file) = choices.iter().find(|file| self.has(file)) else {
            bail!(self.lacks(name, &format!("weights (none of {})", choices.join(", "))));
        };
        let path = self.fetch(file)?;
        if !file.ends_with(".index.json") {
            return Ok((None, vec![path]));
        }
        let shards: BTreeSet<String> = read_json::<Index>(&path)?.weight_map.into_values().collect();
        Ok((Some(path), shards.iter().map(|shard| self.fetch(shard)).collect::<Result<_>>()?))
    }

    /// Returns the error for a model that has no `what`.
    pub(super) fn lacks(&self, name: &str, what: &str) -> String {
        match self {
            Self::Hub(repo) if let Some(reason) = repo.why_offline() => {
                format!("the cached copy of {name} has no {what}: {reason}")
            }
            _ => format!("the model {name} has no {what}"),
        }
    }
}
