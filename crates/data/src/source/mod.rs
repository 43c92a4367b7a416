//! From the user's name for some data to the files of one split.

mod card;
mod layout;
mod run_files;
mod slice;
mod tree;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};

pub use self::run_files::ListRunFiles;
use self::run_files::RunFiles;
pub(crate) use self::slice::Slice;
use self::tree::Tree;
use crate::fields::Schema;
use crate::options::{DataFiles, DataOptions, SourceOptions, Split};
use crate::read::{DataFile, Format};

const HOLD_OUT: &str = "To evaluate on a share of the training rows, give --test_split_size";

/// One data set of a mixture, or the only one.
pub(crate) struct Source {
    pub name: String,
    pub schema: Schema,
    pub fraction: Option<f64>,
    /// One for each term of a split such as `train[:10%]+test`.
    pub parts: Vec<Part>,
}

pub(crate) struct Part {
    pub files: Vec<DataFile>,
    pub slice: Slice,
}

/// Finds, and downloads, the files that `split` is made from.
pub(crate) fn resolve(
    options: &DataOptions,
    split: Split,
    list_run_files: ListRunFiles,
    warnings: &mut Vec<String>,
) -> Result<Vec<Source>> {
    let single;
    let entries = match (&options.dataset_name, &options.datasets[..]) {
        (None, []) => bail!("no data is named; give --dataset_name a file, a folder or a Hub data set"),
        (Some(name), []) => {
            let (name, path) = (options.dataset_config.clone(), name.clone());
            single = [SourceOptions {
                path,
                name,
                split: Some(options.dataset_train_split.clone()),
                ..Default::default()
            }];
            &single[..]
        }
        (name, entries) => {
            if name.is_some() || options.dataset_config.is_some() {
                warnings.push(
                    "--dataset_name and --dataset_config are not used, since `datasets:` is given".into(),
                );
            }
            entries
        }
    };
    let fractions: Vec<f64> = entries.iter().filter_map(|entry| entry.fraction).collect();
    ensure!(
        fractions.is_empty()
            || fractions.len() == entries.len()
                && fractions.iter().all(|fraction| (0.0..f64::INFINITY).contains(fraction))
                && fractions.iter().sum::<f64>() > 0.0,
        "give `fraction` to every entry of `datasets:` or to none; none may be negative, and one must be positive"
    );

    let has_own_split = split == Split::Eval && options.test_split_size.is_none();
    let mut sources: Vec<Source> = Vec::new();
    let mut run_files = RunFiles::new(list_run_files);
    for entry in entries {
        let split = if has_own_split {
            &options.dataset_test_split
        } else {
            entry.split.as_deref().unwrap_or("train")
        };
        let parts = parts(entry, split, &mut run_files, warnings)
            .with_context(|| format!("the data set {}", entry.path))?;
        let mut name = name_of(entry);
        if sources.iter().any(|source| source.name == name) {
            name = format!("{name}#{}", sources.len() + 1);
        }
        let schema = Schema::new(&options.dataset_text_field, entry.columns.clone());
        sources.push(Source { name, schema, fraction: entry.fraction.filter(|_| !has_own_split), parts });
    }
    Ok(sources)
}

/// A Hub name, or the last part of a path: it goes into the keys of metrics and into the model card.
fn name_of(entry: &SourceOptions) -> String {
    let base = match &entry.data_files {
        Some(DataFiles::One(pattern)) if named_format(&entry.path).is_some() => pattern,
        _ => &entry.path,
    };
    let path = Path::new(base);
    let last = path.file_name().filter(|_| path.exists() || *base != entry.path);
    let base = last.map_or(base.into(), |last| last.to_string_lossy());
    entry.name.as_ref().map_or_else(|| base.to_string(), |config| format!("{base}:{config}"))
}

/// `datasets` takes the name of a format in place of a path, with the files in `data_files`.
fn named_format(path: &str) -> Option<Format> {
    ["json", "csv", "parquet", "text"].contains(&path).then(|| Format::of(path)).flatten()
}

fn parts(
    entry: &SourceOptions,
    expression: &str,
    run_files: &mut RunFiles,
    warnings: &mut Vec<String>,
) -> Result<Vec<Part>> {
    let terms = slice::parse(expression)?;
    let format = named_format(&entry.path).filter(|_| entry.data_files.is_some() || entry.data_dir.is_some());
    let path =
        Path::new(if format.is_some() { entry.data_dir.as_deref().unwrap_or(".") } else { &entry.path });
    let mut tree = None;
    let mut files = |split: &str| match (format, &entry.data_files) {
        (Some(format), Some(patterns)) => globbed(path, patterns, format, split, run_files),
        _ if path.is_file() => single_file(entry, split),
        _ => {
            let tree = match &mut tree {
                Some(tree) => tree,
                none => none.insert(Tree::open(path, run_files)?),
            };
            let data_dir = entry.data_dir.as_deref().filter(|_| format.is_none());
            let files = tree.split(entry, data_dir, format, split, warnings);
            if tree.not_entered.is_empty() {
                return files;
            }
            let remark = format!(
                "Links to folders outside the data set are not entered: {}",
                tree.not_entered.join(", ")
            );
            warnings.push(format!("{remark}."));
            files.context(remark)
        }
    };
    terms.into_iter().map(|(split, slice)| Ok(Part { files: files(split)?, slice })).collect()
}

fn single_file(entry: &SourceOptions, split: &str) -> Result<Vec<DataFile>> {
    ensure!(
        entry.name.is_none() && entry.data_dir.is_none() && entry.data_files.is_none(),
        "a single file has no configurations, `data_dir` or `data_files`"
    );
    ensure!(
        split == "train",
        "a single file is the split `train`, and there is no `{split}`. Name a folder that holds train.jsonl and \
         test.jsonl. {HOLD_OUT}"
    );
    let format =
        Format::of(&entry.path).with_context(|| format!("its name must end in {}", Format::EXTENSIONS))?;
    Ok(vec![DataFile { name: entry.path.clone(), path: entry.path.clone().into(), format }])
}

/// The user's own patterns, which may point anywhere.
fn globbed(
    folder: &Path,
    patterns: &DataFiles,
    format: Format,
    split: &str,
    run_files: &mut RunFiles,
) -> Result<Vec<DataFile>> {
    let mut files = Vec::new();
    for pattern in choose(&by_split(patterns)?, split)? {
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
        let before = files.len();
        for path in paths.into_iter().filter(|path| path.is_file()) {
            files.push(DataFile {
                name: path.strip_prefix(".").unwrap_or(&path).display().to_string(),
                path,
                format,
            });
        }
        ensure!(files.len() > before, "no file matches `{pattern}` of `data_files`");
    }
    Ok(files)
}

const MATCHING: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

/// Patterns, or file names, for each split.
type Splits = BTreeMap<String, Vec<String>>;

fn by_split(files: &DataFiles) -> Result<Splits> {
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

fn choose<'a>(splits: &'a Splits, split: &str) -> Result<&'a [String]> {
    splits.get(split).map(Vec::as_slice).with_context(|| {
        let names: Vec<&str> = splits.keys().map(String::as_str).collect();
        format!(
            "it has no split `{split}`, only: {}. Choose with --dataset_train_split or --dataset_test_split. {HOLD_OUT}",
            names.join(", ")
        )
    })
}
