//! Finds how many of a stream's tokenized rows give the training rows that a run needs.

use super::strategies::{self, GROUP};
use super::truncate_and_pack::{PackOptions, StreamLength};
use crate::options::RowKind;
use crate::store::{Dataset, Row};

pub(crate) struct StreamCounter {
    pack_options: PackOptions,
    needed: usize,
    input_rows: usize,
    output_rows: usize,
    /// For each row of the group that is not yet full, its length if it is packed, or else the rows that it gives.
    group: Vec<usize>,
}

impl StreamCounter {
    pub(crate) fn new(pack_options: PackOptions, needed: usize) -> Self {
        let needed = needed.max(1);
        let needed = pack_options.preference.map_or(needed, |preference| preference.whole_batches(needed));
        Self { pack_options, needed, input_rows: 0, output_rows: 0, group: Vec::new() }
    }

    pub(crate) fn add(&mut self, rows: &Dataset) {
        for index in 0..rows.len() {
            if self.has_enough() {
                return;
            }
            self.input_rows += 1;
            self.add_row(rows.row(index));
        }
    }

    fn add_row(&mut self, row: Row) {
        let packing = self.pack_options.packing.zip(self.pack_options.max_length);
        self.group.push(if packing.is_some() {
            row.tokens().len()
        } else {
            self.pack_options.rows_from(row)
        });
        // Only a full group is packed or ordered in the same way as it is in the complete data.
        if self.needs_groups() && self.group.len() < GROUP {
            return;
        }
        self.output_rows += match packing {
            Some((strategy, capacity)) => strategies::plan(&self.group, capacity, strategy).len(),
            None => self.group.iter().sum(),
        };
        self.group.clear();
    }

    fn needs_groups(&self) -> bool {
        self.pack_options.packing.is_some() || self.pack_options.row_kind() == RowKind::Unpaired
    }

    pub(crate) fn has_enough(&self) -> bool {
        self.output_rows >= self.needed
    }

    /// Returns how much of the stream the run needs, or `None` if the stream ended first.
    pub(crate) fn length(&self) -> Option<StreamLength> {
        self.has_enough().then_some(StreamLength { rows_taken: self.input_rows, rows_needed: self.needed })
    }

    /// Returns how many rows to tokenize next. The number doubles when rows are dropped or packed, so that a
    /// file is read only a few times.
    pub(crate) fn rows_to_read(&self) -> usize {
        if self.needs_groups() {
            (2 * self.input_rows + 1).next_multiple_of(GROUP) - self.input_rows
        } else {
            (self.needed - self.output_rows).max(self.input_rows - self.output_rows)
        }
    }
}
