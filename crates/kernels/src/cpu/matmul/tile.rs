//! The innermost loops of a product: six rows by one panel, summed in registers.
#![expect(unsafe_code)]
#![expect(clippy::needless_range_loop, reason = "fixed index ranges are what unrolls into registers")]

use super::engine::Output;
use crate::Dtype;
use crate::cpu::line::{line_of, plus};
use crate::cpu::simd::{Vector, prefetch};
use crate::host::Grid;

pub(super) const TILE_ROWS: usize = 6;
const CACHE_LINE_WORDS: usize = 16;

pub(super) struct Job {
    pub(super) left: Grid,
    pub(super) words: usize,
    pub(super) panels: Grid,
    pub(super) carried: Option<Grid>,
    pub(super) output: Output,
}

#[inline(always)]
pub(super) fn multiply<V: Vector, const PAIRS: bool>(job: &Job) {
    let (Grid { rows, cols, .. }, width) = (job.output.grid, V::LANES * V::TILE_VECTORS);
    assert!(job.left.rows == rows && cols <= job.panels.rows * width && job.words * width <= job.panels.cols);
    assert!(job.carried.is_none_or(|sums| (sums.rows, sums.cols, sums.dtype) == (rows, cols, Dtype::F32)));
    for row in (0..rows).step_by(TILE_ROWS) {
        for col in (0..cols).step_by(width) {
            match (cols - col).min(width).div_ceil(V::LANES) {
                1 => tile::<V, PAIRS, 1>(job, row, col),
                2 => tile::<V, PAIRS, 2>(job, row, col),
                3 if V::TILE_VECTORS >= 3 => tile::<V, PAIRS, 3>(job, row, col),
                _ if V::TILE_VECTORS >= 4 => tile::<V, PAIRS, 4>(job, row, col),
                _ => unreachable!("no tile is wider than its panel"),
            }
        }
    }
}

#[inline(always)]
fn tile<V: Vector, const PAIRS: bool, const VECTORS: usize>(job: &Job, row: usize, col: usize) {
    let Output { grid: out, scale, bias, addend } = job.output;
    let rows = (out.rows - row).min(TILE_ROWS);
    let whole = rows == TILE_ROWS && col + VECTORS * V::LANES <= out.cols;
    // These arrive while the sums are worked out.
    prefetch_tile(Some(out), row, col, VECTORS * V::LANES);
    prefetch_tile(addend, row, col, VECTORS * V::LANES);
    prefetch_tile(job.carried, row, col, VECTORS * V::LANES);

    let sums = sums::<V, PAIRS, VECTORS>(job, row, rows, col);

    if whole && scale == 1.0 && bias.is_none() && addend.is_none() {
        for i in 0..TILE_ROWS {
            for j in 0..VECTORS {
                let (mut value, col) = (sums[i][j], col + j * V::LANES);
                // SAFETY: the whole tile lies in the output, and `carried` is fp32 of the same shape.
                unsafe {
                    if let Some(carried) = job.carried {
                        value = value + V::load(carried.pointer(row + i, 0).cast::<f32>().add(col));
                    }
                    match out.dtype {
                        Dtype::Bf16 => value.store_bf16(out.pointer(row + i, 0).cast::<u16>().add(col)),
                        _ => value.store(out.pointer(row + i, 0).cast::<f32>().add(col)),
                    }
                }
            }
        }
        return;
    }
    // A copy, so that only this path indexes the sums with a variable and the loop above keeps them in registers.
    let sums = std::hint::black_box(sums);
    let bias = line_of(bias, 0);
    for i in 0..rows {
        let (carried, addend, out) =
            (line_of(job.carried, row + i), line_of(addend, row + i), out.line(row + i));
        for j in 0..VECTORS {
            let col = col + j * V::LANES;
            let product = plus(sums[i][j], carried, col) * V::splat(scale);
            out.store(col, plus(plus(product, bias, col), addend, col));
        }
    }
}

#[inline(always)]
fn prefetch_tile(grid: Option<Grid>, row: usize, col: usize, cols: usize) {
    let Some(grid) = grid else { return };
    for i in 0..TILE_ROWS {
        for byte in (0..cols * grid.dtype.bytes()).step_by(4 * CACHE_LINE_WORDS) {
            prefetch(grid.pointer(row + i, col).wrapping_add(byte));
        }
    }
}

/// Rows past the last repeat it, and are never stored.
#[inline(always)]
fn sums<V: Vector, const PAIRS: bool, const VECTORS: usize>(
    job: &Job,
    row: usize,
    rows: usize,
    col: usize,
) -> [[V; VECTORS]; TILE_ROWS] {
    let width = V::LANES * V::TILE_VECTORS;
    let mut left = [std::ptr::null::<f32>(); TILE_ROWS];
    for i in 0..TILE_ROWS {
        left[i] = job.left.pointer(row + i.min(rows - 1), 0).cast();
    }
    let next_rows = TILE_ROWS * job.left.stride * job.left.dtype.bytes();
    let panel = job.panels.pointer(col / width, 0).cast::<f32>();
    let mut sums = [[V::zero(); VECTORS]; TILE_ROWS];
    let mut word = 0;
    while word < job.words {
        for i in 0..TILE_ROWS {
            prefetch(left[i].wrapping_add(word).cast::<u8>().wrapping_add(next_rows));
        }
        let line_end = job.words.min(word + CACHE_LINE_WORDS);
        while word < line_end {
            let mut right = [V::zero(); VECTORS];
            for j in 0..VECTORS {
                // SAFETY: `multiply` checked that the panel exists and is `words` deep.
                right[j] = unsafe { V::load(panel.add(word * width + j * V::LANES)) };
            }
            for i in 0..TILE_ROWS {
                // SAFETY: a left operand's rows hold whole words.
                let a = V::splat(unsafe { left[i].add(word).read_unaligned() });
                for j in 0..VECTORS {
                    sums[i][j] = if PAIRS {
                        sums[i][j].add_pair_products(a, right[j])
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
