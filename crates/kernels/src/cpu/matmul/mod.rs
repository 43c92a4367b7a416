//! Matrix multiplication (GEMM), blocked for the caches.
//!
//! A block of the right operand is packed into panels and stays in L2. The left operand passes over it six rows at a
//! time, and is read in place whenever its rows run along k. Without bf16 instructions, each such strip is widened in
//! L1. The epilogue applies the bias, the residual and rounding to each tile as it leaves the registers. A quantised
//! right operand is decoded as it is packed.

mod gemm;
pub(super) mod grouped;
mod pack;
mod quantized;
mod tile;

use std::ops::Range;

use anyhow::Result;
use gemm::Left;
pub(super) use gemm::{Gemm, Operand, Output, PANEL_MULTIPLE, Panels};
use quantized::QuantizedOperand;
pub(super) use tile::{TILE_ROWS, whole_tile};

use super::Cpu;
use super::threads::scratch;
use crate::host::RawMatrix;
use crate::{Dtype, Matmul};

/// The most depth in a block. A deeper block revisits the output less, and a wider one the left operand.
const BLOCK_DEPTH: usize = 1024;
/// Right blocks start at multiples of this many columns, or of a wider panel's. That is a cache line of bf16.
const BLOCK_COLS_MULTIPLE: usize = 32;
/// The bytes of a left operand that are packed at once. They should stay in the last-level cache.
const LEFT_BLOCK_BYTES: usize = 4 << 20;
/// The cost of packing the right operand is spread over at least this many rows, however deep they are.
const LEFT_BLOCK_MIN_ROWS: usize = 1020;
/// A left block that would take more than this when packed, as one with a vocabulary for its depth does, is
/// packed a depth block at a time instead.
const LEFT_BLOCK_MAX_BYTES: usize = 16 << 20;
/// Such a left block is multiplied by as many columns at once as have this many bytes of sums.
const SUMS_BYTES: usize = 3 << 20;
/// Below this many multiply-adds, waking another thread costs more than it saves.
const TASK_MIN_MULTIPLY_ADDS: usize = 1 << 21;

pub(super) fn matmul(cpu: &Cpu, op: Matmul) -> Result<()> {
    let (_, n, k) = op.dimensions();
    let right = match op.b_format {
        Some(format) => {
            Right::Quantized(QuantizedOperand::new((op.b, format), 0, (n, k), op.transpose_b, op.a.dtype()))
        }
        None => Right::Dense(Operand { matrix: RawMatrix::of(op.b), depth_along_rows: op.transpose_b }),
    };
    let product = Product {
        left: Operand { matrix: RawMatrix::of(op.a), depth_along_rows: !op.transpose_a },
        right,
        output: Output {
            matrix: RawMatrix::of(op.out),
            scale: op.scale,
            bias: op.bias.map(RawMatrix::of),
            addend: op.addend.map(RawMatrix::of),
        },
    };
    let (gemm, block_bytes) = (Gemm::new(cpu.isa, op.a.dtype()), cpu.right_block_bytes);
    let tasks =
        product.split(cpu.threads.count().min(product.multiply_adds() / TASK_MIN_MULTIPLY_ADDS).max(1));
    cpu.threads.parallel_for(tasks.len(), &|index| tasks[index].run(gemm, block_bytes))
}

/// The operands of one GEMM, or of a part of one.
#[derive(Clone, Copy)]
struct Product {
    left: Operand,
    right: Right,
    output: Output,
}

#[derive(Clone, Copy)]
enum Right {
    Dense(Operand),
    Quantized(QuantizedOperand),
}

impl Right {
    fn lines(self) -> usize {
        match self {
            Self::Dense(operand) => operand.lines(),
            Self::Quantized(operand) => operand.lines,
        }
    }

    fn part(self, lines: Range<usize>, depth: Range<usize>) -> Self {
        match self {
            Self::Dense(operand) => Self::Dense(operand.part(lines, depth)),
            Self::Quantized(operand) => Self::Quantized(operand.part(lines, depth)),
        }
    }

    fn pack(self, gemm: Gemm) -> Result<Panels> {
        match self {
            Self::Dense(operand) => gemm.pack_right(operand),
            Self::Quantized(operand) => operand.pack(gemm),
        }
    }
}

impl Product {
    fn multiply_adds(&self) -> usize {
        self.left.lines() * self.right.lines() * self.left.depth()
    }

    /// Splits the output into at most `tasks` parts.
    fn split(&self, tasks: usize) -> Vec<Self> {
        let (m, n, k) = (self.left.lines(), self.right.lines(), self.left.depth());
        let (row_parts, col_parts) = factor(tasks, m, n);
        let part = |task: usize| {
            let rows = nth_part(m, TILE_ROWS, task / col_parts, row_parts);
            let cols = nth_part(n, PANEL_MULTIPLE, task % col_parts, col_parts);
            (!rows.is_empty() && !cols.is_empty()).then(|| Self {
                left: self.left.part(rows.clone(), 0..k),
                right: self.right.part(cols.clone(), 0..k),
                output: self.output.part(rows, cols),
            })
        };
        (0..tasks).filter_map(part).collect()
    }

