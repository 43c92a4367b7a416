//! Writes one rank's slices of tensors into the files of a [`WeightLayout`], and checksums them as it goes.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use anyhow::{Context, Result, ensure};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use rustix::fs::{Advice, fadvise};

use super::weight_layout::{Shard, TensorLocation, WeightLayout};
use crate::weights::crc32;
use crate::weights::dtype::CHUNK;
use crate::{Dtype, Weights};

/// A writer flushes and drops the file's pages each time it has written this much. Left alone, the page cache
/// would grow by as much as the optimizer takes, and finding those pages costs more than writing them.
const CACHED_BYTES: u64 = 32 << 20;
/// The bytes of a tensor that are copied at once.
const COPIED_BYTES: usize = 1 << 20;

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
    fn open(shard: &Shard, dir: &Path) -> Result<Self> {
        let path = dir.join(&shard.name);
        let file = OpenOptions::new().write(true).open(&path);
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { file, bytes: shard.bytes(), partial: 0.into(), written: 0.into() })
    }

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

impl<'a> WeightWriter<'a> {
    pub(super) fn open(layout: &'a WeightLayout, dir: &Path) -> Result<Self> {
        let files = layout.shards.iter().map(|shard| ChecksummedFile::open(shard, dir));
        Ok(Self { layout, files: files.collect::<Result<_>>()? })
    }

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
