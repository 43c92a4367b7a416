//! The GEMM micro-kernel: six rows by one panel, accumulated in registers.
#![expect(unsafe_code)]
#![expect(clippy::needless_range_loop, reason = "fixed index ranges are what unrolls into registers")]

use super::gemm::Output;
use super::pack::widen;
use crate::Dtype;
use crate::cpu::raw_row::{optional_row, plus};
use crate::cpu::simd::{CACHE_LINE_BYTES, Vector, prefetch};
use crate::host::RawMatrix;

pub(in crate::cpu) const TILE_ROWS: usize = 6;
/// A strip of at most this many rows gets a tile of this height. With fewer, each multiply-add would wait for the last.
const SHORT_TILE_ROWS: usize = 4;
const CACHE_LINE_WORDS: usize = CACHE_LINE_BYTES / 4;

pub(super) struct TileArgs {
    pub(super) left: RawMatrix,
    /// Room for six rows of fp32. If this is given, `left` is bf16, and each strip of it is widened here.
    pub(super) widened: Option<RawMatrix>,
    pub(super) words: usize,
    pub(super) panels: RawMatrix,
    pub(super) partial_sums: Option<RawMatrix>,
    pub(super) output: Output,
    /// Whether the left operand and the output are too large to be in the core's caches already.
    pub(super) streaming: bool,
}

/// The rows of the left operand's next strip that one tile prefetches.
#[derive(Clone, Copy)]
struct Prefetch {
    first: *const u8,
    rows: usize,
    row_bytes: usize,
    /// The bytes of a row for each word of depth.
    word_bytes: usize,
}

impl Prefetch {
    const NONE: Self = Self { first: std::ptr::null(), rows: 0, row_bytes: 0, word_bytes: 0 };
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
    // A strip's tiles share the prefetching of the next strip, which spreads it over time.
    let share = if args.streaming { TILE_ROWS.div_ceil(cols.div_ceil(width).max(1)) } else { 0 };
    let row_bytes = args.left.stride * args.left.dtype.bytes();
    let word_bytes = if args.widened.is_some() { 2 } else { 4 };
    for row in (0..rows).step_by(TILE_ROWS) {
        let mut strip = args.left.with_rows(row..rows.min(row + TILE_ROWS));
        if let Some(widened) = args.widened {
            strip = widen::<V>(strip, widened);
        }
        let (short, mut prefetched) = (strip.rows <= SHORT_TILE_ROWS, 0);
        for col in (0..cols).step_by(width) {
            let first = args.left.pointer(row + TILE_ROWS + prefetched, 0);
            let next = Prefetch { first, rows: share.min(TILE_ROWS - prefetched), row_bytes, word_bytes };
            prefetched += next.rows;
            match (cols - col).min(width).div_ceil(V::LANES) {
                2 if short && V::TILE_VECTORS == 2 => {
                    tile::<V, PAIRS, SHORT_TILE_ROWS, 2>(args, strip, next, row, col)
                }
                4 if short && V::TILE_VECTORS == 4 => {
                    tile::<V, PAIRS, SHORT_TILE_ROWS, 4>(args, strip, next, row, col)
                }
                1 => tile::<V, PAIRS, TILE_ROWS, 1>(args, strip, next, row, col),
                2 => tile::<V, PAIRS, TILE_ROWS, 2>(args, strip, next, row, col),
                3 if V::TILE_VECTORS >= 3 => tile::<V, PAIRS, TILE_ROWS, 3>(args, strip, next, row, col),
                _ if V::TILE_VECTORS >= 4 => tile::<V, PAIRS, TILE_ROWS, 4>(args, strip, next, row, col),
                _ => unreachable!("no tile is wider than its panel"),
            }
        }
    }
}

