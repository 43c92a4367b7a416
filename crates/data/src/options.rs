//! The data options. Fields have the names and the defaults of TRL's flags.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// Where rows come from and how they become tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DataOptions {
    pub row_kind: RowKind,
    /// A file, a folder or a Hub data set.
    pub dataset_name: Option<String>,
    pub dataset_config: Option<String>,
    /// Patterns that choose the training files inside `dataset_name`.
    pub data_files: Option<Vec<String>>,
    /// Evaluation data of its own: a file, a folder or a Hub data set.
    pub eval_dataset_name: Option<String>,
    pub dataset_streaming: bool,
    /// Under `dataset_streaming`, the number of training rows, after packing, that `--max_steps` will take.
    pub rows_needed: Option<usize>,
    pub dataset_train_split: String,
    pub dataset_test_split: String,
    /// A mixture, in place of `dataset_name`.
    pub datasets: Vec<SourceOptions>,
    /// The share of the rows (below 1) or their number (1 or more) that is held out for evaluation.
    pub test_split_size: Option<f64>,
    /// Whether the evaluation split is the training data itself.
    pub evaluates_train_split: bool,
    /// Whether to keep [where each row came from](crate::Prepared::places). The rows must not be packed or shuffled.
    pub records_places: bool,
    pub dataset_text_field: String,
    /// Jinja over a row's fields, which makes the user's turn.
    pub prompt_template: Option<String>,
    /// Jinja over a row's fields, which makes the reply.
    pub completion_template: Option<String>,
    /// Whether to train chats of which the chat template leaves something out.
    pub allow_lost_content: bool,
    /// `None` turns truncation off.
    pub max_length: Option<usize>,
    /// Of a preference row's prompt, only the last so many tokens are kept.
    pub max_prompt_length: Option<usize>,
    /// Of each of its answers, only the first so many tokens are kept.
    pub max_completion_length: Option<usize>,
    /// For KTO's KL term, the rows of a step. Each row then gets a second document: see [`RowKind::Unpaired`].
    pub kl_batch_size: Option<usize>,
    pub truncation_mode: Truncation,
    pub packing: bool,
    pub packing_strategy: Packing,
    /// `None` follows `packing`.
    pub eval_packing: Option<bool>,
    /// `None` means on for rows that have a prompt and a completion.
    pub completion_only_loss: Option<bool>,
    pub assistant_only_loss: bool,
    /// The text of a template, in place of `chat_template_path`.
    pub chat_template: Option<String>,
    /// A Jinja file, or a model whose template is borrowed.
    pub chat_template_path: Option<String>,
    /// What [`add_tokens`](crate::add_tokens) loaded from `chat_template_path`. If this is `None`, it is loaded again.
    #[serde(skip)]
    pub template_override: Option<TemplateOverride>,
    /// The time that the template printed when the run began. `None` for a new run.
    pub template_time: Option<crate::TemplateTime>,
    pub eos_token: Option<String>,
    /// Nothing is padded, but a chat template may print it.
    pub pad_token: Option<String>,
    /// Special tokens that are added to the vocabulary.
    pub additional_special_tokens: Vec<String>,
    /// Whether the rows are shuffled before packing and again after it.
    pub shuffle_dataset: bool,
    /// The run's `--seed`, for `shuffle_dataset`, `test_split_size` and the order of KTO's rows.
    pub seed: u64,
    /// Threads that tokenize; `None` uses every core.
    pub dataset_num_proc: Option<usize>,
    /// Where tokenized data is kept; `None` means `$SHARDTUNE_CACHE`, or else the user's cache folder.
    pub cache_dir: Option<PathBuf>,
}

