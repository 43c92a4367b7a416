//! A quantised right operand. It is decoded a strip at a time, and each strip is packed while it is in the cache.

use std::ops::Range;

use anyhow::Result;
use quant::Format;

use super::gemm::{Gemm, Operand, Panels};
use crate::cpu::raw_row::RawRow;
use crate::cpu::simd::{MAX_LANES, Vector, prefetch, vectorised};
use crate::cpu::threads::scratch;
use crate::host::RawMatrix;
use crate::{Dtype, Tensor};

/// The rows of a strip along which lines run. That is a whole number of squares, also of pairs.
const STRIP_DEPTH: usize = 2 * MAX_LANES;
/// The 4-bit codes in a u64.
const CODES_AT_ONCE: usize = 16;
/// The elements that the slower path decodes at once.
const BUFFER_LEN: usize = 128;
/// The rows that are fetched ahead, since they lie too far apart for the hardware prefetcher.
const PREFETCHED_ROWS: usize = 4;

/// A part of a quantised matrix. `depth_along_rows` is that of an [`Operand`].
#[derive(Clone, Copy)]
pub(super) struct QuantizedOperand {
    stored: RawMatrix,
    format: Format,
    /// The values are rounded to this dtype.
    dtype: Dtype,
    /// The index of the part's first element, and the elements from one row to the next.
    first: usize,
    stride: usize,
    pub(super) lines: usize,
    depth: usize,
    depth_along_rows: bool,
}

impl QuantizedOperand {
    /// Views matrix `index` of those that `stored` holds end to end.
    pub(super) fn new(
        (stored, format): (&Tensor, Format),
        index: usize,
        (lines, depth): (usize, usize),
        depth_along_rows: bool,
        dtype: Dtype,
    ) -> Self {
        let (first, stride) = (index * lines * depth, if depth_along_rows { depth } else { lines });
        Self { stored: RawMatrix::of(stored), format, dtype, first, stride, lines, depth, depth_along_rows }
    }

    pub(super) fn part(self, lines: Range<usize>, depth: Range<usize>) -> Self {
        assert!(lines.end <= self.lines && depth.end <= self.depth);
        let (row, col) =
            if self.depth_along_rows { (lines.start, depth.start) } else { (depth.start, lines.start) };
        Self { first: self.first + row * self.stride + col, lines: lines.len(), depth: depth.len(), ..self }
    }

    pub(super) fn pack(self, gemm: Gemm) -> Result<Panels> {
        let panels = gemm.panels(self.lines, self.depth)?;
        let (rows, cols, strip_rows) = match self.depth_along_rows {
            true => (self.lines, self.depth, gemm.panel_width.max(MAX_LANES)),
            false => (self.depth, self.lines, STRIP_DEPTH),
        };
        // An odd number of cache lines keeps the rows from competing for the same sets.
        let buffer = scratch(strip_rows, (cols.div_ceil(2 * MAX_LANES) | 1) * 2 * MAX_LANES, gemm.dtype())?;
        for first_row in (0..rows).step_by(strip_rows) {
            let strip = RawMatrix::of(&buffer).part(0..strip_rows.min(rows - first_row), 0..cols);
            vectorised!(gemm.isa, V => self.decode::<V>(first_row, strip));
            let (line, depth) = if self.depth_along_rows { (first_row, 0) } else { (0, first_row) };
            let operand = Operand { matrix: strip, depth_along_rows: self.depth_along_rows };
            gemm.pack_into(operand, panels.starting_at(line, depth));
        }
        Ok(panels)
    }

    #[inline(always)]
    fn decode<V: Vector>(self, first_row: usize, strip: RawMatrix) {
        let (format, stored): (_, &[u8]) = (self.format, bytemuck::cast_slice(self.stored.row::<u32>(0)));
        // A store to a bf16 strip rounds by itself.
        let rounds = self.dtype != strip.dtype;
        for row in 0..strip.rows {
            let first = self.first + (first_row + row) * self.stride;
            self.prefetch(stored, first + PREFETCHED_ROWS * self.stride, strip.cols);
            let (out, mut col) = (strip.raw_row(row), 0);
            while col < out.len() {
                let (super_block, index) = format.locate(stored, first + col);
                let in_block = format.block_len() - (index & (format.block_len() - 1));
                let len = in_block.min(BUFFER_LEN).min(out.len() - col);
                let part = out.part(col..col + len);
                if format.codebook.bits() == 4 && (index | len).is_multiple_of(CODES_AT_ONCE) {
                    let scale = format.scale(super_block, index).value();
                    look_up::<V>(format.codebook.values(), scale, rounds, &super_block[index / 2..], part);
                } else {
                    let mut values = [0.0; BUFFER_LEN];
                    format.decode(super_block, index, &mut values[..len]);
                    for col in part.columns::<V>() {
                        let value = V::from_slice(&values[col..]);
                        part.store(col, if rounds { value.rounded_to_bf16() } else { value });
                    }
                }
                col += len;
            }
        }
    }

    /// Asks for the codes of `len` elements from `first` on, which may lie past the end, and for their scales.
    #[inline(always)]
    fn prefetch(self, stored: &[u8], first: usize, len: usize) {
        let (format, shift) = (self.format, self.format.super_block_len().trailing_zeros());
        let super_block = |element: usize| (element >> shift) * format.super_block_bytes();
        let code = |element: usize| {
            super_block(element) + (element & ((1 << shift) - 1)) * format.codebook.bits() / 8
        };
        for byte in (code(first)..code(first + len) + 64).step_by(64) {
            prefetch(stored.as_ptr().wrapping_add(byte));
        }
        prefetch(stored.as_ptr().wrapping_add(super_block(first) + format.code_bytes()));
    }
}

/// Decodes 4-bit codes of one block. Only the sixteen values are scaled and rounded, and not each element.
#[inline(always)]
fn look_up<V: Vector>(values: &[f32], scale: f32, rounds: bool, codes: &[u8], out: RawRow) {
    let mut table = [0.0; 16];
    for code in (0..table.len()).step_by(V::LANES) {
        let scaled = V::from_slice(&values[code..]) * V::splat(scale);
        (if rounds { scaled.rounded_to_bf16() } else { scaled }).to_slice(&mut table[code..]);
    }
    let (words, _) = codes.as_chunks::<{ CODES_AT_ONCE / 2 }>();
    for (word, first) in words.iter().zip((0..out.len()).step_by(CODES_AT_ONCE)) {
        for lane in (0..CODES_AT_ONCE).step_by(V::LANES) {
            out.store(first + lane, V::look_up(&table, u64::from_le_bytes(*word) >> (4 * lane)));
        }
    }
}
