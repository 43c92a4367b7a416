//! Packs a GEMM's operands into words, one square of vectors at a time.
#![expect(unsafe_code)]

use super::gemm::Operand;
use crate::Dtype;
use crate::cpu::simd::{MAX_LANES, Vector, prefetch};
use crate::host::RawMatrix;

/// Writes a row of words per line. `to` has room for whole squares.
#[inline(always)]
pub(super) fn rows<V: Vector, const PAIRS: bool>(operand: Operand, to: RawMatrix) {
    let (lines, words) = padded_shape::<V, PAIRS>(operand);
    assert!(lines <= to.rows && 4 * words <= to.cols * to.dtype.bytes());
    let stride = to.stride * to.dtype.bytes() / 4;
    for (line, word) in corners::<V>(operand, lines, words) {
        let mut square = load_square::<V, PAIRS>(operand, line, word);
        if !operand.depth_along_rows {
            V::transpose(&mut square);
        }
        for (i, vector) in square[..V::LANES].iter().enumerate() {
            // SAFETY: the square lies within the padded shape, which was checked against `to`.
            unsafe { vector.store(to.pointer(0, 0).cast::<f32>().add((line + i) * stride + word)) };
        }
    }
}

/// Writes a row per panel, laid out [word, line]. `to` has room for whole squares.
#[inline(always)]
pub(super) fn panels<V: Vector, const PAIRS: bool>(operand: Operand, to: RawMatrix) {
    let ((lines, words), width) = (padded_shape::<V, PAIRS>(operand), V::LANES * V::TILE_VECTORS);
    assert!(lines <= to.rows * width && words * width <= to.cols && to.dtype == Dtype::F32);
    for (line, word) in corners::<V>(operand, lines, words) {
        let mut square = load_square::<V, PAIRS>(operand, line, word);
        if operand.depth_along_rows {
            V::transpose(&mut square);
        }
        let corner = to.pointer(line / width, word * width + line % width).cast::<f32>();
        for (i, vector) in square[..V::LANES].iter().enumerate() {
            // SAFETY: the square lies within the padded shape, which was checked against `to`.
            unsafe { vector.store(corner.add(i * width)) };
        }
    }
}

/// Returns the lines and words, rounded up to whole squares of the widest vector and of this one.
#[inline(always)]
fn padded_shape<V: Vector, const PAIRS: bool>(operand: Operand) -> (usize, usize) {
    let words = operand.depth().div_ceil(if PAIRS { 2 } else { 1 });
    (operand.lines().next_multiple_of(MAX_LANES), words.next_multiple_of(V::LANES))
}

/// Yields each square's first line and word, in the operand's memory order.
#[inline(always)]
fn corners<V: Vector>(operand: Operand, lines: usize, words: usize) -> impl Iterator<Item = (usize, usize)> {
    let (outer_end, inner_end) = if operand.depth_along_rows { (lines, words) } else { (words, lines) };
    let (mut outer, mut inner) = (0, 0);
    std::iter::from_fn(move || {
        let corner = if operand.depth_along_rows { (outer, inner) } else { (inner, outer) };
        let more = outer < outer_end && inner < inner_end;
        inner += V::LANES;
        if inner == inner_end {
            (outer, inner) = (outer + V::LANES, 0);
        }
        more.then_some(corner)
    })
}

/// Loads a square without transposing it: a vector per line if the depth runs along rows, and else one per word.
#[inline(always)]
fn load_square<V: Vector, const PAIRS: bool>(operand: Operand, line: usize, word: usize) -> [V; MAX_LANES] {
    let (matrix, per_word) = (operand.matrix, if PAIRS { 2 } else { 1 });
    let (row, col, height, width) = if operand.depth_along_rows {
        (line, word * per_word, V::LANES, V::LANES * per_word)
    } else {
        (word * per_word, line, V::LANES * per_word, V::LANES)
    };
    let interleave = PAIRS && !operand.depth_along_rows;
    if row + height > matrix.rows || col + width > matrix.cols {
        return load_edge::<V, PAIRS>(matrix, row, col, interleave);
    }
    let (corner, stride) = (matrix.pointer(row, col).cast_const(), matrix.stride * matrix.dtype.bytes());
    // The next rows are too far apart for the hardware prefetcher.
    for i in height..2 * height {
        prefetch(corner.wrapping_add(i * stride));
    }
    let mut square = [V::zero(); MAX_LANES];
    for (i, vector) in square[..V::LANES].iter_mut().enumerate() {
        // SAFETY: all `height` rows and `width` columns from the corner lie in the matrix.
        *vector = unsafe {
            if interleave {
                let first = corner.add(2 * i * stride);
                V::load_bf16(first.cast()).pair(V::load_bf16(first.add(stride).cast()))
            } else if PAIRS || matrix.dtype == Dtype::F32 {
                V::load(corner.add(i * stride).cast())
            } else {
                V::load_bf16(corner.add(i * stride).cast())
            }
        };
    }
    square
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
