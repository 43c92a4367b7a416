//! Safetensors files that many processes fill at once, none of which holds a whole tensor.
//!
//! Every rank works out the same [`WeightLayout`]. Then, with a barrier between the steps: one rank
//! calls `create`; each rank writes its slices through a `writer` and syncs it; one rank calls `finish`.
//! The folder must be a new one that nobody reads yet, since the files are not complete until then.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use anyhow::{Context, Result, ensure};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use indicatif::DecimalBytes;
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use rustix::io::Errno;
use serde_json::{Map, Value, json};

use crate::disk::{create_dir, write_json};
use crate::weights::crc32;
use crate::weights::dtype::CHUNK;
use crate::{Dtype, RawTensor, Weights};

/// The size of one file at most, as in transformers.
const MAX_SHARD_BYTES: u64 = 50_000_000_000;
/// A writer flushes and drops the file's pages each time it has written this much. Left alone, the page cache
/// would grow by as much as the optimizer takes, and finding those pages costs more than writing them.
const CACHED_BYTES: u64 = 32 << 20;
/// The bytes of a tensor that are copied at once.
const COPIED_BYTES: usize = 1 << 20;

/// The place of every tensor in the files of an export.
#[derive(Debug)]
pub struct WeightLayout {
    stem: String,
    /// The tensors that are written, in the order in which they were given.
    tensors: Vec<(TensorLocation, Dtype)>,
    copies: Vec<TensorLocation>,
    shards: Vec<Shard>,
}

#[derive(Debug)]
struct TensorLocation {
    name: String,
    bytes: usize,
    shard: usize,
    /// The offset of the data, counted from the end of the header.
    first_byte: u64,
}

#[derive(Debug)]
struct Shard {
    name: String,
    header: Vec<u8>,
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
        let open = |shard: &Shard| {
            let path = dir.join(&shard.name);
            OpenOptions::new()
                .write(true)
                .open(&path)
                .with_context(|| format!("cannot open {}", path.display()))
        };
        let checksummed = |shard: &Shard| {
            Ok(ChecksummedFile {
                file: open(shard)?,
                bytes: shard.bytes(),
                partial: 0.into(),
                written: 0.into(),
            })
        };
        Ok(WeightWriter { layout: self, files: self.shards.iter().map(checksummed).collect::<Result<_>>()? })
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
    fn bytes(&self) -> u64 {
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

/// One rank's handle for writing to the files of a [`WeightLayout`].
#[derive(Debug)]
pub struct WeightWriter<'a> {
    layout: &'a WeightLayout,
    files: Vec<ChecksummedFile>,
}

/// A file, and the partial CRC of what this writer has written to it.
#[derive(Debug)]
struct ChecksummedFile {
    file: File,
    bytes: u64,
    partial: AtomicU32,
    written: AtomicU64,
}

impl ChecksummedFile {
    fn write_all_at(&self, piece: &[u8], at: u64) -> std::io::Result<()> {
        self.partial.fetch_xor(crc32::partial(piece, at, self.bytes), Relaxed);
        self.file.write_all_at(piece, at)?;
        let before = self.written.fetch_add(piece.len() as u64, Relaxed);
        if before % CACHED_BYTES + piece.len() as u64 >= CACHED_BYTES {
            self.file.sync_data()?;
            // A failure is harmless, since the data is already on the disk.
            let _ = fadvise(&self.file, 0, None, Advice::DontNeed);
        }
        Ok(())
    }
}

impl WeightWriter<'_> {
    /// Stores `values` as the elements from `first` on of the layout's tensor number `tensor`.
    pub fn write(&self, tensor: usize, first: usize, values: &[f32]) -> Result<()> {
        let WeightLayout { tensors, shards, .. } = self.layout;
        let (TensorLocation { name, bytes, shard, first_byte }, dtype) = &tensors[tensor];
        let len = bytes / dtype.size();
        ensure!(
            first + values.len() <= len,
            "`{name}` has {len} elements, not {} from {first} on",
            values.len()
        );
        let at = shards[*shard].header.len() as u64 + first_byte + (first * dtype.size()) as u64;
        write_floats(&self.files[*shard], at, *dtype, values)
            .with_context(|| format!("cannot write `{name}` to {}", shards[*shard].name))
    }

    /// Writes one rank's share of the layout's copies, which `source` holds. The `ranks` take turns.
    pub fn copy(&self, source: &Weights, rank: usize, ranks: usize) -> Result<()> {
        let WeightLayout { copies, shards, .. } = self.layout;
        let pieces = copies
            .iter()
            .flat_map(|copy| (0..copy.bytes).step_by(COPIED_BYTES).map(move |first| (copy, first)));
        let mut piece = Vec::new();
        for (TensorLocation { name, bytes, shard, first_byte }, first) in pieces.skip(rank).step_by(ranks) {
            piece.resize(COPIED_BYTES.min(bytes - first), 0);
            source.read_bytes(name, first, &mut piece)?;
            let at = shards[*shard].header.len() as u64 + first_byte + first as u64;
            self.files[*shard]
                .write_all_at(&piece, at)
                .with_context(|| format!("cannot write `{name}` to {}", shards[*shard].name))?;
        }
        Ok(())
    }

    /// Returns once what this rank wrote is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.files
            .iter()
            .try_for_each(|checksummed| checksummed.file.sync_data())
            .context("cannot write the weights to the disk")
    }

    /// Returns this writer's partial CRC of each file. They combine correctly only if every element is written
    /// exactly once.
    pub fn partial_crc32s(&self) -> Vec<u32> {
        self.files.iter().map(|checksummed| checksummed.partial.load(Relaxed)).collect()
    }
}

fn write_floats(file: &ChecksummedFile, first_byte: u64, dtype: Dtype, values: &[f32]) -> Result<()> {
    // A fold, unlike `all`, vectorizes.
    let finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
    ensure!(finite, "it holds values that are not finite; if training made them, lower --learning_rate");
    if dtype == Dtype::F32 {
        return Ok(file.write_all_at(bytemuck::cast_slice(values), first_byte)?);
    }
    let mut buffer = vec![0u16; values.len().min(CHUNK)];
    for (values, at) in values.chunks(CHUNK).zip((first_byte..).step_by(2 * CHUNK)) {
        let bits = &mut buffer[..values.len()];
        if dtype == Dtype::F16 {
            let halves = bits.reinterpret_cast_mut::<f16>();
            halves.convert_from_f32_slice(values);
            ensure!(
                !halves.iter().any(|half| half.is_infinite()),
                "it is too large for float16: use bfloat16"
            );
        } else {
            bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values);
        }
        file.write_all_at(bytemuck::cast_slice(bits), at)?;
    }
    Ok(())
}
