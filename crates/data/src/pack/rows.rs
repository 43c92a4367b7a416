//! The rows that the second pass reads, and the writer that counts those that it makes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::statistics::Statistics;
use crate::options::RowKind;
use crate::store::sequence::Sequence;
use crate::store::{Dataset, DatasetWriter, Row, StoredRow};

/// The tokenized rows of one part of a source.
pub(crate) struct TokenizedPart {
    pub source: usize,
    pub rows: Dataset,
}

/// The rows of all parts, numbered on from one part to the next.
pub(crate) struct TokenizedRows {
    parts: Vec<TokenizedPart>,
    /// The number of each part's first row, and then the number of rows.
    starts: Vec<usize>,
}

impl TokenizedRows {
    pub(crate) fn new(parts: Vec<TokenizedPart>) -> Self {
        let mut starts = vec![0];
        for (index, part) in parts.iter().enumerate() {
            starts.push(starts[index] + part.rows.len());
        }
        Self { parts, starts }
    }

    pub(crate) fn len(&self) -> usize {
        self.starts[self.parts.len()]
    }

    /// Returns the part that holds a row, and the row's number in that part.
    pub(crate) fn locate(&self, index: usize) -> (usize, usize) {
        let part = self.starts.partition_point(|&start| start <= index) - 1;
        (part, index - self.starts[part])
    }

    pub(super) fn get(&self, index: usize) -> SourceRow<'_> {
        let (part, index) = self.locate(index);
        SourceRow { source: self.parts[part].source, row: self.parts[part].rows.row(index) }
    }
}

pub(super) struct SourceRow<'a> {
    pub source: usize,
    pub row: Row<'a>,
}

impl SourceRow<'_> {
    pub(super) fn slice(&self, range: Range<usize>) -> Sequence {
        Sequence { source: self.source as u32, ..self.row.slice(range) }
    }
}

/// What the second pass found out about the rows.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct PackSummary {
    pub statistics: Statistics,
    /// Whether any row is trained to predict one of the end tokens.
    pub trains_end: bool,
    /// The number of the first tokenized row among [`Statistics::pairs_identical`].
    pub first_identical: Option<usize>,
    /// The number of the first tokenized row among [`Statistics::pairs_truncated_to_identical`].
    pub first_truncated_to_identical: Option<usize>,
    /// Unless rows are packed, this is the number of the tokenized row from which each one was made.
    #[serde(skip)]
    pub origins: Vec<u32>,
}

pub(super) struct CountingWriter<'a> {
    pub writer: &'a mut DatasetWriter,
    end_tokens: &'a [u32],
    pub summary: PackSummary,
}

impl<'a> CountingWriter<'a> {
    pub(super) fn new(writer: &'a mut DatasetWriter, end_tokens: &'a [u32], row_kind: RowKind) -> Self {
        let statistics = Statistics { row_kind, ..Statistics::default() };
        Self { writer, end_tokens, summary: PackSummary { statistics, ..PackSummary::default() } }
    }

    /// Writes a row that was made from one tokenized row.
    pub(super) fn push_from(&mut self, origin: usize, row: Sequence) -> std::io::Result<()> {
        self.summary.origins.push(origin as u32);
        self.push(row)
    }

    pub(super) fn push(&mut self, mut row: Sequence) -> std::io::Result<()> {
        row.mask_document_starts();
        self.summary.statistics.count_written(&row);
        self.summary.trains_end =
            self.summary.trains_end || self.end_tokens.iter().any(|id| row.labels.contains(id));
        self.writer.push(&StoredRow::from(&row))
    }
}