    /// Runs it on this thread, a block of the left operand at a time.
    fn run(&self, gemm: Gemm, block_bytes: usize) -> Result<()> {
        let Self { left, right, output } = *self;
        let (m, n, k) = (left.lines(), right.lines(), left.depth());
        let max_rows = (LEFT_BLOCK_BYTES / (4 * gemm.words(k))).max(LEFT_BLOCK_MIN_ROWS) * 5 / 4;
        blocks(m, TILE_ROWS, max_rows).try_for_each(|rows| {
            by_right_blocks(gemm, block_bytes, left.part(rows.clone(), 0..k), right, output.part(rows, 0..n))
        })
    }
}

/// Factors `tasks` into parts of the rows and of the columns, so that the largest task is as cheap as possible.
fn factor(tasks: usize, m: usize, n: usize) -> (usize, usize) {
    // Fetching and packing one line of an operand takes as long as multiplying it by about this many others.
    const PACKING_COST: usize = 16;
    let cost = |&(row_parts, col_parts): &(usize, usize)| {
        let rows = m.div_ceil(row_parts).next_multiple_of(TILE_ROWS);
        let cols = n.div_ceil(col_parts).next_multiple_of(PANEL_MULTIPLE);
        rows * cols + PACKING_COST * (rows + cols)
    };
    let factors =
        (1..=tasks).filter(|parts| tasks.is_multiple_of(*parts)).map(|parts| (parts, tasks / parts));
    factors.min_by_key(cost).unwrap_or((1, 1))
}

/// Splits `0..len` into `parts` nearly equal ranges that start at multiples of `unit`, and returns range `index`.
fn nth_part(len: usize, unit: usize, index: usize, parts: usize) -> Range<usize> {
    let bound = |index: usize| (len.div_ceil(unit) * index / parts * unit).min(len);
    bound(index)..bound(index + 1)
}

/// Splits `0..len` into as few such ranges as keep each near `max_len` or under it.
fn blocks(len: usize, unit: usize, max_len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let parts = len.div_ceil(unit).div_ceil((max_len / unit).max(1));
    (0..parts).map(move |index| nth_part(len, unit, index, parts))
}

fn by_right_blocks(
    gemm: Gemm,
    block_bytes: usize,
    left: Operand,
    right: Right,
    output: Output,
) -> Result<()> {
    let (m, k) = (left.lines(), left.depth());
    let widens = gemm.widens(left);
    let pack_left =
        |left: Operand| if widens { Ok(Left::in_place(left.matrix)) } else { gemm.pack_left(left) };
    let whole = (4 * m * gemm.words(k) <= LEFT_BLOCK_MAX_BYTES).then(|| pack_left(left)).transpose()?;
    let depths = blocks(k, PANEL_MULTIPLE, BLOCK_DEPTH);
    let deepest = depths.clone().map(|depth| depth.len()).max().unwrap_or(k);
    let widened = widens.then(|| gemm.left_scratch(TILE_ROWS, deepest)).transpose()?;
    let widened = widened.as_ref().map(RawMatrix::of);
    let block_cols = block_bytes / (4 * gemm.words(deepest));
    // A left operand that is packed a depth block at a time should serve many right blocks each time.
    let group_cols = if whole.is_some() { block_cols } else { block_cols.max(SUMS_BYTES / (4 * m)) };
    let col_unit = gemm.panel_width.max(BLOCK_COLS_MULTIPLE);
    for group in blocks(right.lines(), col_unit, group_cols) {
        let (right, last) = (right.part(group.clone(), 0..k), output.part(0..m, group.clone()));
        // Sums between depth blocks stay in fp32, and each block's are compact, whatever the output is.
        let columns: Vec<_> = blocks(group.len(), col_unit, block_cols).collect();
        let sums =
            columns.iter().map(|cols| (deepest < k).then(|| scratch(m, cols.len(), Dtype::F32)).transpose());
        let sums: Vec<_> = sums.collect::<Result<_>>()?;
        for depth in depths.clone() {
            let packed;
            let left = match &whole {
                Some(whole) => whole.matrix.with_cols(depth.clone()),
                None => {
                    packed = pack_left(left.part(0..m, depth.clone()))?;
                    packed.matrix
                }
            };
            for (cols, sums) in columns.iter().zip(&sums) {
                let panels = right.part(cols.clone(), depth.clone()).pack(gemm)?;
                let sums = sums.as_ref().map(RawMatrix::of);
                let output =
                    sums.filter(|_| depth.end < k).map_or(last.part(0..m, cols.clone()), Output::unscaled);
                gemm.multiply_widening(
                    left,
                    widened,
                    panels.view(),
                    sums.filter(|_| depth.start > 0),
                    output,
                );
            }
        }
    }
    Ok(())
}
