//! The file that holds tokenized rows, and its memory-mapped reader.
//!
//! Everything is in the machine's byte order:
//!
//! ```text
//! rows    u32 words; each row is  tokens, breaks, targets, source, flags
//!                                 [token ids] [document starts] [a bit for each trained token] [labels, if its own]
//! index   u64 for each row: the word at which it starts
//! meta    JSON that describes the contents
//! tail    u64 each: words in rows, row count, bytes in meta, MAGIC; then the cache's checksum
//! ```

mod cache;
mod checksum;
mod lock;
pub(crate) mod sequence;

use std::fs::File;
use std::io::{BufWriter, Read, Seek, Write};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bytemuck::{cast_slice, pod_read_unaligned};
use memmap2::Mmap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use twox_hash::XxHash3_128;

pub use self::cache::cache_root;
pub(crate) use self::cache::{Cache, digest};
pub(crate) use self::lock::Lease;
use crate::store::sequence::{Sequence, UNTRAINED};

const MAGIC: u64 = u64::from_le_bytes(*b"stunero2");
const HEADER_WORDS: usize = 5;
const HAS_OWN_LABELS: u32 = 1;
const IS_UNDESIRABLE: u32 = 2;
const COUNTS_BYTES: usize = size_of::<[u64; 4]>();
const TAIL_BYTES: usize = COUNTS_BYTES + checksum::BYTES;

/// Tokenized rows. Every process that opens the same file shares its memory.
pub struct Dataset {
    map: Mmap,
    index: Range<usize>,
    metadata: Range<usize>,
    lease: Lease,
}

/// One row of a [`Dataset`].
#[derive(Clone, Copy)]
pub struct Row<'a> {
    tokens: &'a [u32],
    breaks: &'a [u32],
    trained: &'a [u32],
    labels: &'a [u32],
    target_count: u32,
    source: u32,
    is_desirable: bool,
}

impl Dataset {
    pub(crate) fn map(lease: Lease) -> Result<Self> {
        // SAFETY: a cache file gets its name only when it is complete, and is never written again.
        #[allow(unsafe_code)]
        let map = unsafe { Mmap::map(lease.file())? };
        let tail = map.len().checked_sub(TAIL_BYTES).context("the file is truncated")?;
        let counts: [u64; 4] = pod_read_unaligned(&map[tail..][..COUNTS_BYTES]);
        let [words, rows, metadata_bytes, magic] = counts.map(u128::from);
        ensure!(
            magic == MAGIC.into() && 4 * words + 8 * rows + metadata_bytes == tail as u128,
            "the file is damaged"
        );
        let index = 4 * words as usize..tail - metadata_bytes as usize;
        Ok(Self { metadata: index.end..tail, index, map, lease })
    }

    pub(crate) fn lease(&self) -> &Lease {
        &self.lease
    }

    pub fn len(&self) -> usize {
        self.index.len() / 8
    }

    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    /// # Panics
    /// If `index` is not below [`Self::len`].
    pub fn row(&self, index: usize) -> Row<'_> {
        let words = self.words_from(index);
        let (header, rest) = words.split_at(HEADER_WORDS);
        let length = header[0] as usize;
        let (tokens, rest) = rest.split_at(length);
        let (breaks, rest) = rest.split_at(header[1] as usize);
        let (trained, rest) = rest.split_at(length.div_ceil(32));
        let labels = if header[4] & HAS_OWN_LABELS == 0 { tokens } else { &rest[..length] };
        let is_desirable = header[4] & IS_UNDESIRABLE == 0;
        Row { tokens, breaks, trained, labels, target_count: header[2], source: header[3], is_desirable }
    }

    /// The [fingerprint](crate::Prepared::fingerprint) of the first `rows` rows alone, in the order of the file.
    ///
    /// # Panics
    /// If `rows` is above [`Self::len`].
    pub fn fingerprint_of_first(&self, rows: usize) -> String {
        let mut digest = XxHash3_128::new();
        for index in 0..rows {
            let (words, row) = (self.words_from(index), self.row(index));
            let own_labels = if words[4] & HAS_OWN_LABELS == 0 { 0 } else { row.labels.len() };
            let length = HEADER_WORDS + row.tokens.len() + row.breaks.len() + row.trained.len() + own_labels;
            digest.write(cast_slice(&words[..length]));
        }
        format!("{:032x}", digest.finish_128())
    }

    /// Returns the words from the start of a row to the end of all rows.
    fn words_from(&self, index: usize) -> &[u32] {
        let start: u64 = pod_read_unaligned(&self.map[self.index.clone()][8 * index..][..8]);
        cast_slice(&self.map[4 * start as usize..self.index.start])
    }

    pub(crate) fn metadata<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_slice(&self.map[self.metadata.clone()])?)
    }
}

