//! Counts of what was read and of what is trained on.

use std::fmt;

use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use crate::display::count;
use crate::options::RowKind;
use crate::store::sequence::{Sequence, UNTRAINED};

/// `shardtune plan --json` prints these fields, so their serialized names are fixed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statistics {
    pub row_kind: RowKind,
    /// The number of input rows, before any was dropped or packed. A pair that KTO splits counts as two.
    pub rows_read: usize,
    /// The number of rows that were truncated: for a pair, in either document.
    #[serde(rename = "rows_cut")]
    pub rows_truncated: usize,
    /// The number of tokens that those rows lost.
    #[serde(rename = "tokens_cut")]
    pub tokens_truncated: u64,
    /// The number of rows that were dropped because no label was left.
    pub rows_dropped: usize,
    /// The number of rows that train nothing but are kept, as TRL keeps them inside a packed row.
    pub rows_without_targets: usize,
    /// The rows of the [`Dataset`](crate::Dataset), with their tokens and targets, apart from KL documents.
    pub rows: usize,
    pub tokens: u64,
    pub targets: u64,
    pub longest_row: usize,
    pub longest_document: usize,
    /// A histogram of the input rows' lengths before truncation, shortest first. A pair has the length of its longer
    /// document, since `max_length` applies to each.
    pub lengths: Vec<Bucket>,
    pub longest_read: usize,
    /// The number of [`Self::rows`] that are not [desirable](crate::Row::is_desirable).
    pub rows_undesirable: usize,
    /// The tokens and targets of KTO's KL documents, which are scored but not trained.
    pub kl_tokens: u64,
    pub kl_targets: u64,
    /// The number of pairs that are kept, though both answers have the same tokens.
    pub pairs_identical: usize,
    /// The number of further pairs whose answers differ only in what truncation removed.
    pub pairs_truncated_to_identical: usize,
}

/// The rows that are at most `up_to` tokens long, and too long for the bucket before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    pub up_to: usize,
    pub rows: usize,
}

/// The first bucket's bound. Each later bound is twice the one before.
const SHORTEST: usize = 16;

impl Statistics {
    /// Counts an input row that loses `lost` tokens to truncation.
    pub(super) fn count_read(&mut self, length: usize, lost: usize) {
        self.rows_read += 1;
        self.rows_truncated += usize::from(lost > 0);
        self.tokens_truncated += lost as u64;
        self.longest_read = self.longest_read.max(length);
        let bucket = length.div_ceil(SHORTEST).next_power_of_two().ilog2() as usize;
        while self.lengths.len() <= bucket {
            self.lengths.push(Bucket { up_to: SHORTEST << self.lengths.len(), rows: 0 });
        }
        self.lengths[bucket].rows += 1;
    }

    /// The first token of each document of `row` has no label.
    pub(super) fn count_written(&mut self, row: &Sequence) {
        let kl_start = row.breaks.first().filter(|_| self.row_kind == RowKind::Unpaired);
        let (own, kl) = row.labels.split_at(kl_start.map_or(row.len(), |&start| start as usize));
        let targets = |labels: &[u32]| labels.iter().filter(|&&label| label != UNTRAINED).count() as u64;
        self.rows += 1;
        self.rows_undesirable += usize::from(row.is_undesirable);
        self.tokens += own.len() as u64;
        self.targets += targets(own);
        self.kl_tokens += kl.len() as u64;
        self.kl_targets += targets(kl);
        self.longest_row = self.longest_row.max(own.len());
        let mut start = 0;
        for end in row.breaks.iter().map(|&end| end as usize).chain([row.len()]) {
            self.longest_document = self.longest_document.max(end - start);
            start = end;
        }
    }
}

/// Prints one line: rows, tokens, the share that is trained, and what was truncated or dropped.
impl fmt::Display for Statistics {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let noun = if self.row_kind == RowKind::Paired { "pair" } else { "row" };
        write!(out, "{}", count(self.rows_read, noun))?;
        if self.rows + self.rows_dropped != self.rows_read {
            write!(out, " packed into {}", HumanCount(self.rows as u64))?;
        }
        let share = 100.0 * self.targets as f64 / self.tokens.max(1) as f64;
        write!(
            out,
            ", {} tokens, {share:.1}% trained; {} truncated",
            HumanCount(self.tokens),
            HumanCount(self.rows_truncated as u64)
        )?;
        if self.rows_truncated > 0 {
            write!(out, " by {} in all", count(self.tokens_truncated as usize, "token"))?;
        }
        write!(out, ", {} dropped", HumanCount(self.rows_dropped as u64))?;
        if self.row_kind == RowKind::Unpaired {
            let [desirable, undesirable] = [self.rows - self.rows_undesirable, self.rows_undesirable]
                .map(|rows| HumanCount(rows as u64));
            write!(out, "; {desirable} desirable and {undesirable} undesirable")?;
        }
        if self.pairs_identical > 0 {
            write!(out, "; {} identical", count(self.pairs_identical, "pair"))?;
        }
        if self.pairs_truncated_to_identical > 0 {
            write!(out, "; {} identical once truncated", count(self.pairs_truncated_to_identical, "pair"))?;
        }
        Ok(())
    }
}
