//! Safetensors files that many processes fill at once, none of which holds a whole tensor.
//!
//! Every rank works out the same [`WeightLayout`]. Then, with a barrier between the steps: one rank
//! calls `create`; each rank writes its slices through a `writer` and syncs it; one rank calls `finish`.
//! The folder must be a new one that nobody reads yet, since the files are not complete until then.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::DecimalBytes;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde_json::{Map, Value, json};

use super::WeightWriter;
use crate::disk::{create_dir, write_json};
use crate::weights::crc32;
use crate::{Dtype, RawTensor};

/// The size of one file at most, as in transformers.
const MAX_SHARD_BYTES: u64 = 50_000_000_000;

/// The place of every tensor in the files of an export.
#[derive(Debug)]
pub struct WeightLayout {
    stem: String,
    /// The tensors that are written, in the order in which they were given.
    pub(super) tensors: Vec<(TensorLocation, Dtype)>,
    pub(super) copies: Vec<TensorLocation>,
    pub(super) shards: Vec<Shard>,
}

#[derive(Debug)]
pub(super) struct TensorLocation {
    pub name: String,
    pub bytes: usize,
    pub shard: usize,
    /// The offset of the data, counted from the end of the header.
    pub first_byte: u64,
}

#[derive(Debug)]
pub(super) struct Shard {
    pub name: String,
    pub header: Vec<u8>,
    data_bytes: u64,
}

impl WeightLayout {
    /// Lays out `STEM.safetensors`, or past 50 GB its shards and index. `tensors` are the names, shapes and types of
    /// those that are written, and `copies` keep their own. `metadata` goes into each file's header.
    pub fn new(
        stem: &str,
        tensors: impl IntoIterator<Item = (String, Vec<usize>, Dtype)>,
        copies: &[RawTensor],
        metadata: &[(&str, &str)],
    ) -> Self {
        Self::with_shard_limit(stem, tensors, copies, metadata, MAX_SHARD_BYTES)
    }

    pub(crate) fn with_shard_limit(
        stem: &str,
        tensors: impl IntoIterator<Item = (String, Vec<usize>, Dtype)>,
        copies: &[RawTensor],
        metadata: &[(&str, &str)],
        max_shard_bytes: u64,
    ) -> Self {
        let metadata: Value = [("format", "pt")].iter().chain(metadata).copied().collect();
        let empty_shard = || (Map::from_iter([("__metadata__".to_owned(), metadata.clone())]), 0);
        let raw = |(name, shape, dtype): (_, _, Dtype)| {
            (RawTensor { name, shape, element_type: dtype.element_type() }, dtype)
        };
        let (tensors, dtypes): (Vec<_>, Vec<_>) = tensors.into_iter().map(raw).unzip();
        let mut all: Vec<_> = tensors.into_iter().chain(copies.iter().cloned()).enumerate().collect();
        // The format allows no gaps, so only an order by falling width keeps every tensor aligned.
        all.sort_by_key(|(_, tensor)| Reverse(tensor.element_type.bitsize()));

        let (mut full, mut open, mut placed) = (Vec::new(), empty_shard(), BTreeMap::new());
        for (index, RawTensor { name, shape, element_type }) in all {
            let bytes = shape.iter().product::<usize>() * element_type.bitsize() / 8;
            if open.1 > 0 && open.1 + bytes as u64 > max_shard_bytes {
                full.push(std::mem::replace(&mut open, empty_shard()));
            }
            let (header, end) = &mut open;
            let first_byte = *end;
            *end += bytes as u64;
            let entry = json!({"dtype": element_type, "shape": shape, "data_offsets": [first_byte, *end]});
            header.insert(name.clone(), entry);
            placed.insert(index, TensorLocation { name, bytes, shard: full.len(), first_byte });
        }
        full.push(open);
        let mut tensors: Vec<_> = placed.into_values().collect();
        let copies = tensors.split_off(tensors.len() - copies.len());
        let tensors = tensors.into_iter().zip(dtypes).collect();

        let count = full.len();
        let shards = full.into_iter().zip(1..).map(|((header, data_bytes), number)| {
            let part = if count == 1 { String::new() } else { format!("-{number:05}-of-{count:05}") };
            Shard { name: format!("{stem}{part}.safetensors"), header: encode_header(header), data_bytes }
        });
        Self { stem: stem.to_owned(), tensors, copies, shards: shards.collect() }
    }

    /// The total size of the files.
    pub fn total_bytes(&self) -> u64 {
        self.shards.iter().map(Shard::bytes).sum()
    }

    /// Creates the files and preallocates them, so that a full disk fails now and not half way through.
    pub fn create(&self, dir: &Path) -> Result<()> {
        create_dir(dir)?;
        self.shards.iter().try_for_each(|shard| shard.create(dir)).with_context(|| {
            format!("cannot write {} to {}", DecimalBytes(self.total_bytes()), dir.display())
        })
    }

    /// Opens the files that [`Self::create`] made.
    pub fn writer(&self, dir: &Path) -> Result<WeightWriter<'_>> {
        WeightWriter::open(self, dir)
    }

    /// Each file's name and CRC-32, given the XOR of all writers' [`WeightWriter::partial_crc32s`].
    pub fn checksums(&self, partials: &[u32]) -> Vec<(PathBuf, u32)> {
        let whole = |(shard, partial): (&Shard, &u32)| {
            (shard.name.clone().into(), partial ^ crc32::partial(&shard.header, 0, shard.bytes()))
        };
        self.shards.iter().zip(partials).map(whole).collect()
    }

    /// Writes the index, if there are shards. Returns the names of all files.
    pub fn finish(&self, dir: &Path) -> Result<Vec<PathBuf>> {
        let mut names: Vec<PathBuf> = self.shards.iter().map(|shard| (&shard.name).into()).collect();
        if self.shards.len() > 1 {
            let index_name = format!("{}.safetensors.index.json", self.stem);
            write_json(&dir.join(&index_name), &self.index())?;
            names.push(index_name.into());
        }
        Ok(names)
    }

    fn index(&self) -> Value {
        let total_size: u64 = self.shards.iter().map(|shard| shard.data_bytes).sum();
        let tensors = self.tensors.iter().map(|(tensor, _)| tensor).chain(&self.copies);
        let files = tensors.map(|tensor| (tensor.name.as_str(), self.shards[tensor.shard].name.as_str()));
        json!({"metadata": {"total_size": total_size}, "weight_map": files.collect::<Value>()})
    }
}

/// The header's length, then the header, padded so that the data is aligned.
fn encode_header(header: Map<String, Value>) -> Vec<u8> {
    let mut text = Value::from(header).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

impl Shard {
    pub(super) fn bytes(&self) -> u64 {
        self.header.len() as u64 + self.data_bytes
    }

    fn create(&self, dir: &Path) -> Result<()> {
        let file = File::create_new(dir.join(&self.name))?;
        match fallocate(&file, FallocateFlags::empty(), 0, self.bytes()) {
            // Many network file systems cannot preallocate.
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => file.set_len(self.bytes())?,
            reserved => reserved?,
        }
        file.write_all_at(&self.header, 0)?;
        Ok(file.sync_all()?)
    }
}