impl DataOptions {
    /// Refuses options that are invalid whatever the data is.
    pub fn check(&self) -> Result<()> {
        ensure!(self.max_length.is_none_or(|length| length >= 2), "--max_length must be at least 2, or None");
        ensure!(self.max_prompt_length != Some(0), "--max_prompt_length must be at least 1, or None");
        ensure!(self.max_completion_length != Some(0), "--max_completion_length must be at least 1, or None");
        ensure!(self.kl_batch_size != Some(0), "a step must have at least one row");
        ensure!(
            self.max_length.is_some() || !(self.packing || self.eval_packing == Some(true)),
            "--packing fills rows of --max_length, which cannot be None"
        );
        ensure!(
            self.test_split_size.is_none_or(|size| size > 0.0 && (size < 1.0 || size.fract() == 0.0)),
            "--test_split_size must be a share between 0 and 1, or a number of rows"
        );
        ensure!(
            self.prompt_template.is_some() == self.completion_template.is_some(),
            "--prompt_template and --completion_template make a user's turn and its reply; give both"
        );
        ensure!(
            self.prompt_template.is_none() || self.dataset_text_field == "text",
            "--prompt_template and --dataset_text_field each say what a row trains; leave one out"
        );
        Ok(())
    }
}

impl Default for DataOptions {
    fn default() -> Self {
        Self {
            row_kind: RowKind::Supervised,
            dataset_name: None,
            dataset_config: None,
            data_files: None,
            eval_dataset_name: None,
            dataset_streaming: false,
            rows_needed: None,
            dataset_train_split: "train".into(),
            dataset_test_split: "test".into(),
            datasets: Vec::new(),
            test_split_size: None,
            evaluates_train_split: false,
            records_places: false,
            dataset_text_field: "text".into(),
            prompt_template: None,
            completion_template: None,
            allow_lost_content: false,
            max_length: Some(1024),
            max_prompt_length: None,
            max_completion_length: None,
            kl_batch_size: None,
            truncation_mode: Truncation::KeepStart,
            packing: false,
            packing_strategy: Packing::Bfd,
            eval_packing: None,
            completion_only_loss: None,
            assistant_only_loss: false,
            chat_template: None,
            chat_template_path: None,
            template_override: None,
            template_time: None,
            eos_token: None,
            pad_token: None,
            additional_special_tokens: Vec::new(),
            shuffle_dataset: false,
            seed: 42,
            dataset_num_proc: None,
            cache_dir: None,
        }
    }
}

/// What the objective needs a row to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowKind {
    /// A text or a chat, or several of them packed.
    #[default]
    Supervised,
    /// Two documents: the prompt with the chosen answer, and the prompt with the rejected one.
    Paired,
    /// The prompt with an answer that is [desirable](crate::Row::is_desirable) or not. Under
    /// [`kl_batch_size`](DataOptions::kl_batch_size), a second document has the prompt with the answer of the batch's
    /// previous row.
    Unpaired,
}

/// The chat template of `--chat_template_path`.
#[derive(Clone, Debug, PartialEq)]
pub struct TemplateOverride {
    pub(crate) template: String,
    /// The EOS of the model that the template came from, if it came from one.
    pub(crate) eos_token: Option<String>,
}

/// One entry of a YAML file's `datasets:` list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceOptions {
    /// A file, a folder, a Hub data set, or a format (`json`, `csv`, `parquet`, `text`) for `data_files`.
    pub path: String,
    /// The data set's configuration.
    pub name: Option<String>,
    pub data_dir: Option<String>,
    pub data_files: Option<DataFiles>,
    /// `None` means `train`.
    pub split: Option<String>,
    /// The only fields of each row that are read.
    pub columns: Option<Vec<String>>,
    /// This source's share of the mixture.
    pub fraction: Option<f64>,
}

/// File names or glob patterns, for one split or by split.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a file pattern, a list of them, or a mapping from splits to patterns")]
pub enum DataFiles {
    One(String),
    Many(Vec<String>),
    BySplit(BTreeMap<String, DataFiles>),
}

/// Which end of a long row is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Truncation {
    KeepStart,
    KeepEnd,
}

/// How short rows are joined into rows of `max_length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Packing {
    /// Best-fit decreasing. Long rows are truncated, and documents do not attend to each other.
    Bfd,
    /// Like `Bfd`, but the rest of a long row becomes further documents.
    BfdSplit,
    /// Rows are concatenated and split every `max_length` tokens, so attention crosses them.
    Wrapped,
}

/// The part of the data to prepare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    Train,
    Eval,
}

/// The model's limits on token ids and positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelLimits {
    pub vocab_size: usize,
    /// The size of a learned position table, if the model has one.
    pub max_positions: Option<usize>,
}
