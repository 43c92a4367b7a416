//! gpt-oss's experts in MXFP4.

use std::array::from_fn;
use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use quant::{Codebook, Format, Scale, power_of_two};
use safetensors::Dtype as ElementType;

use super::{Codes, block_ends};
use crate::weights::file_tensor::FileTensor;
use crate::weights::split_over_tensors;

/// A block has this many elements, two to a byte, and one scale.
const MXFP4_BLOCK: usize = Format::MXFP4.block_len();
/// The value of each code, by the byte of its scale.
static SCALED_E2M1: LazyLock<[[f32; 16]; 256]> = LazyLock::new(|| {
    from_fn(|scale| from_fn(|code| Codebook::E2m1.values()[code] * power_of_two(scale as u8)))
});

/// Stacked matrices of 4-bit floats. Each is stored transposed, with its blocks along the stored rows.
#[derive(Debug)]
pub(in crate::weights) struct Mxfp4 {
    /// [experts, rows, cols], as decoded.
    shape: [usize; 3],
    blocks: FileTensor,
    scales: FileTensor,
}

/// One expert's stored bytes. A decoded row takes an element of each stored one, so it cannot be read by itself.
#[derive(Debug, Default)]
pub(in crate::weights) struct LastExpert {
    /// Where its tensor lies, and its index there.
    key: Option<((usize, u64), usize)>,
    blocks: Vec<u8>,
    scales: Vec<u8>,
    /// The index of the strip of `MXFP4_BLOCK` rows that `decoded` holds.
    strip: Option<usize>,
    decoded: Vec<f32>,
}

impl LastExpert {
    /// Decodes one of the expert's `strips`. Each column of a strip is one stored block.
    fn decode(&mut self, strip: usize, strips: usize) {
        if self.strip.replace(strip) == Some(strip) {
            return;
        }
        let cols = self.scales.len() / strips;
        self.decoded.resize(MXFP4_BLOCK * cols, 0.0);
        let (blocks, _) = self.blocks.as_chunks::<{ MXFP4_BLOCK / 2 }>();
        for col in 0..cols {
            let values = &SCALED_E2M1[usize::from(self.scales[col * strips + strip])];
            for (pair, &byte) in blocks[col * strips + strip].iter().enumerate() {
                self.decoded[2 * pair * cols + col] = values[usize::from(byte & 15)];
                self.decoded[(2 * pair + 1) * cols + col] = values[usize::from(byte >> 4)];
            }
        }
    }
}

impl Mxfp4 {
    pub(super) fn new(blocks: FileTensor, scales: FileTensor) -> Result<Self> {
        let is_bytes = [&blocks, &scales].iter().all(|tensor| tensor.element_type() == ElementType::U8);
        match *scales.shape() {
            [experts @ (1..), cols @ (1..), groups @ (1..)]
                if is_bytes && blocks.shape() == [experts, cols, groups, MXFP4_BLOCK / 2] =>
            {
                Ok(Self { shape: [experts, groups * MXFP4_BLOCK, cols], blocks, scales })
            }
            _ => bail!(
                "its blocks are {:?} and its scales {:?}, which is not MXFP4",
                blocks.shape(),
                scales.shape()
            ),
        }
    }

    pub(in crate::weights) fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// `elements` count along the stored matrices, which are [out, in].
    pub(in crate::weights) fn codes(&self, elements: Range<usize>) -> Result<Codes> {
        let scales = self.scales.bytes(elements.start / MXFP4_BLOCK..elements.end.div_ceil(MXFP4_BLOCK))?;
        Ok(Codes {
            codebook: Codebook::E2m1,
            codes: super::read_4bit(&self.blocks, elements.clone(), |byte| [byte & 15, byte >> 4])?,
            blocks: block_ends(elements, MXFP4_BLOCK).zip(scales.into_iter().map(Scale::Exponent)).collect(),
        })
    }

    /// `last` keeps the expert that was read last, since the next read is likely to go on with it.
    pub(in crate::weights) fn read(
        &self,
        last: &mut LastExpert,
        first: usize,
        out: &mut [f32],
    ) -> Result<()> {
        let [_, rows, cols] = self.shape;
        for (strip, start, range) in split_over_tensors(MXFP4_BLOCK * cols, first, out.len()) {
            let strips = rows / MXFP4_BLOCK;
            self.fetch(strip / strips, last)?;
            last.decode(strip % strips, strips);
            let len = range.len();
            out[range].copy_from_slice(&last.decoded[start..start + len]);
        }
        Ok(())
    }

    fn fetch(&self, expert: usize, last: &mut LastExpert) -> Result<()> {
        let (key, len) = ((self.blocks.place(), expert), self.shape[1] * self.shape[2]);
        if last.key.take() != Some(key) {
            last.strip = None;
            last.blocks.resize(len / 2, 0);
            last.scales.resize(len / MXFP4_BLOCK, 0);
            self.blocks.read_bytes(expert * len / 2, &mut last.blocks)?;
            self.scales.read_bytes(expert * len / MXFP4_BLOCK, &mut last.scales)?;
        }
        last.key = Some(key);
        Ok(())
    }
}
