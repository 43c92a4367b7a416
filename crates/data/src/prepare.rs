//! From options to a file of rows that is ready to train on.
//!
//! Both passes are cached, so another `max_length`, packing or hold-out does not tokenise again.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hub::Tokenizer;
use serde::{Deserialize, Serialize};

use crate::arrange::{Arranged, Arrangement, Tokenised};
use crate::cache::{self, Cache, Lease};
use crate::chat::TemplateTime;
use crate::convention::Convention;
use crate::label::Labeller;
use crate::options::{DataOptions, Limits, Split};
use crate::preview::count;
use crate::read::DataFile;
use crate::remarks::{Remark, Tally};
use crate::source::{self, ListRunFiles, Part, Source};
use crate::statistics::Statistics;
use crate::store::Writer;
use crate::tokenise::{Workers, count_rows};

/// One split, tokenised. One process of a machine makes it and sends it to the others.
///
/// The value that [`prepare`] returned keeps the file in the cache, so it must live until they have opened it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prepared {
    /// The file that [`Dataset::open`](crate::Dataset::open) maps.
    pub path: PathBuf,
    /// A hash of the rows' tokens, labels, documents and order: not of where they came from.
    pub fingerprint: String,
    pub statistics: Statistics,
    /// Whole sentences, for the user.
    pub warnings: Vec<String>,
    /// A name for each data set of the mixture; no two are the same.
    pub sources: Vec<String>,
    /// The files that the rows were read from.
    pub files: Vec<PathBuf>,
    /// The template that replaced the model's own, for the export.
    pub chat_template: Option<String>,
    /// The time that the template printed, if it asks for one.
    pub template_time: Option<TemplateTime>,
    /// The token that replaced the tokenizer's EOS, for the export.
    pub eos_token: Option<String>,
    /// The token that ends an assistant's turn, if there were chats: generation must stop at it.
    pub end_of_turn_id: Option<u32>,
    #[serde(skip)]
    _hold: Hold,
}

/// Keeps a [`Prepared`]'s file from eviction. It is no part of the value, so a copy that was sent is equal.
#[derive(Clone, Debug, Default)]
struct Hold {
    _lease: Option<Lease>,
}

impl PartialEq for Hold {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// The note in a file of the second pass.
#[derive(Serialize, Deserialize)]
struct Summary {
    fingerprint: String,
    arranged: Arranged,
    remarks: Tally,
    end_of_turn_id: Option<u32>,
}

/// Finds, checks and tokenises one split, or takes it from the cache.
pub fn prepare(
    options: &DataOptions,
    split: Split,
    tokenizer: &Tokenizer,
    limits: Limits,
    list_run_files: ListRunFiles,
) -> Result<Prepared> {
    let arrangement = Arrangement::new(options, split)?;
    let convention = Convention::new(options, tokenizer, limits.vocab_size)?;
    let cache = Cache::new(options.cache_dir.as_deref())?;
    let mut warnings = Vec::new();
    let sources = source::resolve(options, split, list_run_files, &mut warnings)?;

    let mut inputs = Vec::new();
    for (index, source) in sources.iter().enumerate() {
        for part in &source.parts {
            inputs.push(Input { index, source, part, contents: contents(&part.files)? });
        }
    }
    let described =
        inputs.iter().map(|input| (input.index, input.key(), input.part.slice, input.source.fraction));
    let key = (described.collect::<Vec<_>>(), &convention, arrangement);
    let build = Build { inputs: &inputs, convention: &convention, arrangement, tokenizer, cache: &cache };
    let mut has_grown = false;
    let (path, rows) = cache.get("rows", &key, |writer| {
        has_grown = true;
        build.run(options.dataset_num_proc, writer)
    })?;
    // A start that adds nothing evicts nothing, or one split could push the other out every time.
    if has_grown {
        cache.evict();
    }
    warnings.extend(cache.warnings());
    let summary: Summary = rows.note()?;

    let files = inputs.iter().flat_map(|input| &input.part.files).map(|file| file.path.clone()).collect();
    let sources: Vec<String> = sources.iter().map(|source| source.name.clone()).collect();
    let what = if split == Split::Train { "training" } else { "evaluation" };
    check(&summary.arranged.statistics, limits)
        .with_context(|| format!("the {what} data, {}", sources.join(", ")))?;
    warnings.extend(summary.warnings(split, &convention, tokenizer));
    if split == Split::Eval {
        warnings.iter_mut().for_each(|warning| warning.insert_str(0, "Evaluation data: "));
    }
    Ok(Prepared {
        path,
        fingerprint: summary.fingerprint,
        statistics: summary.arranged.statistics,
        warnings,
        sources,
        files,
        chat_template: convention.templates.get("default").filter(|_| convention.replaces_template).cloned(),
        template_time: convention.time,
        eos_token: convention.token("eos_token").filter(|_| convention.replaces_eos).map(str::to_owned),
        end_of_turn_id: summary.end_of_turn_id,
        _hold: Hold { _lease: Some(rows.lease().clone()) },
    })
}

/// One part of one source.
struct Input<'a> {
    /// The source's place in the mixture.
    index: usize,
    source: &'a Source,
    part: &'a Part,
    /// A hash of each file.
    contents: Vec<String>,
}

