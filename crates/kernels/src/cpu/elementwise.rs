//! Zeroing, dropout or scaling with a residual add, noise, sums over rows, and transposition.

use anyhow::Result;

use super::Cpu;
use super::raw_row::{RawRow, mask_factors, optional_row, plus};
use super::simd::{Isa, MAX_LANES, Portable, Vector, vectorised};
use super::threads::{rows_per_task, scratch};
use crate::dropout::Mask;
use crate::host::RawMatrix;
use crate::{AddNoise, Dropout, DropoutAdd, Dtype, Gradient, Scale, SumRows, Transpose, Zero};

/// A [`Dropout`] that threads can share.
#[derive(Clone, Copy)]
pub(super) struct RawDropout {
    rate: f32,
    site: u64,
    token_keys: RawMatrix,
}

impl RawDropout {
    pub(super) fn of(dropout: Dropout) -> Self {
        Self { rate: dropout.rate, site: dropout.site, token_keys: RawMatrix::of(dropout.token_keys) }
    }

    #[inline(always)]
    pub(super) fn mask(dropout: Option<Self>, token: usize, head: usize) -> Option<Mask> {
        dropout.map(|dropout| Mask::new(dropout.rate, dropout.site, dropout.token_keys.row(token), head))
    }
}

pub(super) fn zero(op: Zero) -> Result<()> {
    RawMatrix::of(op.out).fill_zero();
    Ok(())
}

pub(super) fn dropout_add(cpu: &Cpu, op: DropoutAdd) -> Result<()> {
    let isa = cpu.isa;
    let [x, out] = [op.x, op.out].map(RawMatrix::of);
    let addend = op.addend.map(RawMatrix::of);
    let dropout = op.dropout.map(RawDropout::of);
    cpu.threads.parallel_blocks(op.out.shape(), |rows, cols| {
        vectorised!(isa, V => for row in rows {
            let (x, addend, out) = (x.raw_row(row), optional_row(addend, row), out.raw_row(row));
            let mask = RawDropout::mask(dropout, row, 0);
            for col in cols.clone().step_by(V::LANES) {
                let value = x.load::<V>(col);
                let kept = if let Some(mask) = mask { value * mask_factors(mask, col) } else { value };
                out.store(col, plus(kept, addend, col));
            }
        });
    })
}

pub(super) fn scale(cpu: &Cpu, op: Scale) -> Result<()> {
    let isa = cpu.isa;
    let scalar = op.scalar.map_or(1.0, |scalar| RawMatrix::of(scalar).raw_row(0).get::<Portable>(0));
    let factor = op.factor * scalar;
    let [x, out] = [op.x, op.out].map(RawMatrix::of);
    let addend = op.addend.map(RawMatrix::of);
    cpu.threads.parallel_blocks(op.out.shape(), |rows, cols| {
        vectorised!(isa, V => for row in rows {
            let (x, addend, out) = (x.raw_row(row), optional_row(addend, row), out.raw_row(row));
            for col in cols.clone().step_by(V::LANES) {
                out.store(col, plus(x.load::<V>(col) * V::splat(factor), addend, col));
            }
        });
    })
}

pub(super) fn add_noise(cpu: &Cpu, op: AddNoise) -> Result<()> {
    let (isa, site) = (cpu.isa, op.site);
    let [x, bounds, token_keys] = [op.x, op.bounds, op.token_keys].map(RawMatrix::of);
    cpu.threads.parallel_blocks(op.x.shape(), |rows, cols| {
        vectorised!(isa, V => for row in rows {
            let (mask, bound) = (Mask::new(0.0, site, token_keys.row(row), 0), bounds.row::<f32>(0)[row]);
            for col in cols.clone().step_by(V::LANES) {
                let mut draws = [0.0; MAX_LANES];
                for (draw, element) in draws[..V::LANES].iter_mut().zip(col as u32..) {
                    *draw = mask.uniform(element);
                }
                x.raw_row(row).store(col, V::from_lanes(&draws).mul_add(V::splat(bound), x.raw_row(row).load(col)));
            }
        });
    })
}

/// Copies `x` to `out` on this thread, converting its dtype.
pub(super) fn copy_rows(isa: Isa, x: RawMatrix, out: RawMatrix) {
    vectorised!(isa, V => for row in 0..out.rows {
        let (x, out) = (x.raw_row(row), out.raw_row(row));
        for col in out.columns::<V>() {
            out.store(col, x.load::<V>(col));
        }
    });
}

/// Adds the given rows of `x` to the one fp32 row of `total`.
#[inline(always)]
fn add_rows<V: Vector>(x: RawMatrix, rows: impl Iterator<Item = usize>, total: RawMatrix) {
    let total = total.raw_row(0);
    for row in rows {
        let x = x.raw_row(row);
        for col in total.columns::<V>() {
            total.store(col, total.load::<V>(col) + x.load(col));
        }
    }
}

/// Sets `out` to the sum of `addend` and the given rows of `x`. It rounds only once, so `out` may be bf16.
#[inline(always)]
pub(super) fn sum_into<V: Vector>(
    x: RawMatrix,
    rows: impl Iterator<Item = usize> + Clone,
    addend: Option<RawRow>,
    out: RawRow,
) {
    for col in out.columns::<V>() {
        let mut total = plus(V::zero(), addend, col);
        for row in rows.clone() {
            total = total + x.raw_row(row).load(col);
        }
        out.store(col, total);
    }
}

/// Finishes a sum over rows, for which each task has left one fp32 row in `partials`.
pub(super) fn finish_sum(isa: Isa, partials: RawMatrix, out: &Gradient) {
    let total = RawMatrix::of(&out.tensor).raw_row(0);
    vectorised!(isa, V => sum_into::<V>(partials, 0..partials.rows, out.accumulate.then_some(total), total));
}

pub(super) fn sum_rows(cpu: &Cpu, op: SumRows) -> Result<()> {
    const TASK_ROWS: usize = 64;
    let isa = cpu.isa;
    let partials = scratch(op.x.rows().div_ceil(TASK_ROWS), op.x.cols(), Dtype::F32)?;
    let [x, partials] = [op.x, &partials].map(RawMatrix::of);
    cpu.threads.parallel_ranges(x.rows, TASK_ROWS, |task, rows| {
        partials.raw_row(task).fill_zero();
        vectorised!(isa, V => add_rows::<V>(x, rows, partials.with_rows(task..task + 1)));
    })?;
    finish_sum(isa, partials, op.out);
    Ok(())
}

pub(super) fn transpose(cpu: &Cpu, op: Transpose) -> Result<()> {
    let isa = cpu.isa;
    let [x, out] = [op.x, op.out].map(RawMatrix::of);
    cpu.threads.parallel_ranges(x.rows, rows_per_task(x.cols).next_multiple_of(MAX_LANES), |_, rows| {
        vectorised!(isa, V => for row in rows.step_by(V::LANES) {
            for col in (0..x.cols).step_by(V::LANES) {
                let mut square = [V::zero(); MAX_LANES];
                for (vector, row) in square[..V::LANES].iter_mut().zip(row..x.rows) {
                    *vector = x.raw_row(row).load(col);
                }
                V::transpose(&mut square);
                for (&vector, col) in square[..V::LANES].iter().zip(col..x.cols) {
                    out.raw_row(col).store(row, vector);
                }
            }
        });
    })
}