impl<'a> Row<'a> {
    /// The token ids. There is at least one.
    pub fn tokens(&self) -> &'a [u32] {
        self.tokens
    }

    /// The ranges of [`Self::tokens`] that are documents. Attention stays inside one, and its positions start
    /// from 0.
    pub fn documents(&self) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let breaks = self.breaks.iter().map(|&start| start as usize);
        [0].into_iter()
            .chain(breaks.clone())
            .zip(breaks.chain([self.tokens.len()]))
            .map(|(start, end)| start..end)
    }

    /// Whether some position's label is not its token.
    pub fn has_own_labels(&self) -> bool {
        !std::ptr::eq(self.labels, self.tokens)
    }

    /// What the token before `position` is trained to predict: Hugging Face's unshifted `labels`. A document's
    /// first position has none.
    pub fn label(&self, position: usize) -> Option<u32> {
        (self.trained[position / 32] >> (position % 32) & 1 == 1).then(|| self.labels[position])
    }

    /// The number of positions that have a label.
    pub fn target_count(&self) -> usize {
        self.target_count as usize
    }

    /// An index into [`sources`](crate::Prepared::sources). A packed training row has that of its first document; evaluation
    /// rows never mix sources.
    pub fn source(&self) -> usize {
        self.source as usize
    }

    /// KTO's `label`. Rows of other kinds are all desirable.
    pub fn is_desirable(&self) -> bool {
        self.is_desirable
    }

    /// A copy of the tokens in `range`.
    pub(crate) fn slice(&self, range: Range<usize>) -> Sequence {
        let inside =
            self.breaks.iter().filter(|&&start| (range.start + 1..range.end).contains(&(start as usize)));
        Sequence {
            breaks: inside.map(|start| start - range.start as u32).collect(),
            tokens: self.tokens[range.clone()].to_vec(),
            labels: range.map(|position| self.label(position).unwrap_or(UNTRAINED)).collect(),
            source: self.source,
            is_undesirable: !self.is_desirable,
        }
    }
}

/// A row, encoded as the file stores it.
pub(crate) struct StoredRow(Vec<u32>);

impl From<&Sequence> for StoredRow {
    fn from(row: &Sequence) -> Self {
        let pairs = row.labels.iter().zip(&row.tokens);
        let has_own_labels =
            pairs.fold(false, |found, (&label, &token)| found | (label != token && label != UNTRAINED));
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        let flags = flag(has_own_labels, HAS_OWN_LABELS) | flag(row.is_undesirable, IS_UNDESIRABLE);
        let header: [usize; HEADER_WORDS] =
            [row.len(), row.breaks.len(), row.target_count(), row.source as usize, flags as usize];
        let mut words =
            Vec::with_capacity(HEADER_WORDS + row.len() + row.breaks.len() + row.len().div_ceil(32));
        words.extend(header.map(|value| value as u32));
        words.extend_from_slice(&row.tokens);
        words.extend_from_slice(&row.breaks);
        let bits =
            |labels: &[u32]| labels.iter().rfold(0, |bits, &label| bits << 1 | u32::from(label != UNTRAINED));
        words.extend(row.labels.chunks(32).map(bits));
        if has_own_labels {
            words.extend_from_slice(&row.labels);
        }
        Self(words)
    }
}

/// Writes a [`Dataset`]'s file in constant memory.
pub(crate) struct DatasetWriter {
    out: BufWriter<checksum::ChecksumWriter<File>>,
    /// The index is kept in an unnamed temporary file until all rows are written.
    index: BufWriter<File>,
    words: u64,
    rows: usize,
    digest: XxHash3_128,
}

impl DatasetWriter {
    fn new(out: checksum::ChecksumWriter<File>, scratch: File) -> Self {
        let (out, index) = (BufWriter::with_capacity(1 << 20, out), BufWriter::new(scratch));
        Self { out, index, words: 0, rows: 0, digest: XxHash3_128::new() }
    }

    pub(crate) fn push(&mut self, StoredRow(words): &StoredRow) -> std::io::Result<()> {
        self.index.write_all(&self.words.to_ne_bytes())?;
        self.out.write_all(cast_slice(words))?;
        self.digest.write(cast_slice(words));
        self.words += words.len() as u64;
        self.rows += 1;
        Ok(())
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    /// Makes the row that was pushed as number `order[i]` the file's row `i`.
    pub(crate) fn reorder(&mut self, order: &[u32]) -> std::io::Result<()> {
        let mut starts = vec![0u64; self.rows];
        self.index.rewind()?;
        self.index.get_mut().read_exact(bytemuck::cast_slice_mut(&mut starts))?;
        self.index.rewind()?;
        self.digest.write(cast_slice(order));
        order.iter().try_for_each(|&row| self.index.write_all(&starts[row as usize].to_ne_bytes()))
    }

    /// A hash of the rows so far and of their order.
    pub(crate) fn fingerprint(&self) -> String {
        format!("{:032x}", self.digest.finish_128())
    }

    pub(crate) fn finish(mut self, metadata: &impl Serialize) -> std::io::Result<()> {
        self.index.rewind()?;
        std::io::copy(self.index.get_mut(), &mut self.out)?;
        let metadata = serde_json::to_vec(metadata)?;
        self.out.write_all(&metadata)?;
        self.out.write_all(cast_slice(&[self.words, self.rows as u64, metadata.len() as u64, MAGIC]))?;
        self.out.into_inner()?.finish()?.sync_data()
    }
}
