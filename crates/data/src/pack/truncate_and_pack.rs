//! The second of preparation's two passes: tokenised rows are chosen, cut or packed, and counted.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::statistics::Statistics;
use super::strategies;
use crate::options::{DataOptions, Packing, Split, Truncation};
use crate::order::numpy_permutation;
use crate::store::sequence::Sequence;
use crate::store::{Dataset, Row, Words, Writer};

/// All that decides how tokenised rows become a split's rows.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Arrangement {
    pub split: Split,
    pub max_length: Option<usize>,
    truncation: Truncation,
    pub packing: Option<Packing>,
    /// The size of the held-out part, and the seed that chooses it.
    hold_out: Option<(f64, u64)>,
    shuffle: Option<u64>,
    /// How many tokenised rows a stream takes, if not all.
    pub first_rows: Option<usize>,
}

/// The tokenised rows of one part of a source.
pub(crate) struct Tokenised {
    pub source: usize,
    pub rows: Dataset,
}

/// What the second pass learns.
#[derive(Serialize, Deserialize)]
pub(crate) struct Arranged {
    pub statistics: Statistics,
    /// Whether any row is trained to predict one of the end tokens.
    pub trains_end: bool,
}

impl Arrangement {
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

    /// The rows to take out of `total`, in order; `None` for all as they are.
    pub(crate) fn choose(&self, total: usize) -> Result<Option<Vec<u32>>> {
        ensure!(u32::try_from(total).is_ok(), "the data has more than {} rows", u32::MAX);
        let mut chosen = None;
        if let Some((size, seed)) = self.hold_out {
            let held = if size < 1.0 { (size * total as f64).ceil() } else { size } as usize;
            ensure!(held < total, "--test_split_size {size} leaves none of the {total} rows to train on");
            let mut test = numpy_permutation(total, seed);
            let train = test.split_off(held);
            test.sort_unstable();
            chosen = Some(if self.split == Split::Train { train } else { test });
        }
        if let (Some(seed), Some(_)) = (self.shuffle, self.packing) {
            let order = numpy_permutation(chosen.as_ref().map_or(total, Vec::len), seed).into_iter();
            chosen =
                Some(order.map(|index| chosen.as_ref().map_or(index, |rows| rows[index as usize])).collect());
        }
        Ok(chosen)
    }

    /// Writes the `chosen` rows of `parts`, which are numbered on from one part to the next.
    pub(crate) fn write(
        &self,
        parts: &[Tokenised],
        chosen: Option<Vec<u32>>,
        end_tokens: &[u32],
        writer: &mut Writer,
    ) -> std::io::Result<Arranged> {
        let mut starts = vec![0];
        parts.iter().for_each(|part| starts.push(starts[starts.len() - 1] + part.rows.len()));
        let total = chosen.as_ref().map_or(self.first_rows.unwrap_or(starts[parts.len()]), Vec::len);
        let rows = (0..total).map(|position| {
            let index = chosen.as_ref().map_or(position, |rows| rows[position] as usize);
            let part = starts.partition_point(|&start| start <= index) - 1;
            Input { source: parts[part].source, row: parts[part].rows.row(index - starts[part]) }
        });

        let mut out = Output {
            writer,
            end_tokens,
            found: Arranged { statistics: Statistics::default(), trains_end: false },
        };
        match (self.packing, self.max_length) {
            (Some(strategy), Some(capacity)) => self.pack(rows, strategy, capacity, &mut out)?,
            _ => self.truncate(rows, &mut out)?,
        }
        if let Some(seed) = self.shuffle {
            out.writer.reorder(&numpy_permutation(out.writer.rows(), seed))?;
        }
        Ok(out.found)
    }

    /// The tokens of `row` that are kept without packing, and whether the row itself is.
    fn cut(&self, row: Row) -> (Range<usize>, bool) {
        let length = row.tokens().len();
        let kept = self.max_length.map_or(length, |limit| length.min(limit));
        let range = if self.truncation == Truncation::KeepEnd { length - kept..length } else { 0..kept };
        // TRL keeps a row whose only label is its first, which trains nothing; so must we, to keep its order.
        let stays = self.max_length.is_none() || range.clone().any(|position| row.label(position).is_some());
        (range, stays)
    }