impl Input<'_> {
    /// Names belong to the key because warnings quote them.
    fn key(&self) -> impl Serialize {
        let files: Vec<_> = self.part.files.iter().map(|file| (&file.name, file.format)).collect();
        (files, &self.contents, &self.source.schema)
    }
}

fn contents(files: &[DataFile]) -> Result<Vec<String>> {
    files
        .iter()
        .map(|file| cache::digest(&file.path).with_context(|| format!("cannot read {}", file.name)))
        .collect()
}

struct Build<'a> {
    inputs: &'a [Input<'a>],
    convention: &'a Convention,
    arrangement: Arrangement,
    tokenizer: &'a Tokenizer,
    cache: &'a Cache,
}

impl Build<'_> {
    fn run(&self, threads: Option<usize>, writer: &mut Writer) -> Result<Summary> {
        let labeller = Labeller::new(self.convention, self.tokenizer.inner())?;
        let workers = Workers::new(&labeller, threads)?;
        let wanted_rows = self.wanted_rows()?;
        for (input, wanted) in self.inputs.iter().zip(&wanted_rows) {
            self.cache.reserve("tokens", &self.tokens_key(input, wanted))?;
        }
        // A cache that is over its limit may have filled the disk.
        self.cache.evict();

        let (mut parts, mut remarks) = (Vec::new(), Tally::default());
        for (input, wanted) in self.inputs.iter().zip(&wanted_rows) {
            let files = &input.part.files;
            let (_, rows) = self.cache.get("tokens", &self.tokens_key(input, wanted), |writer| {
                let tally =
                    workers.tokenise(files, &input.source.schema, wanted.clone(), writer, self.cache)?;
                let name = &input.source.name;
                ensure!(contents(files)? == input.contents, "{name} changed while it was read; start again");
                Ok(tally)
            })?;
            remarks.merge(rows.note()?);
            parts.push(Tokenised { source: input.index, rows });
        }

        let end_of_turn_id = remarks.has(Remark::Chat).then(|| labeller.end_of_turn()).flatten();
        let eos =
            self.convention.token("eos_token").and_then(|token| self.tokenizer.inner().token_to_id(token));
        let end_tokens: Vec<u32> = end_of_turn_id.into_iter().chain(eos).collect();
        let chosen = self.arrangement.choose(parts.iter().map(|part| part.rows.len()).sum())?;
        let arranged = self.arrangement.write(&parts, chosen, &end_tokens, writer);
        let arranged = arranged.with_context(|| self.cache.unwritable())?;
        Ok(Summary { fingerprint: writer.fingerprint(), arranged, remarks, end_of_turn_id })
    }

    fn tokens_key(&self, input: &Input, wanted: &Range<usize>) -> impl Serialize {
        (input.key(), wanted, self.convention)
    }

    /// The rows to take from each input. Rows are counted first only if a slice or a fraction needs that.
    fn wanted_rows(&self) -> Result<Vec<Range<usize>>> {
        let mut ranges = Vec::new();
        for Input { source, part, .. } in self.inputs {
            ranges.push(match part.slice.without_count().filter(|_| source.fraction.is_none()) {
                Some(range) => range,
                None => part.slice.of(count_rows(&part.files, &source.schema)?),
            });
        }
        // Each source's fraction and rows. The mixture is the largest that repeats no row.
        let mut shares: Vec<(f64, usize)> = Vec::new();
        for (input, range) in self.inputs.iter().zip(&ranges) {
            let Some(fraction) = input.source.fraction else { return Ok(ranges) };
            shares.resize(input.index + 1, (fraction, 0));
            shares[input.index].1 += range.len();
        }
        let sum: f64 = shares.iter().map(|(fraction, _)| fraction).sum();
        let sizes = shares
            .iter()
            .filter(|(fraction, _)| *fraction > 0.0)
            .map(|&(fraction, rows)| rows as f64 / (fraction / sum));
        let total = sizes.fold(f64::INFINITY, f64::min);
        let mut quotas: Vec<usize> =
            shares.iter().map(|(fraction, _)| (fraction / sum * total).round_ties_even() as usize).collect();
        for (input, range) in self.inputs.iter().zip(&mut ranges) {
            let taken = range.len().min(quotas[input.index]);
            quotas[input.index] -= taken;
            range.end = range.start + taken;
        }
        Ok(ranges)
    }
}

