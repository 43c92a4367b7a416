//! Truncates and orders preference rows, as TRL's DPO and KTO trainers do.
//!
//! A tokenized row has a document for each answer. DPO keeps them together, and KTO makes a row of each.

use std::io;

use serde::Serialize;

use super::rows::{CountingWriter, PackSummary, TokenizedRows};
use super::strategies::GROUP;
use crate::options::{DataOptions, RowKind, Split, Truncation};
use crate::order::permuted;
use crate::store::Row;
use crate::store::sequence::Sequence;

/// Everything that decides how tokenized preference rows become a split's rows. It is part of the cache key.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct PreferenceOptions {
    pub kind: RowKind,
    max_length: Option<usize>,
    max_prompt_length: Option<usize>,
    pub max_completion_length: Option<usize>,
    truncation: Truncation,
    kl_batch_size: Option<usize>,
    shuffle: Shuffle,
}

/// How KTO's rows are shuffled, with the seed. Its trainer takes them in the order of the file.
#[derive(Clone, Copy, Serialize)]
enum Shuffle {
    Never,
    All(u64),
    /// A stream is not shuffled, but a group of split pairs is. Otherwise a short run would see only chosen answers.
    SplitPairs(u64),
}

/// The ids of a prompt and of one answer to it.
#[derive(Clone, Copy)]
struct Document<'a> {
    prompt: &'a [u32],
    answer: &'a [u32],
}

/// One answer of a tokenized row.
#[derive(Clone, Copy)]
struct AnswerIndex {
    row: u32,
    is_rejected: bool,
}

impl PreferenceOptions {
    /// Returns `None` for supervised rows.
    pub(super) fn new(options: &DataOptions, split: Split) -> Option<Self> {
        let is_unpaired = options.row_kind == RowKind::Unpaired;
        let shuffle = match split {
            Split::Train if is_unpaired && options.dataset_streaming => Shuffle::SplitPairs(options.seed),
            Split::Train if is_unpaired => Shuffle::All(options.seed),
            _ => Shuffle::Never,
        };
        (options.row_kind != RowKind::Supervised).then_some(Self {
            kind: options.row_kind,
            max_length: options.max_length,
            max_prompt_length: options.max_prompt_length,
            max_completion_length: options.max_completion_length,
            truncation: options.truncation_mode,
            kl_batch_size: options.kl_batch_size.filter(|_| is_unpaired),
            shuffle,
        })
    }

    /// Rounds a stream's `rows` up to whole KL batches, so that a longer run begins with the same rows.
    pub(super) fn whole_batches(&self, rows: usize) -> usize {
        rows.checked_next_multiple_of(self.kl_batch_size.unwrap_or(1)).unwrap_or(usize::MAX)
    }

    /// The number of rows that a tokenized row gives.
    pub(super) fn rows_from(&self, row: Row) -> usize {
        let kept = documents(row).into_iter().filter(|&document| self.is_kept(document)).count();
        if self.kind == RowKind::Paired { kept / 2 } else { kept }
    }

    pub(super) fn write_paired(
        &self,
        rows: &TokenizedRows,
        selected: impl Iterator<Item = usize>,
        out: &mut CountingWriter,
    ) -> io::Result<()> {
        for index in selected {
            let input = rows.get(index);
            let pair = documents(input.row);
            if !self.count_read(&pair, &mut out.summary) {
                continue;
            }
            self.count_identical(&pair, index, &mut out.summary);
            let mut row = Sequence { source: input.source as u32, ..Sequence::default() };
            pair.into_iter().for_each(|document| self.push(document, &mut row));
            out.push_from(index, row)?;
        }
        Ok(())
    }

    /// Writes at most `max_rows` rows.
    pub(super) fn write_unpaired(
        &self,
        rows: &TokenizedRows,
        selected: impl Iterator<Item = usize>,
        max_rows: Option<usize>,
        out: &mut CountingWriter,
    ) -> io::Result<()> {
        let document = |answer: AnswerIndex| {
            documents(rows.get(answer.row as usize).row)[usize::from(answer.is_rejected)]
        };
        let mut kept = Vec::new();
        for answer in self.split_pairs(rows, selected) {
            if max_rows == Some(kept.len()) {
                break;
            }
            if !self.count_read(&[document(answer)], &mut out.summary) {
                continue;
            }
            if answer.is_rejected {
                let index = answer.row as usize;
                self.count_identical(&documents(rows.get(index).row), index, &mut out.summary);
            }
            kept.push(answer);
        }
        if let Shuffle::All(seed) = self.shuffle {
            kept = permuted(&kept, seed);
        }

        for batch in kept.chunks(self.kl_batch_size.unwrap_or(1)) {
            for (position, &answer) in batch.iter().enumerate() {
                let (input, own) = (rows.get(answer.row as usize), document(answer));
                let is_undesirable = answer.is_rejected || !input.row.is_desirable();
                let mut row = Sequence { source: input.source as u32, is_undesirable, ..Sequence::default() };
                self.push(own, &mut row);
                if self.kl_batch_size.is_some() {
                    let previous = batch[(position + batch.len() - 1) % batch.len()];
                    self.push(Document { answer: document(previous).answer, ..own }, &mut row);
                }
                out.push_from(answer.row as usize, row)?;
            }
        }
        Ok(())
    }

