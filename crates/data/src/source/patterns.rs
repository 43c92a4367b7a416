//! File patterns, as `datasets` matches them against the names in a folder.

use anyhow::{Context, Result, bail};
use glob::{MatchOptions, Pattern};

use super::Splits;
use crate::options::DataFiles;

pub(super) const MATCHING: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

pub(super) fn by_split(files: &DataFiles) -> Result<Splits> {
    let patterns = |files: &DataFiles| match files {
        DataFiles::One(pattern) => Ok(vec![pattern.clone()]),
        DataFiles::Many(patterns) => Ok(patterns.clone()),
        DataFiles::BySplit(_) => bail!("a split in `data_files` takes a pattern or a list of them"),
    };
    match files {
        DataFiles::BySplit(splits) => {
            splits.iter().map(|(split, files)| Ok((split.clone(), patterns(files)?))).collect()
        }
        files => Ok([("train".into(), patterns(files)?)].into()),
    }
}

/// Joins `path` to `folder`, and resolves `.` and `..` as far as they stay inside.
pub(super) fn join(folder: &str, path: &str) -> String {
    let mut parts = Vec::new();
    for part in folder.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." if parts.last().is_some_and(|last| *last != "..") => _ = parts.pop(),
            part => parts.push(part),
        }
    }
    parts.join("/")
}

pub(super) fn has_wildcard(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

/// Counts the parts of a path that start with a dot, and the folders that start with two underscores.
pub(super) fn hidden_parts(path: &str) -> (usize, usize) {
    let folder = path.rsplit_once('/').map_or("", |(folder, _)| folder);
    let count = |path: &str, start| path.split('/').filter(|part| part.starts_with(start)).count();
    (count(path, "."), count(folder, "__"))
}

pub(super) fn is_visible(path: &str) -> bool {
    hidden_parts(path) == (0, 0)
}

/// The names that `text` matches. Only a pattern that spells out a hidden part finds it.
pub(super) fn matching<'a>(names: &'a [String], text: &str) -> Result<Vec<&'a str>> {
    if let Ok(index) = names.binary_search_by(|name| name.as_str().cmp(text)) {
        return Ok(vec![&names[index]]);
    }
    let pattern = Pattern::new(text).with_context(|| format!("the file pattern `{text}`"))?;
    let is_match =
        |name: &&str| pattern.matches_with(name, MATCHING) && hidden_parts(name) == hidden_parts(text);
    Ok(names.iter().map(String::as_str).filter(is_match).collect())
}
