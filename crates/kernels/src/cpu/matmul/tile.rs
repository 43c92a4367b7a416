//! The GEMM micro-kernel: six rows by one panel, accumulated in registers.
#![expect(unsafe_code)]
#![expect(clippy::needless_range_loop, reason = "fixed index ranges are what unrolls into registers")]

use super::gemm::Output;
use crate::Dtype;
use crate::cpu::raw_row::{optional_row, plus};
use crate::cpu::simd::{Vector, prefetch};
use crate::host::RawMatrix;

pub(in crate::cpu) const TILE_ROWS: usize = 6;
const CACHE_LINE_WORDS: usize = 16;

pub(super) struct TileArgs {
    pub(super) left: RawMatrix,
    pub(super) words: usize,
    pub(super) panels: RawMatrix,
    pub(super) partial_sums: Option<RawMatrix>,
    pub(super) output: Output,
    /// Whether the left operand and the output are too large to be in the core's caches already.
    pub(super) streaming: bool,
}

#[inline(always)]
pub(super) fn multiply<V: Vector, const PAIRS: bool>(args: &TileArgs) {
    let (RawMatrix { rows, cols, .. }, width) = (args.output.matrix, V::LANES * V::TILE_VECTORS);
    assert!(
        args.left.rows == rows && cols <= args.panels.rows * width && args.words * width <= args.panels.cols
    );
    assert!(
        args.partial_sums.is_none_or(|sums| (sums.rows, sums.cols, sums.dtype) == (rows, cols, Dtype::F32))
    );
    assert!(args.output.addend.is_none_or(|addend| (addend.rows, addend.cols) == (rows, cols)));
    assert!(args.output.bias.is_none_or(|bias| (bias.rows, bias.cols) == (1, cols)));
    for row in (0..rows).step_by(TILE_ROWS) {
        for col in (0..cols).step_by(width) {
            match (cols - col).min(width).div_ceil(V::LANES) {
                1 => tile::<V, PAIRS, 1>(args, row, col),
                2 => tile::<V, PAIRS, 2>(args, row, col),
                3 if V::TILE_VECTORS >= 3 => tile::<V, PAIRS, 3>(args, row, col),
                _ if V::TILE_VECTORS >= 4 => tile::<V, PAIRS, 4>(args, row, col),
                _ => unreachable!("no tile is wider than its panel"),
            }
        }
    }
}

#[inline(always)]
fn tile<V: Vector, const PAIRS: bool, const VECTORS: usize>(args: &TileArgs, row: usize, col: usize) {
    let Output { matrix: out, scale, bias, addend } = args.output;
    let rows = (out.rows - row).min(TILE_ROWS);
    if args.streaming {
        // These arrive in the cache while the tile is computed.
        prefetch_tile(Some(out), row, col, VECTORS * V::LANES);
        prefetch_tile(addend, row, col, VECTORS * V::LANES);
        prefetch_tile(args.partial_sums, row, col, VECTORS * V::LANES);
    }
    let panel = args.panels.pointer(col / (V::LANES * V::TILE_VECTORS), 0).cast();
    // SAFETY: `multiply` checked that the panel exists and is `words` deep.
    let mut sums = unsafe {
        sums::<V, PAIRS, VECTORS>(args.left.with_rows(row..row + rows), panel, args.words, args.streaming)
    };

    if rows < TILE_ROWS || col + VECTORS * V::LANES > out.cols {
        return store_edge::<V, VECTORS>(args, row, col, sums);
    }
    // SAFETY: the whole tile lies in the output, and `multiply` checked the shapes of the others against that.
    unsafe {
        add_tile(&mut sums, args.partial_sums, row, col, 1);
        if scale != 1.0 {
            for sum in sums.as_flattened_mut() {
                *sum = *sum * V::splat(scale);
            }
        }
        add_tile(&mut sums, bias, 0, col, 0);
        add_tile(&mut sums, addend, row, col, 1);
        let corner = out.pointer(row, col);
        for i in 0..TILE_ROWS {
            for j in 0..VECTORS {
                match out.dtype {
                    Dtype::Bf16 => {
                        sums[i][j].store_bf16(corner.cast::<u16>().add(i * out.stride + j * V::LANES))
                    }
                    _ => sums[i][j].store(corner.cast::<f32>().add(i * out.stride + j * V::LANES)),
                }
            }
        }
    }
}