fn check(statistics: &Statistics, limits: Limits) -> Result<()> {
    let Statistics { rows_read, rows_cut, longest_document, .. } = *statistics;
    ensure!(rows_read > 0, "there are no rows");
    let remedy = match rows_cut {
        0 => "Each row is masked throughout, or is one token long".into(),
        _ => format!(
            "--max_length cuts {}; raise it, up to {}",
            count(rows_cut, "row"),
            statistics.longest_read
        ),
    };
    ensure!(statistics.targets > 0, "there are no targets: no token would be trained. {remedy}");
    let positions = limits.max_positions.unwrap_or(usize::MAX);
    ensure!(
        longest_document <= positions,
        "a row has {longest_document} tokens, but the model has learned only {positions} positions; \
         give --max_length {positions}"
    );
    Ok(())
}

impl Summary {
    fn warnings(&self, split: Split, convention: &Convention, tokenizer: &Tokenizer) -> Vec<String> {
        let mut warnings: Vec<String> = self.remarks.warnings().collect();
        let Statistics { rows_read, rows_cut, rows_dropped, rows_without_targets, .. } =
            self.arranged.statistics;
        let raise = if rows_cut > 0 { " Raise --max_length." } else { "" };
        if rows_dropped > 0 {
            warnings.push(format!(
                "No target is left in {} of {rows_read}: dropped.{raise}",
                count(rows_dropped, "row")
            ));
        }
        if rows_without_targets > 0 {
            let rows = count(rows_without_targets, "row");
            warnings.push(format!(
                "No target is left in {rows} of {rows_read}: kept, but training nothing.{raise}"
            ));
        }
        if split == Split::Eval {
            return warnings;
        }
        if !self.arranged.trains_end {
            let end = self.end_of_turn_id.and_then(|id| tokenizer.inner().id_to_token(id));
            let end = end.as_deref().or(convention.token("eos_token")).map(|token| format!(" {token}"));
            let advice = if rows_cut > 0 { raise } else { " Check the template, the masks and --eos_token." };
            let end = end.unwrap_or_default();
            warnings.push(format!(
                "The end token{end} is never a target, so the model will not learn to stop.{advice}"
            ));
        }
        if convention.completion_only_loss == Some(true) && !self.remarks.has(Remark::PromptMasked) {
            warnings
                .push("--completion_only_loss masks nothing: no row has a prompt and a completion.".into());
        }
        if convention.replaces_template && !self.remarks.has(Remark::Chat) {
            warnings.push("--chat_template_path only goes into the export: no row has messages.".into());
        }
        warnings
    }
}