    fn truncate<'a>(&self, rows: impl Iterator<Item = Input<'a>>, out: &mut Output) -> std::io::Result<()> {
        for input in rows {
            let (range, stays) = self.cut(input.row);
            let statistics = &mut out.found.statistics;
            statistics.count_read(input.row.tokens().len(), range.len());
            if !stays {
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
        rows: impl Iterator<Item = Input<'a>>,
        strategy: Packing,
        capacity: usize,
        out: &mut Output,
    ) -> std::io::Result<()> {
        let mut rows = rows.peekable();
        while let Some(source) = rows.peek().map(|first| first.source) {
            // A loss for each source needs evaluation rows that hold only one.
            let belongs = |input: &Input| self.split == Split::Train || input.source == source;
            let group: Vec<Input> =
                std::iter::from_fn(|| rows.next_if(belongs)).take(strategies::GROUP).collect();
            let lengths: Vec<usize> = group.iter().map(|input| input.row.tokens().len()).collect();
            for (input, &length) in group.iter().zip(&lengths) {
                let kept = if strategy == Packing::Bfd { length.min(capacity) } else { length };
                out.found.statistics.count_read(length, kept);
                let has_target = (1..kept).any(|position| input.row.label(position).is_some());
                out.found.statistics.rows_without_targets += usize::from(!has_target);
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

/// Finds how many of a stream's tokenised rows give the training rows that a run needs.
pub(crate) struct Counter {
    arrangement: Arrangement,
    needed: usize,
    taken: usize,
    made: usize,
    /// The lengths of the rows that are taken, but whose group is not yet whole.
    group: Vec<usize>,
}

impl Counter {
    pub(crate) fn new(arrangement: Arrangement, needed: usize) -> Self {
        Self { arrangement, needed: needed.max(1), taken: 0, made: 0, group: Vec::new() }
    }

    pub(crate) fn add(&mut self, rows: &Dataset) {
        for index in 0..rows.len() {
            if self.has_enough() {
                return;
            }
            self.taken += 1;
            let (Some(strategy), Some(capacity)) = (self.arrangement.packing, self.arrangement.max_length)
            else {
                self.made += usize::from(self.arrangement.cut(rows.row(index)).1);
                continue;
            };
            // Only a whole group packs as it does among all rows.
            self.group.push(rows.row(index).tokens().len());
            if self.group.len() == strategies::GROUP {
                self.made += strategies::plan(&std::mem::take(&mut self.group), capacity, strategy).len();
            }
        }
    }

    pub(crate) fn has_enough(&self) -> bool {
        self.made >= self.needed
    }

    /// `None` if the stream ended first.
    pub(crate) fn rows_taken(&self) -> Option<usize> {
        self.has_enough().then_some(self.taken)
    }

    /// How many rows to tokenise next. Where rows are dropped or packed the number doubles, so that a file is
    /// read only a few times.
    pub(crate) fn rows_to_read(&self) -> usize {
        match self.arrangement.packing {
            None => (self.needed - self.made).max(self.taken - self.made),
            Some(_) => (2 * self.taken + 1).next_multiple_of(strategies::GROUP) - self.taken,
        }
    }
}

struct Input<'a> {
    source: usize,
    row: Row<'a>,
}

impl Input<'_> {
    fn slice(&self, range: Range<usize>) -> Sequence {
        Sequence { source: self.source as u32, ..self.row.slice(range) }
    }
}

struct Output<'a> {
    writer: &'a mut Writer,
    end_tokens: &'a [u32],
    found: Arranged,
}

impl Output<'_> {
    fn push(&mut self, mut row: Sequence) -> std::io::Result<()> {
        row.mask_document_starts();
        self.found.statistics.count_written(&row);
        self.found.trains_end =
            self.found.trains_end || self.end_tokens.iter().any(|id| row.labels.contains(id));
        self.writer.push(&Words::from(&row))
    }
}