/// Adds the tile of `matrix` at `row` and `col`. With a `row_step` of 0, that is one row for all.
///
/// # Safety
/// The tile lies in the matrix.
#[inline(always)]
unsafe fn add_tile<V: Vector, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; TILE_ROWS],
    matrix: Option<RawMatrix>,
    row: usize,
    col: usize,
    row_step: usize,
) {
    let Some(matrix) = matrix else { return };
    let (corner, stride) = (matrix.pointer(row, col), row_step * matrix.stride);
    for i in 0..TILE_ROWS {
        for j in 0..VECTORS {
            // SAFETY: the caller's promise.
            sums[i][j] = sums[i][j]
                + unsafe {
                    match matrix.dtype {
                        Dtype::Bf16 => V::load_bf16(corner.cast::<u16>().add(i * stride + j * V::LANES)),
                        _ => V::load(corner.cast::<f32>().add(i * stride + j * V::LANES)),
                    }
                };
        }
    }
}

/// Finishes and stores a tile that overhangs the output.
#[inline(always)]
fn store_edge<V: Vector, const VECTORS: usize>(
    args: &TileArgs,
    row: usize,
    col: usize,
    sums: [[V; VECTORS]; TILE_ROWS],
) {
    let Output { matrix: out, scale, bias, addend } = args.output;
    // The sums are copied, so that only this path indexes them with a variable and the others keep them in registers.
    let (sums, bias) = (std::hint::black_box(sums), optional_row(bias, 0));
    for i in 0..(out.rows - row).min(TILE_ROWS) {
        let partial_sums = optional_row(args.partial_sums, row + i);
        let addend = optional_row(addend, row + i);
        let out = out.raw_row(row + i);
        for j in 0..VECTORS {
            let col = col + j * V::LANES;
            let product = plus(sums[i][j], partial_sums, col) * V::splat(scale);
            out.store(col, plus(plus(product, bias, col), addend, col));
        }
    }
}

#[inline(always)]
fn prefetch_tile(matrix: Option<RawMatrix>, row: usize, col: usize, cols: usize) {
    let Some(matrix) = matrix else { return };
    for i in 0..TILE_ROWS {
        for byte in (0..cols * matrix.dtype.bytes()).step_by(4 * CACHE_LINE_WORDS) {
            prefetch(matrix.pointer(row + i, col).wrapping_add(byte));
        }
    }
}

/// Multiplies up to six rows of a left operand by one whole panel, for a caller with its own epilogue. Only the first
/// `V::TILE_VECTORS` of each row count.
#[inline(always)]
pub(in crate::cpu) fn whole_tile<V: Vector, const PAIRS: bool>(
    left: RawMatrix,
    panels: RawMatrix,
    panel: usize,
) -> [[V; 4]; TILE_ROWS] {
    let words = (left.cols * left.dtype.bytes()).div_ceil(4);
    assert!(left.rows > 0 && panel < panels.rows && words * V::LANES * V::TILE_VECTORS <= panels.cols);
    // SAFETY: checked just above.
    unsafe { sums::<V, PAIRS, 4>(left, panels.pointer(panel, 0).cast(), words, false) }
}

/// Rows past `left`'s last repeat it. If `streaming`, the six rows after these are fetched meanwhile.
///
/// # Safety
/// `left` has a row, and it and the panel are `words` deep.
#[inline(always)]
unsafe fn sums<V: Vector, const PAIRS: bool, const VECTORS: usize>(
    left: RawMatrix,
    panel: *const f32,
    words: usize,
    streaming: bool,
) -> [[V; VECTORS]; TILE_ROWS] {
    let (width, vectors) = (V::LANES * V::TILE_VECTORS, VECTORS.min(V::TILE_VECTORS));
    let mut rows = [std::ptr::null::<f32>(); TILE_ROWS];
    for i in 0..TILE_ROWS {
        rows[i] = left.pointer(i.min(left.rows - 1), 0).cast();
    }
    let next_rows = TILE_ROWS * left.stride * left.dtype.bytes();
    let mut sums = [[V::zero(); VECTORS]; TILE_ROWS];
    let mut word = 0;
    while word < words {
        let mut end = words;
        if streaming {
            end = words.min(word + CACHE_LINE_WORDS);
            for i in 0..TILE_ROWS {
                prefetch(rows[i].wrapping_add(word).cast::<u8>().wrapping_add(next_rows));
            }
        }
        while word < end {
            let mut right = [V::zero(); VECTORS];
            for j in 0..vectors {
                // SAFETY: the caller's promise.
                right[j] = unsafe { V::load(panel.add(word * width + j * V::LANES)) };
            }
            for i in 0..TILE_ROWS {
                // SAFETY: the caller's promise.
                let a = V::splat(unsafe { rows[i].add(word).read_unaligned() });
                for j in 0..vectors {
                    sums[i][j] = if PAIRS {
                        sums[i][j].dot_pairs(a, right[j])
                    } else {
                        a.mul_add(right[j], sums[i][j])
                    };
                }
            }
            word += 1;
        }
    }
    sums
}