    /// Lists the answers a group of rows at a time, as `datasets` maps them: the chosen ones, then the rejected ones.
    fn split_pairs(&self, rows: &TokenizedRows, selected: impl Iterator<Item = usize>) -> Vec<AnswerIndex> {
        let selected: Vec<u32> = selected.map(|index| index as u32).collect();
        let is_pair = |row: &&u32| rows.get(**row as usize).row.documents().count() == 2;
        let mut answers = Vec::new();
        for (group, number) in selected.chunks(GROUP).zip(0..) {
            let first = group.iter().map(|&row| AnswerIndex { row, is_rejected: false });
            let second = group.iter().filter(is_pair).map(|&row| AnswerIndex { row, is_rejected: true });
            let mut split: Vec<_> = first.chain(second).collect();
            if let Shuffle::SplitPairs(seed) = self.shuffle
                && split.len() > group.len()
            {
                split = permuted(&split, seed.wrapping_add(number));
            }
            answers.extend(split);
        }
        answers
    }

    /// Counts the `documents` of one row by the longer of them, and returns whether the row is kept.
    fn count_read(&self, documents: &[Document], summary: &mut PackSummary) -> bool {
        let statistics = &mut summary.statistics;
        let longest = documents.iter().map(|document| document.len()).max().unwrap_or_default();
        let lost = documents.iter().map(|&document| document.len() - self.truncate(document).len()).sum();
        statistics.count_read(longest, lost);
        let is_kept = documents.iter().all(|&document| self.is_kept(document));
        statistics.rows_dropped += usize::from(!is_kept);
        // Nothing predicts a document's first token.
        let has_target = documents.iter().any(|&document| self.truncate(document).len() > 1);
        statistics.rows_without_targets += usize::from(is_kept && !has_target);
        is_kept
    }

    fn count_identical(&self, pair: &[Document], index: usize, summary: &mut PackSummary) {
        let &[chosen, rejected] = pair else { return };
        let (count, first) = if chosen.tokens().eq(rejected.tokens()) {
            (&mut summary.statistics.pairs_identical, &mut summary.first_identical)
        } else if self.truncate(chosen).tokens().eq(self.truncate(rejected).tokens()) {
            (&mut summary.statistics.pairs_truncated_to_identical, &mut summary.first_truncated_to_identical)
        } else {
            return;
        };
        *count += 1;
        *first = Some(first.map_or(index, |first| first.min(index)));
    }

    /// A document is dropped if its prompt fills `max_length`.
    fn is_kept(&self, document: Document) -> bool {
        !self.truncate(document).answer.is_empty()
    }

    fn truncate<'a>(&self, Document { prompt, answer }: Document<'a>) -> Document<'a> {
        let prompt = last(prompt, self.max_prompt_length.unwrap_or(usize::MAX));
        let answer = first(answer, self.max_completion_length.unwrap_or(usize::MAX));
        let limit = self.max_length.unwrap_or(usize::MAX);
        match self.truncation {
            Truncation::KeepStart => Document {
                prompt: first(prompt, limit),
                answer: first(answer, limit.saturating_sub(prompt.len())),
            },
            Truncation::KeepEnd => Document {
                prompt: last(prompt, limit.saturating_sub(answer.len())),
                answer: last(answer, limit),
            },
        }
    }

    fn push(&self, document: Document, row: &mut Sequence) {
        let Document { prompt, answer } = self.truncate(document);
        row.push_document(prompt, answer);
    }
}

impl<'a> Document<'a> {
    fn len(self) -> usize {
        self.prompt.len() + self.answer.len()
    }

    fn tokens(self) -> impl Iterator<Item = &'a u32> {
        self.prompt.iter().chain(self.answer)
    }
}

/// Divides each document of a tokenized row where its labels begin.
fn documents(row: Row<'_>) -> Vec<Document<'_>> {
    let divide = |range: std::ops::Range<usize>| {
        let prompt_length = range.clone().take_while(|&position| row.label(position).is_none()).count();
        let (prompt, answer) = row.tokens()[range].split_at(prompt_length);
        Document { prompt, answer }
    };
    row.documents().map(divide).collect()
}

fn first(ids: &[u32], limit: usize) -> &[u32] {
    &ids[..ids.len().min(limit)]
}

fn last(ids: &[u32], limit: usize) -> &[u32] {
    &ids[ids.len().saturating_sub(limit)..]
}
