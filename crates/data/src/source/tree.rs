//! The files of a folder or of a Hub repository. A card's patterns are matched against this list, and so cannot
//! name a file outside it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::Pattern;
use hub::DatasetRepo;
use walkdir::WalkDir;

use super::{MATCHING, RunFiles, by_split, card, choose, layout};
use crate::options::SourceOptions;
use crate::read::{DataFile, Format};

pub(super) struct Tree {
    root: PathBuf,
    repo: Option<DatasetRepo>,
    /// Sorted, with `/` between folders.
    names: Vec<String>,
    /// Links to folders elsewhere.
    pub(super) not_entered: Vec<String>,
}

impl Tree {
    pub(super) fn open(root: &Path, run_files: &mut RunFiles) -> Result<Self> {
        if !root.is_dir() {
            let name = root.to_string_lossy();
            let is_local =
                name.starts_with(['/', '.', '~']) || name.contains('.') && Format::of(&name).is_some();
            ensure!(!is_local, "there is no such file or folder");
            let repo = DatasetRepo::open(&name, None)?;
            return Ok(Self {
                root: root.into(),
                names: repo.files().to_vec(),
                repo: Some(repo),
                not_entered: Vec::new(),
            });
        }
        let (mut names, mut not_entered) = (Vec::new(), Vec::new());
        let may_be_data = |entry: &walkdir::DirEntry| {
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            !is_hidden && !run_files.holds(entry.path(), entry.depth())
        };
        let mut walk =
            WalkDir::new(root).min_depth(1).follow_links(true).into_iter().filter_entry(may_be_data);
        while let Some(entry) = walk.next().transpose()? {
            let name = entry.path().strip_prefix(root)?.to_string_lossy().into_owned();
            if entry.file_type().is_file() {
                names.push(name);
            } else if entry.file_type().is_dir()
                && entry.path_is_symlink()
                && hub::leads_outside(entry.path(), root)?.is_some()
            {
                walk.skip_current_dir();
                not_entered.push(name);
            }
        }
        names.sort();
        Ok(Self { root: root.into(), repo: None, names, not_entered })
    }

    fn fetch(&self, name: &str) -> Result<PathBuf> {
        if let Some(repo) = &self.repo {
            return repo.fetch(name);
        }
        let path = self.root.join(name);
        // The folder may be a stranger's, whose link would have a private file trained into the model.
        if let Some(target) = hub::leads_outside(&path, &self.root)? {
            bail!(
                "{name} is a link to {}, outside the data set's folder; if that is meant, copy the file in, or give \
                 --dataset_name the file itself",
                target.display()
            );
        }
        Ok(path)
    }

    pub(super) fn split(
        &self,
        entry: &SourceOptions,
        data_dir: Option<&str>,
        format: Option<Format>,
        split: &str,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<DataFile>> {
        let card =
            self.names.iter().find(|name| *name == "README.md").map(|name| self.fetch(name)).transpose()?;
        let config = card::config(
            card.as_deref(),
            entry.name.as_deref(),
            entry.data_files.is_none() && data_dir.is_none(),
        )?;
        let data_dir = data_dir.or(config.data_dir.as_deref()).unwrap_or_default();
        let prefix = match data_dir.trim_start_matches("./").trim_end_matches('/') {
            "" | "." => String::new(),
            folder => format!("{folder}/"),
        };
        let is_data =
            |name: &&str| Format::of(name).is_some_and(|found| format.is_none_or(|format| found == format));
        let names: Vec<&str> =
            self.names.iter().filter_map(|name| name.strip_prefix(&prefix)).filter(is_data).collect();
        ensure!(
            !names.iter().any(|name| name.rsplit('/').next() == Some("state.json"))
                || !self.names.iter().any(|name| name.ends_with(".arrow")),
            "it was written by `save_to_disk`, as Arrow; write each split with `to_parquet` instead"
        );
        ensure!(!names.is_empty(), "it holds no data file; their names end in {}", Format::EXTENSIONS);

        let chosen = match entry.data_files.as_ref().map(by_split).transpose()?.or(config.splits) {
            Some(splits) => matching(&names, choose(&splits, split)?)?,
            None => layout::one_format(choose(&layout::splits(&names), split)?, warnings),
        };
        let file = |name: String| {
            let format = Format::of(&name).context("a chosen file has no known format")?;
            let name = format!("{prefix}{name}");
            Ok(DataFile {
                path: self.fetch(&name)?,
                name: self.root.join(name).display().to_string(),
                format,
            })
        };
        chosen.into_iter().map(file).collect()
    }
}

fn matching(names: &[&str], patterns: &[String]) -> Result<Vec<String>> {
    let mut chosen: Vec<String> = Vec::new();
    for text in patterns {
        let text = text.trim_start_matches("./");
        let pattern = Pattern::new(text).with_context(|| format!("the file pattern `{text}`"))?;
        let before = chosen.len();
        let found = names.iter().filter(|&&name| name == text || pattern.matches_with(name, MATCHING));
        chosen.extend(found.map(|&name| name.to_owned()));
        ensure!(
            chosen.len() > before,
            "no data file matches `{text}`; their names end in {}",
            Format::EXTENSIONS
        );
    }
    Ok(chosen)
}
