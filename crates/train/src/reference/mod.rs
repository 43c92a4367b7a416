//! The reference model's log-probabilities. That model is the one that trains, as it starts, so one pass before the first
//! step stands in for a second model. The cache keeps them as they come, and checkpoints hold them too.

mod cache;
#[cfg(test)]
mod tests;

use twox_hash::XxHash3_64;

pub(crate) use cache::CacheFile;

use crate::objective::answer::LogProb;

/// A record is six little-endian words: the row, `whole` and `tail` of each answer, and XXH3-64 of those five.
pub(crate) const RECORD_BYTES: usize = 48;
const HASHED_BYTES: usize = 40;

/// The log-probabilities of each row's two answers, as far as they are known.
#[derive(Default)]
pub(crate) struct Table {
    by_row: Vec<Option<[LogProb; 2]>>,
    /// The rows that the run needs, in the batches in which it first meets them.
    wanted: Vec<Vec<u32>>,
}

impl Table {
    pub(crate) fn new(rows: usize, wanted: Vec<Vec<u32>>) -> Self {
        Self { by_row: vec![None; rows], wanted }
    }

    pub(crate) fn wanted(&self) -> impl Iterator<Item = u32> {
        self.wanted.iter().flatten().copied()
    }

    /// Returns the rows that are wanted and not known, still in their batches.
    pub(crate) fn lacking(&self) -> Vec<Vec<u32>> {
        let lacking = |rows: &Vec<u32>| {
            Vec::from_iter(rows.iter().copied().filter(|&row| self.by_row[row as usize].is_none()))
        };
        self.wanted.iter().map(lacking).filter(|rows| !rows.is_empty()).collect()
    }

    pub(crate) fn of(&self, row: u32) -> [LogProb; 2] {
        self.by_row[row as usize].expect("the reference pass has covered every row that runs")
    }

    /// Takes the rows that it lacks from `records`. Those that are damaged, or of no row, are passed over.
    pub(crate) fn add(&mut self, records: &[u8]) {
        for record in records.as_chunks::<RECORD_BYTES>().0 {
            let word = |index: usize| u64::from_le_bytes(record.as_chunks().0[index]);
            let log_prob =
                |at: usize| LogProb { whole: f64::from_bits(word(at)), tail: f64::from_bits(word(at + 1)) };
            let is_whole = word(5) == XxHash3_64::oneshot(&record[..HASHED_BYTES]);
            if let Some(entry) = self.by_row.get_mut(word(0) as usize).filter(|_| is_whole) {
                entry.get_or_insert([log_prob(1), log_prob(3)]);
            }
        }
    }

    pub(crate) fn records(&self) -> Vec<u8> {
        records((0..).zip(&self.by_row).filter_map(|(row, entry)| Some((row, (*entry)?))))
    }
}

pub(crate) fn records(rows: impl IntoIterator<Item = (u32, [LogProb; 2])>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (row, [first, second]) in rows {
        bytes.extend(u64::from(row).to_le_bytes());
        bytes.extend(
            [first.whole, first.tail, second.whole, second.tail].into_iter().flat_map(f64::to_le_bytes),
        );
        let hash = XxHash3_64::oneshot(&bytes[bytes.len() - HASHED_BYTES..]);
        bytes.extend(hash.to_le_bytes());
    }
    bytes
}
