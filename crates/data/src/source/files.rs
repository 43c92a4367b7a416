//! Fetches the selected files, and logs which were read and which were not.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::file_kind::{FileKind, data_among, file_name, looks_like_data};
use super::patterns::is_visible;
use super::split_names;
use super::tree::FileTree;
use crate::display::{abbreviate_names, count};
use crate::read::{DataFile, Format, ReadOptions, ZipMember};

/// The files of one source.
#[derive(Default)]
pub(super) struct SourceFiles {
    /// If this is `None`, the names are paths.
    pub tree: Option<FileTree>,
    /// The format of every file, whatever its name.
    pub format: Option<Format>,
    pub read_options: Arc<ReadOptions>,
    pub log: RefCell<FileLog>,
}

#[derive(Default)]
pub(super) struct FileLog {
    fetched: Vec<String>,
    /// Files that were seen and left out, though no tree lists them.
    pub skipped: Vec<String>,
}

impl SourceFiles {
    /// Returns the file `name`, downloaded if need be, or the data files in it if it is a zip archive. `chosen`
    /// holds all files of the split.
    pub(super) fn fetch<'a>(
        &self,
        name: &str,
        chosen: impl Iterator<Item = &'a str>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<DataFile>> {
        let (full_name, path) = match &self.tree {
            Some(tree) => (tree.full_name(name), tree.fetch(name)?),
            None => (name.to_owned(), PathBuf::from(name)),
        };
        self.log.borrow_mut().fetched.push(name.to_owned());
        let members = match FileKind::of(name) {
            FileKind::Zip => {
                let members = self.members(name, &path, warnings).with_context(|| full_name.clone())?;
                check_against_loose_files(members.iter().map(|(inner, _)| inner.as_str()), chosen)
                    .with_context(|| full_name.clone())?;
                members
            }
            _ => vec![(String::new(), None)],
        };
        let file = |(inner, member): (String, Option<ZipMember>)| {
            let name = if member.is_some() { format!("{full_name}/{inner}") } else { full_name.clone() };
            let kind = FileKind::of(&name);
            let format =
                self.format.or(kind.format()).with_context(|| format!("{name}: {}", kind.why_not_read()))?;
            Ok(DataFile { name, path: path.clone(), member, format, options: self.read_options.clone() })
        };
        members.into_iter().map(file).collect()
    }

    /// Lists an archive's data files in the order of `datasets`: a folder's files first, and then its folders.
    fn members(
        &self,
        name: &str,
        path: &Path,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<(String, Option<ZipMember>)>> {
        let mut members: HashMap<String, ZipMember> = ZipMember::all(path)?.into_iter().collect();
        let mut names: Vec<&str> = members.keys().map(String::as_str).collect();
        names.sort_by_cached_key(|name| {
            let (folder, file) = name.rsplit_once('/').unwrap_or(("", name));
            (Vec::from_iter(folder.split('/')), file)
        });
        let visible = names.iter().copied().filter(|name| is_visible(name.trim_start_matches("./")));
        let data = data_among(&Vec::from_iter(visible))?;
        ensure!(!data.is_empty(), "it holds no data file; their names end in {}", Format::EXTENSIONS);
        let splits = split_names::splits(&data);
        let named = Vec::from_iter(splits.keys().map(String::as_str)).join(", ");
        ensure!(
            splits.len() == 1,
            "an archive is read whole, but its files are named for several splits ({named}); unpack it"
        );
        ensure!(
            self.tree.is_none() || named == "train" || split_names::splits(&[name]).contains_key(&named),
            "its files are named for the split `{named}`, and the archive is not; rename it, or unpack it"
        );
        let data = split_names::check_all_placed(&data, &splits)
            .and_then(|()| split_names::one_format(&splits[&named], warnings))
            .map_err(|error| anyhow::anyhow!("{error}. Unpack it to choose among its files"))?;

        let chosen = data.into_iter().map(|inner| (inner.clone(), members.remove(&inner))).collect();
        let mut others: Vec<String> = members.keys().map(|inner| format!("{name}/{inner}")).collect();
        others.sort();
        self.log.borrow_mut().skipped.extend(others);
        Ok(chosen)
    }

    /// Returns notes on the files of `source`. `chosen` holds the files of the split.
    pub(super) fn notes(&self, source: &str, chosen: &HashSet<&str>) -> Vec<String> {
        let log = self.log.borrow();
        let read: Vec<&str> = log.fetched.iter().map(String::as_str).collect();
        let distinct: HashSet<&str> = read.iter().copied().collect();
        let mut notes = Vec::new();
        if matches!(read[..], [only] if Path::new(only).ends_with(source)) {
            notes.push(format!("Read {}.", read[0]));
        } else if !read.is_empty() {
            let repeats = if distinct.len() < read.len() { ", some more than once" } else { "" };
            notes.push(format!(
                "Read {} of {source}{repeats}: {}.",
                count(distinct.len(), "file"),
                abbreviate_names(&read)
            ));
        }
        if distinct.len() < chosen.len() {
            let files = count(chosen.len() - distinct.len(), "file");
            notes.push(format!("Not fetched, since the run ends before them: {files} of {source}."));
        }
        let listed = self.tree.iter().flat_map(FileTree::names).chain(&log.skipped);
        let (data, others): (Vec<&str>, Vec<&str>) = listed
            .map(String::as_str)
            .filter(|name| !chosen.contains(name))
            .partition(|name| looks_like_data(name) && is_visible(name));
        for (names, why) in [(data, "outside this split"), (others, "not data")] {
            if !names.is_empty() {
                notes.push(format!(
                    "Not read, as {why}: {} ({}).",
                    count(names.len(), "file"),
                    abbreviate_names(&names)
                ));
            }
        }
        notes
    }
}

/// Refuses an archive whose `members` also lie unpacked among the `chosen` files, or differ from them in
/// format.
fn check_against_loose_files<'a, 'b>(
    members: impl Iterator<Item = &'a str>,
    chosen: impl Iterator<Item = &'b str>,
) -> Result<()> {
    const REMEDY: &str = "Choose between the archive and the other files with --data_files PATTERN...";
    let loose: HashMap<&str, Format> =
        chosen.filter_map(|name| Some((file_name(name), FileKind::of(name).format()?))).collect();
    for member in members {
        ensure!(
            !loose.contains_key(file_name(member)),
            "its {member} also lies unpacked beside it. {REMEDY}"
        );
        ensure!(
            loose.is_empty() || loose.values().any(|&format| Some(format) == FileKind::of(member).format()),
            "its {member} differs in format from the files beside it. {REMEDY}"
        );
    }
    Ok(())
}
