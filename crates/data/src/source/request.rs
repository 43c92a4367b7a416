//! The data sets that the options name for one split, each with the options that select its files.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::{Splits, slice};
use crate::options::{DataFiles, DataOptions, SourceOptions, Split};
use crate::read::Format;

const EVALUATION: &str = "To evaluate on other data, give --eval_dataset_name; on a share of the training rows, \
    --test_split_size";

pub(super) struct SourceRequest<'a> {
    /// Its `split` is the one to read.
    pub entry: SourceOptions,
    /// The configuration to take if the card has one of this name.
    pub preferred_config: Option<&'a str>,
    /// `--data_files`, while the evaluation split is sought among the other files.
    pub training_patterns: &'a [String],
    /// The path of `--eval_dataset_name`. It is not trained on, even if it lies in the training data's folder.
    pub eval_path: Option<&'a Path>,
    /// Whether the data set is `--eval_dataset_name`, in which the split `test` also means the only one.
    is_for_evaluation: bool,
    /// The advice to give when the file names do not determine the split.
    pub selection_hint: &'static str,
}

impl<'a> SourceRequest<'a> {
    pub(super) fn all(
        options: &'a DataOptions,
        split: Split,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Self>> {
        check(options)?;
        let has_own_split =
            split == Split::Eval && options.test_split_size.is_none() && !options.evaluates_train_split;
        let request = |mut entry: SourceOptions, selection_hint| {
            if has_own_split {
                (entry.split, entry.fraction) = (Some(options.dataset_test_split.clone()), None);
            }
            Self {
                entry,
                preferred_config: None,
                training_patterns: &[],
                eval_path: options.eval_dataset_name.as_deref().map(Path::new),
                is_for_evaluation: false,
                selection_hint,
            }
        };
        if let Some(path) = options.eval_dataset_name.clone().filter(|_| has_own_split) {
            let entry = SourceOptions { path, ..Default::default() };
            let request =
                request(entry, "Give --eval_dataset_name the file itself, or a folder of these files alone");
            let preferred_config = options.dataset_config.as_deref();
            return Ok(vec![Self { preferred_config, is_for_evaluation: true, ..request }]);
        }
        match (&options.dataset_name, &options.datasets[..]) {
            (None, []) => bail!("no data is named; give --dataset_name a file, a folder or a Hub data set"),
            (Some(path), []) => {
                // The patterns make up the split `train`, which evaluation may take a slice of.
                let is_train =
                    slice::parse(&options.dataset_test_split)?.iter().all(|(split, _)| *split == "train");
                let seeks_others = has_own_split && !is_train && Format::named(path).is_none();
                let entry = SourceOptions {
                    path: path.clone(),
                    name: dataset_config(options, path.as_ref(), split, warnings),
                    split: Some(options.dataset_train_split.clone()),
                    data_files: options.data_files.clone().filter(|_| !seeks_others).map(DataFiles::Many),
                    ..Default::default()
                };
                let request = request(entry, "Choose the files to train on with --data_files PATTERN...");
                let training_patterns =
                    options.data_files.as_deref().filter(|_| seeks_others).unwrap_or_default();
                Ok(vec![Self { training_patterns, ..request }])
            }
            (name, entries) => {
                if name.is_some() || options.dataset_config.is_some() {
                    warnings.push(
                        "--dataset_name and --dataset_config are not used, since `datasets:` is given".into(),
                    );
                }
                let selection_hint = "Choose the files with `data_files` in its entry of `datasets:`";
                Ok(entries.iter().map(|entry| request(entry.clone(), selection_hint)).collect())
            }
        }
    }

    /// The format that stands in place of a path.
    pub(super) fn format(&self) -> Option<Format> {
        let entry = &self.entry;
        Format::named(&entry.path).filter(|_| entry.data_files.is_some() || entry.data_dir.is_some())
    }

    /// Returns the Hub name, or the last part of the path. It goes into metric keys and into the model card.
    pub(super) fn name(&self) -> String {
        let entry = &self.entry;
        let base = match &entry.data_files {
            Some(DataFiles::One(pattern)) if self.format().is_some() => pattern,
            _ => &entry.path,
        };
        let path = Path::new(base);
        let last = path.file_name().filter(|_| path.exists() || *base != entry.path);
        let base = last.map_or(base.into(), |last| last.to_string_lossy());
        entry.name.as_ref().map_or_else(|| base.to_string(), |config| format!("{base}:{config}"))
    }

    /// The name and the content of the split that `split` stands for.
    pub(super) fn choose<'s>(&self, splits: &'s Splits, split: &str) -> Result<(&'s str, &'s [String])> {
        let only = splits.first_key_value().filter(|_| splits.len() == 1 && self.means_only_split(split));
        let (split, content) = splits.get_key_value(split).or(only).with_context(|| {
            let names = Vec::from_iter(splits.keys().map(String::as_str)).join(", ");
            let advice = match self.is_for_evaluation {
                true => "--dataset_test_split".into(),
                false => format!("--dataset_train_split or --dataset_test_split. {EVALUATION}"),
            };
            format!("it has no split `{split}`, only: {names}. Choose with {advice}")
        })?;
        Ok((split, content))
    }

    pub(super) fn check_single_file(&self, split: &str) -> Result<()> {
        let entry = &self.entry;
        ensure!(
            entry.name.is_none() && entry.data_dir.is_none() && entry.data_files.is_none(),
            "a single file has no configurations, `data_dir` or `data_files`; for those, name a folder"
        );
        let advice = if self.is_for_evaluation { "Leave out --dataset_test_split" } else { EVALUATION };
        ensure!(
            split == "train" || self.means_only_split(split),
            "a single file is the split `train`, and there is no `{split}`. {advice}"
        );
        Ok(())
    }

    fn means_only_split(&self, split: &str) -> bool {
        self.is_for_evaluation && split == "test"
    }
}

/// A command keeps its `--dataset_config` when files of the user's own take the place of a Hub data set. It is left
/// out only if it cannot have been meant to choose among those files.
fn dataset_config(
    options: &DataOptions,
    path: &Path,
    split: Split,
    warnings: &mut Vec<String>,
) -> Option<String> {
    let config = options.dataset_config.clone()?;
    let may_be_meant = |entry: std::fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        entry.path().is_dir()
            || name.contains(&config)
            || ["README.md", ".huggingface.yaml"].contains(&name.as_str())
    };
    let is_plain =
        path.is_file() || path.read_dir().is_ok_and(|entries| !entries.flatten().any(may_be_meant));
    if !is_plain {
        return Some(config);
    }
    if split == Split::Train && config != "default" {
        warnings.push(format!(
            "--dataset_config {config} is not used, since {} has no configurations",
            path.display()
        ));
    }
    None
}

fn check(options: &DataOptions) -> Result<()> {
    ensure!(
        options.eval_dataset_name.is_none() || options.test_split_size.is_none(),
        "--eval_dataset_name and --test_split_size each say what is evaluated; leave one out"
    );
    ensure!(
        options.data_files.is_none() || options.datasets.is_empty(),
        "--data_files chooses files in --dataset_name; in a mixture, give `data_files` to an entry of `datasets:`"
    );
    let fractions: Vec<f64> = options.datasets.iter().filter_map(|entry| entry.fraction).collect();
    ensure!(
        fractions.is_empty()
            || fractions.len() == options.datasets.len()
                && fractions.iter().all(|fraction| (0.0..f64::INFINITY).contains(fraction))
                && fractions.iter().sum::<f64>() > 0.0,
        "give `fraction` to every entry of `datasets:` or to none; none may be negative, and one must be positive"
    );
    Ok(())
}
