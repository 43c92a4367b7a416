//! Chooses the files of a split in a folder or a Hub repository.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::card::{Card, CardConfig};
use super::file_kind::{FileKind, data_among, file_name};
use super::patterns::{by_split, has_wildcard, hidden_parts, is_visible, join, matching};
use super::tree::FileTree;
use super::{RunFiles, SourceRequest, Splits, save_to_disk, split_names};
use crate::read::{Compression, Format, ReadOptions};

pub(super) struct Folder<'a> {
    request: &'a SourceRequest<'a>,
    pub(super) tree: FileTree,
    /// Where patterns start, and where names are searched for splits.
    data_dir: String,
    rule: SplitRule,
    /// The file or folder inside this one that is the evaluation data.
    eval_data: Option<PathBuf>,
    /// The number of rows that the card gives for each split.
    pub(super) declared_rows: BTreeMap<String, usize>,
}

/// The rule that assigns files to splits.
enum SplitRule {
    UserPatterns(Splits),
    CardPatterns(Splits),
    Saved(Splits),
    Names,
}

impl<'a> Folder<'a> {
    pub(super) fn open(
        root: &Path,
        request: &'a SourceRequest,
        run_files: &mut RunFiles,
    ) -> Result<(Self, ReadOptions)> {
        let (entry, mut tree) = (&request.entry, FileTree::open(root, run_files)?);
        let card = Card::read(&tree)?;
        let name = entry.name.as_deref().or(request.preferred_config.filter(|name| card.declares(name)));
        // Beside the name of a format, `data_dir` is the root itself.
        let data_dir = entry.data_dir.as_deref().filter(|_| request.format().is_none());
        let is_narrowed = entry.data_files.is_some() || data_dir.is_some();
        let needs_default = !is_narrowed && request.training_patterns.is_empty();
        let mut config = card.config(name, needs_default)?;
        if is_narrowed {
            let splits = config.splits.filter(|_| name.is_some());
            config = CardConfig { splits, read_options: config.read_options, ..CardConfig::default() };
        }
        let data_dir = join("", data_dir.or(config.data_dir.as_deref()).unwrap_or_default());

        let rule = if let Some(patterns) = &entry.data_files {
            SplitRule::UserPatterns(by_split(patterns)?)
        } else if let Some(splits) = config.splits {
            SplitRule::CardPatterns(splits)
        } else if let Some(splits) = save_to_disk::splits(&tree, &data_dir)? {
            SplitRule::Saved(splits)
        } else {
            if let Some(script) =
                tree.loading_script().filter(|_| needs_default && request.format().is_none())
            {
                bail!(
                    "its loading script, {script}, says what the data is, and is never run. If the rows are in its \
                     files as they are: {}",
                    request.selection_hint
                );
            }
            SplitRule::Names
        };
        let names_hidden_part = |path: &String| hidden_parts(&join(&data_dir, path)).0 > 0;
        let is_hidden = match &rule {
            SplitRule::UserPatterns(splits) | SplitRule::CardPatterns(splits) => {
                splits.values().flatten().any(names_hidden_part)
            }
            _ => names_hidden_part(&String::new()),
        };
        if is_hidden {
            tree.enter_hidden_folders(run_files)?;
        }
        let eval_data = request.eval_path.and_then(|path| inside(path, root));
        Ok((
            Self { request, tree, data_dir, rule, eval_data, declared_rows: config.rows },
            config.read_options,
        ))
    }

    /// Returns the name under which `split` was found, and its files in the order of their rows.
    pub(super) fn files(&self, split: &str, warnings: &mut Vec<String>) -> Result<(String, Vec<String>)> {
        let mut taken = HashSet::new();
        for pattern in self.request.training_patterns {
            taken.extend(matching(self.tree.names(), &join("", pattern))?);
        }
        let (split, files) = match &self.rule {
            SplitRule::Names => return self.by_names(split, &taken, warnings),
            SplitRule::Saved(splits) => {
                self.request.choose(splits, split).map(|(split, files)| (split, files.to_vec()))?
            }
            SplitRule::UserPatterns(splits) | SplitRule::CardPatterns(splits) => {
                let (split, patterns) = self.request.choose(splits, split)?;
                (split, self.by_patterns(patterns)?)
            }
        };
        if let Some(name) = files.iter().find(|name| taken.contains(name.as_str())) {
            bail!(
                "{name} is in the split `{split}`, and --data_files has it trained on; narrow the patterns"
            );
        }
        Ok((split.to_owned(), files))
    }

