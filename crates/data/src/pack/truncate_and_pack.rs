//! Selects, truncates or packs, and shuffles tokenized rows, as TRL does.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::preference::PreferenceOptions;
use super::rows::{CountingWriter, PackSummary, SourceRow, TokenizedRows};
use super::strategies;
use crate::options::{DataOptions, Packing, RowKind, Split, Truncation};
use crate::order::{numpy_permutation, permuted};
use crate::store::{DatasetWriter, Row};

/// Everything that decides how tokenized rows become a split's rows. It is part of the cache key.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct PackOptions {
    pub split: Split,
    pub max_length: Option<usize>,
    truncation: Truncation,
    pub packing: Option<Packing>,
    /// The size of the held-out part, and the seed that chooses it.
    hold_out: Option<(f64, u64)>,
    shuffle: Option<u64>,
    pub preference: Option<PreferenceOptions>,
    /// How much of a stream is taken, if not all.
    pub stream: Option<StreamLength>,
    pub records_places: bool,
}

#[derive(Clone, Copy, Serialize)]
pub(crate) struct StreamLength {
    /// The number of tokenized rows that give at least `rows_needed` training rows.
    pub rows_taken: usize,
    pub rows_needed: usize,
}

impl PackOptions {
    pub(crate) fn new(options: &DataOptions, split: Split) -> Result<Self> {
        options.check()?;
        let packs = options.eval_packing.filter(|_| split == Split::Eval).unwrap_or(options.packing);
        Ok(Self {
            split,
            max_length: options.max_length,
            truncation: options.truncation_mode,
            packing: packs.then_some(options.packing_strategy),
            hold_out: options.test_split_size.map(|size| (size, options.seed)),
            // The order of evaluation rows changes nothing that is reported.
            shuffle: (options.shuffle_dataset && split == Split::Train).then_some(options.seed),
            preference: PreferenceOptions::new(options, split),
            stream: None,
            records_places: options.records_places,
        })
    }

    pub(super) fn row_kind(&self) -> RowKind {
        self.preference.map_or(RowKind::Supervised, |preference| preference.kind)
    }

    /// The number of rows that a tokenized row gives when nothing is packed.
    pub(super) fn rows_from(&self, row: Row) -> usize {
        match self.preference {
            Some(preference) => preference.rows_from(row),
            None => usize::from(self.kept_range(row).1),
        }
    }

    /// Returns the indices of the rows to take out of `total`, or `None` for all rows in their order.
    pub(crate) fn select_rows(&self, total: usize) -> Result<Option<Vec<u32>>> {
        ensure!(u32::try_from(total).is_ok(), "the data has more than {} rows", u32::MAX);
        let mut selected = None;
        if let Some((size, seed)) = self.hold_out {
            let held = if size < 1.0 { (size * total as f64).ceil() } else { size } as usize;
            ensure!(held < total, "--test_split_size {size} leaves none of the {total} rows to train on");
            let mut test = numpy_permutation(total, seed);
            let train = test.split_off(held);
            test.sort_unstable();
            selected = Some(if self.split == Split::Train { train } else { test });
        }
        if let (Some(seed), Some(_)) = (self.shuffle, self.packing) {
            selected = Some(match selected {
                Some(rows) => permuted(&rows, seed),
                None => numpy_permutation(total, seed),
            });
        }
        Ok(selected)
    }

    /// Writes the `selected` rows.
    pub(crate) fn truncate_and_pack(
        &self,
        rows: &TokenizedRows,
        selected: Option<Vec<u32>>,
        end_tokens: &[u32],
        writer: &mut DatasetWriter,
    ) -> std::io::Result<PackSummary> {
        let taken = self.stream.map_or(rows.len(), |stream| stream.rows_taken);
        let total = selected.as_ref().map_or(taken, Vec::len);
        let indices =
            (0..total).map(|position| selected.as_ref().map_or(position, |rows| rows[position] as usize));

        let mut out = CountingWriter::new(writer, end_tokens, self.row_kind());
        match (self.preference, self.packing.zip(self.max_length)) {
            (Some(preference), _) if preference.kind == RowKind::Paired => {
                preference.write_paired(rows, indices, &mut out)?;
            }
            (Some(preference), _) => {
                let max_rows = self.stream.map(|stream| stream.rows_needed);
                preference.write_unpaired(rows, indices, max_rows, &mut out)?;
            }
            (None, Some((strategy, capacity))) => {
                self.pack(indices.map(|index| rows.get(index)), strategy, capacity, &mut out)?;
            }
            (None, None) => self.truncate(rows, indices, &mut out)?,
        }
        if let Some(seed) = self.shuffle {
            out.writer.reorder(&numpy_permutation(out.writer.rows(), seed))?;
        }
        Ok(out.summary)
    }

    /// Returns the tokens of `row` that survive truncation, and whether the row is kept at all.
    fn kept_range(&self, row: Row) -> (Range<usize>, bool) {
        let length = row.tokens().len();
        let kept = self.max_length.map_or(length, |limit| length.min(limit));
        let range = if self.truncation == Truncation::KeepEnd { length - kept..length } else { 0..kept };
        // TRL keeps a row whose only label is its first, though it trains nothing. Dropping it would change the
        // order.
        let is_kept =
            self.max_length.is_none() || range.clone().any(|position| row.label(position).is_some());
        (range, is_kept)
    }

    fn truncate(
        &self,
        rows: &TokenizedRows,
        selected: impl Iterator<Item = usize>,
        out: &mut CountingWriter,
    ) -> std::io::Result<()> {
        for index in selected {
            let input = rows.get(index);
            let (range, is_kept) = self.kept_range(input.row);
            let statistics = &mut out.summary.statistics;
            let length = input.row.tokens().len();
            statistics.count_read(length, length - range.len());
            if !is_kept {
                statistics.rows_dropped += 1;
                continue;
            }
            let row = input.slice(range);
            statistics.rows_without_targets += usize::from(row.target_count() == 0);
            out.push_from(index, row)?;
        }
        Ok(())
    }

    fn pack<'a>(
        &self,
        rows: impl Iterator<Item = SourceRow<'a>>,
        strategy: Packing,
        capacity: usize,
        out: &mut CountingWriter,
    ) -> std::io::Result<()> {
        let mut rows = rows.peekable();
        while let Some(source) = rows.peek().map(|first| first.source) {
            // The loss of each source is reported, so an evaluation row must not mix sources.
            let belongs = |input: &SourceRow| self.split == Split::Train || input.source == source;
            let group: Vec<SourceRow> =
                std::iter::from_fn(|| rows.next_if(belongs)).take(strategies::GROUP).collect();
            let lengths: Vec<usize> = group.iter().map(|input| input.row.tokens().len()).collect();
            for (input, &length) in group.iter().zip(&lengths) {
                let kept = if strategy == Packing::Bfd { length.min(capacity) } else { length };
                out.summary.statistics.count_read(length, length - kept);
                let has_target = (1..kept).any(|position| input.row.label(position).is_some());
                out.summary.statistics.rows_without_targets += usize::from(!has_target);
            }
            for pieces in strategies::plan(&lengths, capacity, strategy) {
                out.push(strategies::join(
                    pieces.into_iter().map(|(row, range)| group[row].slice(range)),
                    strategy,
                ))?;
            }
        }
        Ok(())
    }
}
