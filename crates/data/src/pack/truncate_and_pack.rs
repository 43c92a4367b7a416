//! Selects, truncates or packs, and shuffles tokenized rows, as TRL does.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::statistics::Statistics;
use super::strategies;
use crate::options::{DataOptions, Packing, Split, Truncation};
use crate::order::numpy_permutation;
use crate::store::sequence::Sequence;
use crate::store::{Dataset, DatasetWriter, Row, StoredRow};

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
    /// How many tokenized rows a stream takes, if not all.
    pub first_rows: Option<usize>,
}

/// The tokenized rows of one part of a source.
pub(crate) struct TokenizedPart {
    pub source: usize,
    pub rows: Dataset,
}

/// What [`PackOptions::truncate_and_pack`] found out about the rows.
#[derive(Serialize, Deserialize)]
pub(crate) struct PackSummary {
    pub statistics: Statistics,
    /// Whether any row is trained to predict one of the end tokens.
    pub trains_end: bool,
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
            first_rows: None,
        })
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
            let order = numpy_permutation(selected.as_ref().map_or(total, Vec::len), seed).into_iter();
            selected = Some(
                order.map(|index| selected.as_ref().map_or(index, |rows| rows[index as usize])).collect(),
            );
        }
        Ok(selected)
    }

    /// Writes the `selected` rows. Row indices run on from one of `parts` to the next.
    pub(crate) fn truncate_and_pack(
        &self,
        parts: &[TokenizedPart],
        selected: Option<Vec<u32>>,
        end_tokens: &[u32],
        writer: &mut DatasetWriter,
    ) -> std::io::Result<PackSummary> {
        let mut starts = vec![0];
        parts.iter().for_each(|part| starts.push(starts[starts.len() - 1] + part.rows.len()));
        let total = selected.as_ref().map_or(self.first_rows.unwrap_or(starts[parts.len()]), Vec::len);
        let rows = (0..total).map(|position| {
            let index = selected.as_ref().map_or(position, |rows| rows[position] as usize);
            let part = starts.partition_point(|&start| start <= index) - 1;
            SourceRow { source: parts[part].source, row: parts[part].rows.row(index - starts[part]) }
        });

        let mut out = CountingWriter {
            writer,
            end_tokens,
            summary: PackSummary { statistics: Statistics::default(), trains_end: false },
        };
        match (self.packing, self.max_length) {
            (Some(strategy), Some(capacity)) => self.pack(rows, strategy, capacity, &mut out)?,
            _ => self.truncate(rows, &mut out)?,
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

    fn truncate<'a>(
        &self,
        rows: impl Iterator<Item = SourceRow<'a>>,
        out: &mut CountingWriter,
    ) -> std::io::Result<()> {
        for input in rows {
            let (range, is_kept) = self.kept_range(input.row);
            let statistics = &mut out.summary.statistics;
            statistics.count_read(input.row.tokens().len(), range.len());
            if !is_kept {
                statistics.rows_dropped += 1;
                continue;
            }
            let row = input.slice(range);
            statistics.rows_without_targets += usize::from(row.target_count() == 0);
            out.push(row)?;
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
                out.summary.statistics.count_read(length, kept);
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

/// Finds how many of a stream's tokenized rows give the training rows that a run needs.
pub(crate) struct StreamCounter {
    pack_options: PackOptions,
    needed: usize,
    input_rows: usize,
    output_rows: usize,
    /// The lengths of the rows in the packing group that is not yet full.
    group: Vec<usize>,
}

impl StreamCounter {
    pub(crate) fn new(pack_options: PackOptions, needed: usize) -> Self {
        Self { pack_options, needed: needed.max(1), input_rows: 0, output_rows: 0, group: Vec::new() }
    }

    pub(crate) fn add(&mut self, rows: &Dataset) {
        for index in 0..rows.len() {
            if self.has_enough() {
                return;
            }
            self.input_rows += 1;
            let (Some(strategy), Some(capacity)) = (self.pack_options.packing, self.pack_options.max_length)
            else {
                self.output_rows += usize::from(self.pack_options.kept_range(rows.row(index)).1);
                continue;
            };
            // Only a full group packs the same way as it does in the complete data.
            self.group.push(rows.row(index).tokens().len());
            if self.group.len() == strategies::GROUP {
                self.output_rows +=
                    strategies::plan(&std::mem::take(&mut self.group), capacity, strategy).len();
            }
        }
    }

    pub(crate) fn has_enough(&self) -> bool {
        self.output_rows >= self.needed
    }

    /// Returns how many tokenized rows the run needs, or `None` if the stream ended first.
    pub(crate) fn rows_taken(&self) -> Option<usize> {
        self.has_enough().then_some(self.input_rows)
    }

    /// Returns how many rows to tokenize next. The number doubles when rows are dropped or packed, so that a
    /// file is read only a few times.
    pub(crate) fn rows_to_read(&self) -> usize {
        match self.pack_options.packing {
            None => (self.needed - self.output_rows).max(self.input_rows - self.output_rows),
            Some(_) => (2 * self.input_rows + 1).next_multiple_of(strategies::GROUP) - self.input_rows,
        }
    }
}

struct SourceRow<'a> {
    source: usize,
    row: Row<'a>,
}

impl SourceRow<'_> {
    fn slice(&self, range: Range<usize>) -> Sequence {
        Sequence { source: self.source as u32, ..self.row.slice(range) }
    }
}

struct CountingWriter<'a> {
    writer: &'a mut DatasetWriter,
    end_tokens: &'a [u32],
    summary: PackSummary,
}

impl CountingWriter<'_> {
    fn push(&mut self, mut row: Sequence) -> std::io::Result<()> {
        row.mask_document_starts();
        self.summary.statistics.count_written(&row);
        self.summary.trains_end =
            self.summary.trains_end || self.end_tokens.iter().any(|id| row.labels.contains(id));
        self.writer.push(&StoredRow::from(&row))
    }
}