    fn is_eval_data(&self, name: &str) -> bool {
        let names = [name, Compression::split(name).0];
        self.eval_data
            .as_ref()
            .is_some_and(|eval_data| names.iter().any(|name| Path::new(name).starts_with(eval_data)))
    }

    fn by_patterns(&self, patterns: &[String]) -> Result<Vec<String>> {
        let no_match = |pattern: &str| {
            anyhow!(
                "no data file matches `{pattern}`, which starts at the data set's folder; their names end in {}",
                Format::EXTENSIONS
            )
        };
        let mut files = Vec::new();
        for pattern in patterns {
            let mut found = matching(self.tree.names(), &join(&self.data_dir, pattern))?;
            found.retain(|name| !(has_wildcard(pattern) && self.is_eval_data(name)));
            if has_wildcard(file_name(pattern)) {
                found = data_among(&found)?;
            }
            // `datasets` lets some of a card's patterns match nothing.
            if found.is_empty() && !(has_wildcard(pattern) && matches!(self.rule, SplitRule::CardPatterns(_)))
            {
                return Err(no_match(pattern));
            }
            files.extend(found.into_iter().map(str::to_owned));
        }
        ensure!(!files.is_empty(), no_match(&patterns.join("`, `")));
        // Nothing is downloaded before the refusal.
        for name in &files {
            let kind = FileKind::of(name);
            ensure!(kind.format().is_some() || kind == FileKind::Zip, "{name}: {}", kind.why_not_read());
        }
        Ok(files)
    }

    fn by_names(
        &self,
        split: &str,
        taken: &HashSet<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<(String, Vec<String>)> {
        let prefix = if self.data_dir.is_empty() { String::new() } else { format!("{}/", self.data_dir) };
        let is_wanted = |name: &&str| {
            let kind = FileKind::of(name);
            is_visible(name)
                && self
                    .request
                    .format()
                    .is_none_or(|format| kind.format() == Some(format) || kind == FileKind::Zip)
        };
        let stale = save_to_disk::stale_shards(&self.tree)?;
        let is_free = |name: &&String| {
            !taken.contains(name.as_str()) && !self.is_eval_data(name) && !stale.contains(name)
        };
        let free = self.tree.names().iter().filter(is_free);
        let names: Vec<&str> = free.filter_map(|name| name.strip_prefix(&prefix)).filter(is_wanted).collect();
        let with_remedy = |error: anyhow::Error| anyhow!("{error}. {}", self.request.selection_hint);

        let names = data_among(&names).map_err(with_remedy)?;
        let mut splits = split_names::splits(&names);
        if taken.is_empty() {
            ensure!(!names.is_empty(), "it holds no data file; their names end in {}", Format::EXTENSIONS);
            split_names::check_all_placed(&names, &splits).map_err(with_remedy)?;
        } else {
            // The patterns have said which files are `train`, and have left out the rest on purpose.
            splits.insert("train".into(), Vec::new());
        }
        let (split, _) = self.request.choose(&splits, split)?;
        let files = split_names::files(&splits, split, warnings).map_err(with_remedy)?;
        Ok((split.to_owned(), files.iter().map(|name| format!("{prefix}{name}")).collect()))
    }
}

/// Returns `path` relative to `folder`, if it lies below it.
fn inside(path: &Path, folder: &Path) -> Option<PathBuf> {
    let (path, folder) = (path.canonicalize().ok()?, folder.canonicalize().ok()?);
    path.strip_prefix(&folder).ok().filter(|_| path != folder).map(Path::to_owned)
}

/// Adds a warning, and context to any error, if the tree has links that were not followed.
pub(super) fn mention_links<T>(tree: &FileTree, outcome: Result<T>, warnings: &mut Vec<String>) -> Result<T> {
    if tree.skipped_links.is_empty() {
        return outcome;
    }
    let warning =
        format!("Links to folders outside the data set are not entered: {}", tree.skipped_links.join(", "));
    warnings.push(format!("{warning}."));
    outcome.context(warning)
}
