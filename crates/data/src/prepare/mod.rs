//! Runs the two passes, `tokenize` and `pack`, to make a file of rows that is ready to train on.
//!
//! Both passes are cached, so another `max_length`, packing or hold-out does not tokenize again.

mod builder;
mod input;
mod stream;
mod summary;

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use hub::Tokenizer;
use serde::{Deserialize, Serialize};

use self::builder::SplitBuilder;
use self::input::InputRange;
use self::summary::{Summary, check};
use crate::chat::TemplateTime;
use crate::diagnostics::Diagnostic;
use crate::options::{DataOptions, ModelLimits, Split};
use crate::pack::{PackOptions, Statistics, StreamCounter};
use crate::source::{self, ListRunFiles, Source};
use crate::store::{Cache, Dataset, Lease};
use crate::tokenize::TokenizeConfig;

/// One split, tokenized. One process of a machine makes it and sends it to the others.
///
/// The value that [`prepare`] returned keeps the file in the cache, so it must live until they have opened it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prepared {
    /// The file that [`Self::open`] maps.
    pub path: PathBuf,
    /// A hash of the rows' tokens, labels, documents and order: not of where they came from.
    pub fingerprint: String,
    /// Whether these are only the first rows of a stream, of which a longer run would take more.
    pub is_partial: bool,
    pub statistics: Statistics,
    /// Warnings for the user, as whole sentences.
    pub warnings: Vec<String>,
    /// Notes for the plan on what was read and what was not, as whole sentences.
    pub notes: Vec<String>,
    /// A name for each data set of the mixture; no two are the same.
    pub sources: Vec<String>,
    /// The files that the rows were read from.
    pub files: Vec<PathBuf>,
    /// The template that replaced the model's own or stood in for it, for the export.
    pub chat_template: Option<String>,
    /// Whether prompts were trained without the model's chat template. It is false if there were any chats, and
    /// `None` if there were neither chats nor such prompts.
    pub raw_prompts: Option<bool>,
    /// The time that the template printed, if it asks for one.
    pub template_time: Option<TemplateTime>,
    /// The token that replaced the tokenizer's EOS, for the export.
    pub eos_token: Option<String>,
    /// The token that ends an assistant's turn, if there were chats: generation must stop at it.
    pub end_of_turn_id: Option<u32>,
    #[serde(skip)]
    _keep_in_cache: KeepInCache,
}

impl Prepared {
    /// Maps the file. [`prepare`] has verified its checksum for the whole machine.
    pub fn open(&self) -> Result<Dataset> {
        let dataset = Lease::open(&self.path).map_err(anyhow::Error::from).and_then(Dataset::map);
        dataset
            .with_context(|| format!("cannot open the tokenized data {}; start again", self.path.display()))
    }

    /// Names each row's file, and its line or number there. It needs [`DataOptions::records_places`].
    pub fn places(&self) -> Result<Vec<String>> {
        Ok(self.open()?.metadata::<Summary>()?.places)
    }
}

/// Keeps a [`Prepared`]'s file from eviction. It always compares equal, so that a deserialized copy equals its
/// original.
#[derive(Clone, Debug, Default)]
struct KeepInCache {
    _lease: Option<Lease>,
}

