//! Counts of what was read and of what is trained on.

use std::fmt;

use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use crate::display::count;
use crate::store::sequence::Sequence;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statistics {
    /// The number of input rows, before any was dropped or packed.
    pub rows_read: usize,
    /// The number of rows that `max_length` truncated.
    #[serde(rename = "rows_cut")]
    pub rows_truncated: usize,
    /// The number of tokens that those rows lost.
    #[serde(rename = "tokens_cut")]
    pub tokens_truncated: u64,
    /// The number of rows that were dropped because no label was left.
    pub rows_dropped: usize,
    /// The number of rows that train nothing but are kept, as TRL keeps them inside a packed row.
    pub rows_without_targets: usize,
    /// The rows of the [`Dataset`](crate::Dataset), with their tokens and targets.
    pub rows: usize,
    pub tokens: u64,
    pub targets: u64,
    pub longest_row: usize,
    pub longest_document: usize,
    /// A histogram of the input rows' lengths before truncation, shortest first.
    pub lengths: Vec<Bucket>,
    pub longest_read: usize,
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
    pub(crate) fn count_read(&mut self, length: usize, kept: usize) {
        self.rows_read += 1;
        self.rows_truncated += usize::from(kept < length);
        self.tokens_truncated += (length - kept) as u64;
        self.longest_read = self.longest_read.max(length);
        let bucket = length.div_ceil(SHORTEST).next_power_of_two().ilog2() as usize;
        while self.lengths.len() <= bucket {
            self.lengths.push(Bucket { up_to: SHORTEST << self.lengths.len(), rows: 0 });
        }
        self.lengths[bucket].rows += 1;
    }

    pub(crate) fn count_written(&mut self, row: &Sequence) {
        self.rows += 1;
        self.tokens += row.len() as u64;
        self.targets += row.target_count() as u64;
        self.longest_row = self.longest_row.max(row.len());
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
        write!(out, "{}", count(self.rows_read, "row"))?;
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
        write!(out, ", {} dropped", HumanCount(self.rows_dropped as u64))
    }
}
