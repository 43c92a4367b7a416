//! Resolves the name of a data set to the files of one split.

mod card;
mod file_kind;
mod files;
mod folder;
mod patterns;
mod request;
mod run_files;
mod save_to_disk;
mod slice;
mod split_names;
mod tree;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::Pattern;

pub(crate) use self::file_kind::format_of;
use self::file_kind::{file_name, is_side_file};
use self::files::SourceFiles;
use self::folder::{Folder, mention_links};
use self::patterns::{MATCHING, by_split, has_wildcard};
use self::request::SourceRequest;
pub use self::run_files::ListRunFiles;
use self::run_files::RunFiles;
pub(crate) use self::slice::Slice;
use self::tree::FileTree;
use crate::options::{DataOptions, Split};
use crate::read::DataFile;
use crate::rows::Schema;

/// Patterns, or file names, for each split.
type Splits = BTreeMap<String, Vec<String>>;

/// One data set of a mixture, or the only one.
pub(crate) struct Source {
    pub name: String,
    pub schema: Schema,
    pub fraction: Option<f64>,
    /// There is one part for each term of a split such as `train[:10%]+test`.
    pub parts: Vec<Part>,
    files: SourceFiles,
}

pub(crate) struct Part {
    /// The part's file names in the order of their rows, for [`Source::fetch`].
    pub names: Vec<String>,
    pub slice: Slice,
    /// The number of rows before slicing, if the card gives it.
    pub declared_rows: Option<usize>,
}

impl Source {
    /// Downloads the file if need be. A zip archive gives the data files in it.
    pub(crate) fn fetch(&self, name: &str, warnings: &mut Vec<String>) -> Result<Vec<DataFile>> {
        self.files.fetch(name, self.chosen(), warnings).with_context(|| format!("the data set {}", self.name))
    }

    /// Call this once the files are fetched, so that a job without the Hub finds this revision.
    pub(crate) fn remember_revision(&self) {
        self.files.tree.iter().for_each(FileTree::remember_revision);
    }

    /// Returns notes that name the files fetched so far, and count the others.
    pub(crate) fn notes(&self) -> Vec<String> {
        self.files.notes(&self.name, &self.chosen().collect())
    }

    /// The files of all its parts.
    fn chosen(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().flat_map(|part| &part.names).map(String::as_str)
    }
}

/// Chooses the files that `split` is made from, and fetches none of them.
pub(crate) fn resolve(
    options: &DataOptions,
    split: Split,
    list_run_files: ListRunFiles,
    warnings: &mut Vec<String>,
) -> Result<Vec<Source>> {
    let mut sources: Vec<Source> = Vec::new();
    let mut run_files = RunFiles::new(list_run_files);
    for request in SourceRequest::all(options, split, warnings)? {
        let entry = &request.entry;
        let (parts, files) = parts(&request, &mut run_files, warnings)
            .with_context(|| format!("the data set {}", entry.path))?;
        let mut name = request.name();
        if sources.iter().any(|source| source.name == name) {
            name = format!("{name}#{}", sources.len() + 1);
        }
        let schema =
            Schema::new(options, entry.columns.clone().or_else(|| files.read_options.columns.clone()))?;
        sources.push(Source { name, schema, fraction: entry.fraction, parts, files });
    }
    Ok(sources)
}

fn parts(
    request: &SourceRequest,
    run_files: &mut RunFiles,
    warnings: &mut Vec<String>,
) -> Result<(Vec<Part>, SourceFiles)> {
    let (entry, format) = (&request.entry, request.format());
    let terms = slice::parse(entry.split.as_deref().unwrap_or("train"))?;
    let path =
        Path::new(if format.is_some() { entry.data_dir.as_deref().unwrap_or(".") } else { &entry.path });
    let (mut parts, mut files) = (Vec::new(), SourceFiles { format, ..SourceFiles::default() });
    if let (Some(_), Some(patterns)) = (format, &entry.data_files) {
        let splits = by_split(patterns)?;
        for (split, slice) in terms {
            let skipped = &mut files.log.get_mut().skipped;
            let names =
                globbed(path, request.choose(&splits, split)?.1, request.eval_path, run_files, skipped)?;
            parts.push(Part { names, slice, declared_rows: None });
        }
    } else if path.is_file() {
        for (split, slice) in terms {
            request.check_single_file(split)?;
            parts.push(Part { names: vec![path.display().to_string()], slice, declared_rows: None });
        }
    } else {
        let (folder, read_options) = Folder::open(path, request, run_files)?;
        let part = |(split, slice)| {
            let (split, names) = folder.files(split, warnings)?;
            Ok(Part { names, slice, declared_rows: folder.declared_rows.get(&split).copied() })
        };
        let found = terms.into_iter().map(part).collect();
        parts = mention_links(&folder.tree, found, warnings)?;
        (files.tree, files.read_options) = (Some(folder.tree), read_options.into());
    }
    Ok((parts, files))
}

/// Expands the user's own patterns, which may point outside `folder`.
fn globbed(
    folder: &Path,
    patterns: &[String],
    eval_path: Option<&Path>,
    run_files: &mut RunFiles,
    skipped: &mut Vec<String>,
) -> Result<Vec<String>> {
    let (mut names, eval_data) = (Vec::new(), eval_path.and_then(|path| path.canonicalize().ok()));
    for pattern in patterns {
        let literal = folder.join(pattern);
        let paths: Vec<PathBuf> = if literal.is_file() {
            vec![literal]
        } else {
            let pattern = Path::new(&Pattern::escape(&folder.to_string_lossy())).join(pattern);
            let mut paths: Vec<PathBuf> =
                glob::glob_with(&pattern.to_string_lossy(), MATCHING)?.collect::<Result<_, _>>()?;
            paths.retain(|path| !run_files.holds(path, usize::MAX));
            paths
        };
        let before = names.len();
        for path in paths.into_iter().filter(|path| path.is_file()) {
            let name = path.strip_prefix(".").unwrap_or(&path).display().to_string();
            let describes_data = is_side_file(&name) || file_name(&name) == "README.md";
            let is_eval_data = eval_data
                .as_ref()
                .is_some_and(|eval_data| path.canonicalize().is_ok_and(|path| path.starts_with(eval_data)));
            if describes_data && has_wildcard(file_name(pattern)) || is_eval_data && has_wildcard(pattern) {
                skipped.push(name);
            } else {
                names.push(name);
            }
        }
        ensure!(names.len() > before, "no file matches `{pattern}` of `data_files`");
    }
    Ok(names)
}
