//! The files whose rows go into a split, and the first pass over them.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::display::count;
use crate::read::{DataFile, Format, count_rows};
use crate::source::{Slice, Source};
use crate::store::{self, Cache, Dataset};
use crate::tokenize::{TokenizeConfig, Workers};

/// A range of rows from one source.
#[derive(Clone)]
pub(super) struct InputRange<'a> {
    /// The source's place in the mixture.
    pub index: usize,
    pub source: &'a Source,
    pub files: Vec<DataFile>,
    /// A hash of each file.
    pub file_hashes: Vec<String>,
    pub slice: Slice,
    /// The number of rows in the files, if the card gives it.
    pub declared_rows: Option<usize>,
}

impl<'a> InputRange<'a> {
    /// Makes an input of all rows of `files`.
    pub(super) fn new(index: usize, source: &'a Source, files: Vec<DataFile>) -> Result<Self> {
        Ok(Self {
            index,
            source,
            file_hashes: file_hashes(&files)?,
            files,
            slice: Slice::default(),
            declared_rows: None,
        })
    }

    /// Makes an input for each part of each source, and fetches all of its files.
    pub(super) fn all(sources: &'a [Source], warnings: &mut Vec<String>) -> Result<Vec<Self>> {
        let mut inputs = Vec::new();
        for (index, source) in sources.iter().enumerate() {
            for part in &source.parts {
                let mut files = Vec::new();
                for name in &part.names {
                    files.extend(source.fetch(name, warnings)?);
                }
                let (slice, declared_rows) = (part.slice, part.declared_rows);
                inputs.push(Self { slice, declared_rows, ..Self::new(index, source, files)? });
            }
        }
        Ok(inputs)
    }

    /// File names are part of the cache key, because warnings quote them.
    pub(super) fn key(&self) -> impl Serialize {
        let files: Vec<_> = self.files.iter().map(|file| (&file.name, file.format, &*file.options)).collect();
        (files, &self.file_hashes, &self.source.schema, self.declared_rows)
    }

    /// Refuses a copy that lacks some shards. Plain text is exempt, since a card counts its blank lines as
    /// rows.
    fn check_complete(&self, rows: usize) -> Result<()> {
        let declared = self.declared_rows.unwrap_or_default();
        ensure!(
            rows >= declared || self.files.iter().any(|file| file.format == Format::Text),
            "the card of {} declares {} in this split, but its files hold {rows}. Fetch the rest, or take the files \
             as they are with --data_files PATTERN...",
            self.source.name,
            count(declared, "row"),
        );
        Ok(())
    }
}

/// The members of an archive are hashed as one.
fn file_hashes(files: &[DataFile]) -> Result<Vec<String>> {
    let digest =
        |file: &DataFile| store::digest(&file.path).with_context(|| format!("cannot read {}", file.name));
    files.chunk_by(|one, next| one.path == next.path).map(|same| digest(&same[0])).collect()
}

/// Returns the rows to take from each input. Rows are counted only if a slice or a fraction needs the count.
pub(super) fn wanted_rows(inputs: &[InputRange]) -> Result<Vec<Range<usize>>> {
    let mut ranges = Vec::new();
    for InputRange { source, files, slice, .. } in inputs {
        ranges.push(match slice.without_count().filter(|_| source.fraction.is_none()) {
            Some(range) => range,
            None => slice.of(count_rows(files, &source.schema)?),
        });
    }
    // `shares` holds each source's fraction and row count. The mixture is the largest one that repeats no row.
    let mut shares: Vec<(f64, usize)> = Vec::new();
    for (input, range) in inputs.iter().zip(&ranges) {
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
    for (input, range) in inputs.iter().zip(&mut ranges) {
        let taken = range.len().min(quotas[input.index]);
        quotas[input.index] -= taken;
        range.end = range.start + taken;
    }
    Ok(ranges)
}

/// Runs the first pass, or takes its result from the cache.
pub(super) struct CachedTokenizer<'a> {
    pub workers: Workers<'a>,
    pub config: &'a TokenizeConfig,
    pub cache: &'a Cache,
}

impl CachedTokenizer<'_> {
    /// Protects the file that [`Self::rows`] will open from eviction.
    pub(super) fn reserve(&self, input: &InputRange, wanted: &Range<usize>) -> Result<()> {
        self.cache.reserve("tokens", &self.key(input, wanted))
    }

    /// Returns those of the rows `wanted` that exist. The file's metadata is a
    /// [`DiagnosticCounts`](crate::diagnostics::DiagnosticCounts).
    pub(super) fn rows(&self, input: &InputRange, wanted: &Range<usize>) -> Result<Dataset> {
        let InputRange { source, files, .. } = input;
        let (_, rows) = self.cache.get("tokens", &self.key(input, wanted), |writer| {
            let counts = self.workers.tokenize(files, &source.schema, wanted.clone(), writer, self.cache)?;
            ensure!(
                file_hashes(files)? == input.file_hashes,
                "{} changed while it was read; start again",
                source.name
            );
            if *wanted == (0..usize::MAX) {
                input.check_complete(writer.rows())?;
            }
            Ok(counts)
        })?;
        Ok(rows)
    }

    fn key(&self, input: &InputRange, wanted: &Range<usize>) -> impl Serialize {
        (input.key(), wanted, self.config)
    }
}
