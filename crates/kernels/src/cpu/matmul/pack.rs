//! Packs a GEMM's operands into words, one square of vectors at a time.
#![expect(unsafe_code)]

use super::gemm::{Operand, PANEL_MULTIPLE};
use crate::Dtype;
use crate::cpu::simd::{CACHE_LINE_BYTES, MAX_LANES, Vector, prefetch};
use crate::host::RawMatrix;

/// Widens a few rows of bf16 into `to`, which has room for whole vectors, and returns them there.
#[inline(always)]
pub(super) fn widen<V: Vector>(from: RawMatrix, to: RawMatrix) -> RawMatrix {
    assert!(
        from.dtype == Dtype::Bf16 && to.dtype == Dtype::F32 && from.rows <= to.rows && from.cols <= to.cols
    );
    let whole = from.cols - from.cols % PANEL_MULTIPLE;
    for row in 0..from.rows {
        let (source, target) = (from.pointer(row, 0).cast::<u16>(), to.pointer(row, 0).cast::<f32>());
        for first in (0..whole).step_by(PANEL_MULTIPLE) {
            for vector in 0..PANEL_MULTIPLE / V::LANES {
                let col = first + vector * V::LANES;
                // SAFETY: the vector ends by `whole`, and both rows are at least that long.
                unsafe { V::load_bf16(source.add(col)).store(target.add(col)) };
            }
        }
        for col in (whole..from.cols).step_by(V::LANES) {
            to.raw_row(row).store(col, from.raw_row(row).load::<V>(col));
        }
    }
    to.part(0..from.rows, 0..from.cols)
}

/// Writes a row of words per line. `to` has room for whole squares.
#[inline(always)]
pub(super) fn rows<V: Vector, const PAIRS: bool>(operand: Operand, to: RawMatrix) {
    let (lines, words) = padded_shape::<V, PAIRS>(operand);
    assert!(lines <= to.rows && 4 * words <= to.cols * to.dtype.bytes());
    let stride = to.stride * to.dtype.bytes() / 4;
    // SAFETY: the padded shape was checked against `to`.
    unsafe {
        match operand.depth_along_rows {
            true => squares::<V, PAIRS, true, false>(operand, to.pointer(0, 0).cast(), stride),
            false => squares::<V, PAIRS, false, false>(operand, to.pointer(0, 0).cast(), stride),
        }
    }
}

/// Writes a row per panel, laid out [word, line]. `to` has room for whole squares.
#[inline(always)]
pub(super) fn panels<V: Vector, const PAIRS: bool>(operand: Operand, to: RawMatrix) {
    let ((lines, words), width) = (padded_shape::<V, PAIRS>(operand), V::LANES * V::TILE_VECTORS);
    assert!(lines <= to.rows * width && words * width <= to.cols && to.dtype == Dtype::F32);
    // SAFETY: the padded shape was checked against `to`.
    unsafe {
        match operand.depth_along_rows {
            true => squares::<V, PAIRS, true, true>(operand, to.pointer(0, 0).cast(), to.stride),
            false => squares::<V, PAIRS, false, true>(operand, to.pointer(0, 0).cast(), to.stride),
        }
    }
}

/// Returns the lines and words, rounded up to whole squares of the widest vector and of this one.
#[inline(always)]
fn padded_shape<V: Vector, const PAIRS: bool>(operand: Operand) -> (usize, usize) {
    let words = operand.depth().div_ceil(if PAIRS { 2 } else { 1 });
    (operand.lines().next_multiple_of(MAX_LANES), words.next_multiple_of(V::LANES))
}