#[inline(always)]
fn tile<V: Vector, const PAIRS: bool, const ROWS: usize, const VECTORS: usize>(
    args: &TileArgs,
    strip: RawMatrix,
    next: Prefetch,
    row: usize,
    col: usize,
) {
    let Output { matrix: out, scale, bias, addend } = args.output;
    if args.streaming {
        // These arrive in the cache while the tile is computed.
        prefetch_tile(Some(out), row, col, VECTORS * V::LANES);
        prefetch_tile(addend, row, col, VECTORS * V::LANES);
        prefetch_tile(args.partial_sums, row, col, VECTORS * V::LANES);
    }
    let panel = args.panels.pointer(col / (V::LANES * V::TILE_VECTORS), 0).cast();
    // SAFETY: `multiply` checked that the panel exists and is `words` deep.
    let mut sums = unsafe { sums::<V, PAIRS, ROWS, VECTORS>(strip, panel, args.words, next) };

    if strip.rows < ROWS || col + VECTORS * V::LANES > out.cols {
        // The sums are copied, so that only the edge indexes them with a variable and whole tiles stay in registers.
        return store_edge::<V, VECTORS>(args, row, col, &std::hint::black_box(sums));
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
        for i in 0..ROWS {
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
unsafe fn add_tile<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    matrix: Option<RawMatrix>,
    row: usize,
    col: usize,
    row_step: usize,
) {
    let Some(matrix) = matrix else { return };
    let (corner, stride) = (matrix.pointer(row, col), row_step * matrix.stride);
    for i in 0..ROWS {
        for j in 0..VECTORS {
            // SAFETY: the caller promises that the tile lies in the matrix.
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
    sums: &[[V; VECTORS]],
) {
    let Output { matrix: out, scale, bias, addend } = args.output;
    let bias = optional_row(bias, 0);
    for i in 0..(out.rows - row).min(sums.len()) {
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
    let (corner, row_bytes) = (matrix.pointer(row, col), matrix.stride * matrix.dtype.bytes());
    for line in 0..(cols * matrix.dtype.bytes()).div_ceil(CACHE_LINE_BYTES) {
        for i in 0..TILE_ROWS {
            prefetch(corner.wrapping_add(i * row_bytes + line * CACHE_LINE_BYTES));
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
    // SAFETY: the assertion shows that `left` has a row, and that the panel exists and is `words` deep.
    unsafe { sums::<V, PAIRS, TILE_ROWS, 4>(left, panels.pointer(panel, 0).cast(), words, Prefetch::NONE) }
}

/// Rows past `left`'s last repeat it.
///
/// # Safety
/// `left` has a row, and it and the panel are `words` deep.
#[inline(always)]
unsafe fn sums<V: Vector, const PAIRS: bool, const ROWS: usize, const VECTORS: usize>(
    left: RawMatrix,
    panel: *const f32,
    words: usize,
    next: Prefetch,
) -> [[V; VECTORS]; ROWS] {
    let mut rows = [std::ptr::null::<f32>(); ROWS];
    for i in 0..ROWS {
        rows[i] = left.pointer(i.min(left.rows - 1), 0).cast();
    }
    let mut sums = [[V::zero(); VECTORS]; ROWS];
    let mut word = 0;
    while word + CACHE_LINE_WORDS <= words {
        let mut address = next.first.wrapping_add(word * next.word_bytes);
        for _ in 0..next.rows {
            prefetch(address);
            // This keeps the compiler from unrolling a loop that mostly runs once.
            address = std::hint::black_box(address.wrapping_add(next.row_bytes));
        }
        macro_rules! unrolled {
            ($($step:literal)*) => {{ $(add_word::<V, PAIRS, ROWS, VECTORS>(&mut sums, &rows, panel, word + $step);)* }};
        }
        // SAFETY: the caller's promise covers these words.
        unsafe {
            // Loop overhead costs most when the core's other hardware thread takes half of the issue slots.
            if V::LANES >= 8 && VECTORS >= V::TILE_VECTORS {
                unrolled!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
            } else {
                for step in 0..CACHE_LINE_WORDS {
                    add_word::<V, PAIRS, ROWS, VECTORS>(&mut sums, &rows, panel, word + step);
                }
            }
        }
        word += CACHE_LINE_WORDS;
    }
    for word in word..words {
        // SAFETY: the caller promises that the rows and the panel are `words` deep.
        unsafe { add_word::<V, PAIRS, ROWS, VECTORS>(&mut sums, &rows, panel, word) };
    }
    sums
}

/// # Safety
/// The rows and the panel have this word.
#[inline(always)]
unsafe fn add_word<V: Vector, const PAIRS: bool, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    rows: &[*const f32; ROWS],
    panel: *const f32,
    word: usize,
) {
    let (width, vectors) = (V::LANES * V::TILE_VECTORS, VECTORS.min(V::TILE_VECTORS));
    let mut right = [V::zero(); VECTORS];
    for j in 0..vectors {
        // SAFETY: the caller promises that the panel has this word.
        right[j] = unsafe { V::load(panel.add(word * width + j * V::LANES)) };
    }
    for i in 0..ROWS {
        // SAFETY: the caller promises that the row has this word.
        let a = V::splat(unsafe { rows[i].add(word).read_unaligned() });
        for j in 0..vectors {
            sums[i][j] =
                if PAIRS { sums[i][j].dot_pairs(a, right[j]) } else { a.mul_add(right[j], sums[i][j]) };
        }
    }
}