impl PartialEq for KeepInCache {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Finds, checks and tokenizes one split, or takes it from the cache.
pub fn prepare(
    options: &DataOptions,
    split: Split,
    tokenizer: &Tokenizer,
    limits: ModelLimits,
    list_run_files: ListRunFiles,
) -> Result<Prepared> {
    let mut pack_options = PackOptions::new(options, split)?;
    let config = TokenizeConfig::new(options, tokenizer, limits.vocab_size)?;
    let cache = Cache::new(options.cache_dir.as_deref())?;
    let mut warnings = Vec::new();
    let sources = source::resolve(options, split, list_run_files, &mut warnings)?;

    let builder =
        SplitBuilder { config: &config, tokenizer, cache: &cache, threads: options.dataset_num_proc };
    let streams = options.dataset_streaming && split == Split::Train;
    let why_not_streamed = stream::why_not_streamed(options, &sources).filter(|_| streams);
    let inputs = match options.rows_needed.filter(|_| streams && why_not_streamed.is_none()) {
        None => InputRange::all(&sources, &mut warnings)?,
        Some(rows_needed) => {
            let (labeler, mut counter) = (builder.labeler()?, StreamCounter::new(pack_options, rows_needed));
            let inputs =
                stream::inputs(&sources, &mut counter, &builder.cached_tokenizer(&labeler)?, &mut warnings)?;
            pack_options.stream = counter.length();
            inputs
        }
    };
    sources.iter().for_each(Source::remember_revision);
    let mut notes: Vec<String> = sources.iter().flat_map(Source::notes).collect();
    notes.extend(
        why_not_streamed
            .map(|what| format!("--dataset_streaming fetched every file, since {what} needs all rows.")),
    );

    let input_keys =
        inputs.iter().map(|input| (input.index, input.key(), input.slice, input.source.fraction));
    let key = (input_keys.collect::<Vec<_>>(), &config, pack_options);
    let mut has_grown = false;
    let (path, rows) = cache.get("rows", &key, |writer| {
        has_grown = true;
        builder.run(&inputs, pack_options, writer)
    })?;
    // A run that adds no file evicts none. Otherwise one split could evict the other on every start.
    if has_grown {
        cache.evict();
    }
    warnings.extend(cache.warnings());
    let summary: Summary = rows.metadata()?;
    notes.extend(summary.diagnostics.notes());
    let has_chats = summary.diagnostics.has(Diagnostic::Chat);
    let borrowed_template = config.templates.get("default").filter(|_| config.replaces_template);

    let mut files =
        Vec::from_iter(inputs.iter().flat_map(|input| &input.files).map(|file| file.path.clone()));
    files.dedup();
    let sources: Vec<String> = sources.iter().map(|source| source.name.clone()).collect();
    let what = if split == Split::Train { "training" } else { "evaluation" };
    check(&summary.packed.statistics, limits)
        .with_context(|| format!("the {what} data, {}", sources.join(", ")))?;
    warnings.extend(summary.warnings(&pack_options, &config, tokenizer));
    if split == Split::Eval {
        warnings.iter_mut().for_each(|warning| warning.insert_str(0, "Evaluation data: "));
    }
    Ok(Prepared {
        path,
        fingerprint: summary.fingerprint,
        is_partial: pack_options.stream.is_some(),
        statistics: summary.packed.statistics,
        warnings,
        notes,
        sources,
        files,
        chat_template: borrowed_template.cloned().or(summary.alpaca_template),
        raw_prompts: (has_chats || summary.diagnostics.has(Diagnostic::RawPrompt)).then_some(!has_chats),
        template_time: config.time,
        eos_token: config.token("eos_token").filter(|_| config.replaces_eos).map(str::to_owned),
        end_of_turn_id: summary.end_of_turn_id,
        _keep_in_cache: KeepInCache { _lease: Some(rows.lease().clone()) },
    })
}

/// Refuses a file that is in both splits, unless the flags ask for that or select different rows of it.
pub fn check_no_overlap(options: &DataOptions, train: &Prepared, eval: &Prepared) -> Result<()> {
    let DataOptions { dataset_train_split, dataset_test_split, .. } = options;
    let is_intended = options.test_split_size.is_some()
        || !options.datasets.is_empty()
        || dataset_train_split.split('+').any(|term| term.contains('[') || term.trim() == dataset_test_split)
        || dataset_test_split.contains('[')
        || options.eval_dataset_name == options.dataset_name;
    let trained: HashSet<&PathBuf> = train.files.iter().collect();
    match eval.files.iter().find(|file| trained.contains(file)) {
        Some(file) if !is_intended => bail!(
            "{} is in both the training and the evaluation data; choose the training files with --data_files PATTERN...",
            file.display()
        ),
        _ => Ok(()),
    }
}