/// Packs all squares in the operand's memory order, as `PANELS` or as rows. `ALONG_ROWS` is its `depth_along_rows`.
///
/// # Safety
/// `to`, whose rows are `stride` words apart, has room for the padded shape.
#[inline(always)]
unsafe fn squares<V: Vector, const PAIRS: bool, const ALONG_ROWS: bool, const PANELS: bool>(
    operand: Operand,
    to: *mut f32,
    stride: usize,
) {
    let (matrix, (lines, words)) = (operand.matrix, padded_shape::<V, PAIRS>(operand));
    let (outer_end, inner_end) = if ALONG_ROWS { (lines, words) } else { (words, lines) };
    let (transposes, interleave) = (ALONG_ROWS == PANELS, PAIRS && !ALONG_ROWS);
    // A square covers this many of the matrix's rows and columns for each lane.
    let (tall, wide) = (1 + usize::from(interleave), 1 + usize::from(PAIRS && ALONG_ROWS));
    let (row_bytes, element_bytes) = (matrix.stride * matrix.dtype.bytes(), matrix.dtype.bytes());
    let width = V::LANES * V::TILE_VECTORS;
    let step = if PANELS { width } else { stride };
    for outer in (0..outer_end).step_by(V::LANES) {
        let (row, height) = (outer * tall, V::LANES * tall);
        let whole_cols = if row + height <= matrix.rows { matrix.cols } else { 0 };
        let mut inner = 0;
        while inner < inner_end {
            let (line, word) = if ALONG_ROWS { (outer, inner) } else { (inner, outer) };
            let offset = if PANELS {
                line / width * stride + word * width + line % width
            } else {
                line * stride + word
            };
            let (col, target) = (inner * wide, to.wrapping_add(offset));
            let corner = matrix.pointer(row, col).cast_const();
            if (col * element_bytes).is_multiple_of(CACHE_LINE_BYTES) {
                // The next rows are too far apart for the hardware prefetcher.
                for i in height..2 * height {
                    prefetch(corner.wrapping_add(i * row_bytes));
                }
            }
            // SAFETY: whatever is loaded ends by `whole_cols`, and whatever is stored lies within the padded shape.
            unsafe {
                if !PAIRS && transposes && matrix.dtype == Dtype::Bf16 && col + 2 * V::LANES <= whole_cols {
                    // Transposing bf16 as pairs does two squares for the shuffles of one.
                    let mut square = load_square::<V>(corner, row_bytes, false, false);
                    V::transpose(&mut square);
                    for (i, pairs) in square[..V::LANES].iter().enumerate() {
                        let (first, second) = pairs.unpair();
                        first.store(target.add(2 * i * step));
                        second.store(target.add((2 * i + 1) * step));
                    }
                    inner += 2 * V::LANES;
                    continue;
                }
                if col + V::LANES * wide > whole_cols {
                    store_square(
                        load_edge::<V, PAIRS>(matrix, row, col, interleave),
                        transposes,
                        target,
                        step,
                    );
                } else if !PAIRS && matrix.dtype == Dtype::Bf16 {
                    store_square(load_square::<V>(corner, row_bytes, true, false), transposes, target, step);
                } else {
                    store_square(
                        load_square::<V>(corner, row_bytes, false, interleave),
                        transposes,
                        target,
                        step,
                    );
                }
            }
            inner += V::LANES;
        }
    }
}

/// Loads a vector of words from each row, or of bf16 values to `widen`, or from each two rows to `interleave` them.
///
/// # Safety
/// All of those lie in one matrix.
#[inline(always)]
unsafe fn load_square<V: Vector>(
    corner: *const u8,
    row_bytes: usize,
    widen: bool,
    interleave: bool,
) -> [V; MAX_LANES] {
    let mut square = [V::zero(); MAX_LANES];
    for (i, vector) in square[..V::LANES].iter_mut().enumerate() {
        // SAFETY: the caller promises that these rows lie in one matrix.
        *vector = unsafe {
            if interleave {
                let first = corner.add(2 * i * row_bytes);
                V::load_bf16(first.cast()).pair(V::load_bf16(first.add(row_bytes).cast()))
            } else if widen {
                V::load_bf16(corner.add(i * row_bytes).cast())
            } else {
                V::load(corner.add(i * row_bytes).cast())
            }
        };
    }
    square
}

/// # Safety
/// `to` has room for `LANES` vectors that are `step` words apart.
#[inline(always)]
unsafe fn store_square<V: Vector>(mut square: [V; MAX_LANES], transpose: bool, to: *mut f32, step: usize) {
    if transpose {
        V::transpose(&mut square);
    }
    for (i, vector) in square[..V::LANES].iter().enumerate() {
        // SAFETY: the caller promises that `to` has room for this vector.
        unsafe { vector.store(to.add(i * step)) };
    }
}

/// Loads a square that overhangs the matrix, padded with zeros.
#[inline(always)]
fn load_edge<V: Vector, const PAIRS: bool>(
    matrix: RawMatrix,
    row: usize,
    col: usize,
    interleave: bool,
) -> [V; MAX_LANES] {
    let mut square = [V::zero(); MAX_LANES];
    for (vector, row) in
        square[..V::LANES].iter_mut().zip((row..matrix.rows).step_by(1 + usize::from(interleave)))
    {
        *vector = if interleave {
            let second = if row + 1 < matrix.rows { matrix.raw_row(row + 1).load(col) } else { V::zero() };
            matrix.raw_row(row).load::<V>(col).pair(second)
        } else if PAIRS {
            matrix.raw_row(row).load_pairs(col)
        } else {
            matrix.raw_row(row).load(col)
        };
    }
    square
}
