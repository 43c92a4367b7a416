//! Kernels that move and add rows: dropout and residuals, sums, lookups and rotary positions.

use anyhow::Result;

use super::Cpu;
use super::raw_row::{mask_factors, optional_row, plus};
use super::simd::{Isa, Vector, vectorised};
use super::threads::{rows_per_task, scratch};
use crate::dropout::Mask;
use crate::host::RawMatrix;
use crate::{Dropout, Dtype, Gradient, RowGroups, Tensor};

/// A [`Dropout`] that threads can share.
#[derive(Clone, Copy)]
pub(super) struct Masks {
    rate: f32,
    site: u64,
    token_keys: RawMatrix,
}

impl Masks {
    pub(super) fn of(dropout: Dropout) -> Self {
        Self { rate: dropout.rate, site: dropout.site, token_keys: RawMatrix::of(dropout.token_keys) }
    }

    #[inline(always)]
    pub(super) fn at(masks: Option<Self>, token: usize, head: usize) -> Option<Mask> {
        masks.map(|masks| Mask::new(masks.rate, masks.site, masks.token_keys.row(token), head))
    }
}

pub(super) fn combine(
    cpu: &Cpu,
    x: &Tensor,
    dropout: Option<Dropout>,
    addend: Option<&Tensor>,
    out: &Tensor,
) -> Result<()> {
    assert!(x.shape() == out.shape() && addend.is_none_or(|addend| addend.shape() == out.shape()));
    let (isa, masks, addend, shape) =
        (cpu.isa, dropout.map(Masks::of), addend.map(RawMatrix::of), out.shape());
    let (x, out) = (RawMatrix::of(x), RawMatrix::of(out));
    cpu.threads.each_block(shape, |rows, cols| {
        vectorised!(isa, V => for row in rows {
            let (x, addend, out, mask) = (x.raw_row(row), optional_row(addend, row), out.raw_row(row), Masks::at(masks, row, 0));
            for col in cols.clone().step_by(V::LANES) {
                let value = x.load::<V>(col);
                let kept = if let Some(mask) = mask { value * mask_factors(mask, col) } else { value };
                out.store(col, plus(kept, addend, col));
            }
        });
    })
}

/// Copies `x` to `out` on this thread, converting it.
pub(super) fn combine_rows(isa: Isa, x: RawMatrix, out: RawMatrix) {
    vectorised!(isa, V => for row in 0..out.rows {
        let (x, out) = (x.raw_row(row), out.raw_row(row));
        for col in out.columns::<V>() {
            out.store(col, x.load::<V>(col));
        }
    });
}

/// Adds the given rows of `x` to the one row `total`.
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

/// Finishes a sum over rows of which each task left one fp32 row in `partials`.
pub(super) fn finish_sum(isa: Isa, partials: RawMatrix, out: &Gradient) {
    let total = RawMatrix::of(&out.tensor);
    assert!(total.cols == partials.cols);
    if !out.accumulate {
        total.raw_row(0).fill_zero();
    }
    vectorised!(isa, V => add_rows::<V>(partials, 0..partials.rows, total));
}

pub(super) fn sum_rows(cpu: &Cpu, x: &Tensor, out: &Gradient) -> Result<()> {
    const TASK_ROWS: usize = 64;
    let partials = scratch(x.rows().div_ceil(TASK_ROWS), x.cols(), Dtype::F32)?;
    let (isa, x, partials) = (cpu.isa, RawMatrix::of(x), RawMatrix::of(&partials));
    cpu.threads.each_range(x.rows, TASK_ROWS, |task, rows| {
        partials.raw_row(task).fill_zero();
        vectorised!(isa, V => add_rows::<V>(x, rows, partials.with_rows(task..task + 1)));
    })?;
    finish_sum(isa, partials, out);
    Ok(())
}

pub(super) fn gather_rows(
    cpu: &Cpu,
    table: &Tensor,
    rows: &Tensor,
    addend: Option<&Tensor>,
    out: &Tensor,
) -> Result<()> {
    assert!(out.shape() == (rows.len(), table.cols()));
    let (isa, table, addend, out) =
        (cpu.isa, RawMatrix::of(table), addend.map(RawMatrix::of), RawMatrix::of(out));
    let lookup = RawMatrix::of(rows).row::<u32>(0);
    cpu.threads.each_range(out.rows, rows_per_task(out.cols), |_, rows| {
        vectorised!(isa, V => for row in rows {
            let (found, addend, out) = (table.raw_row(lookup[row] as usize), optional_row(addend, row), out.raw_row(row));
            for col in out.columns::<V>() {
                out.store(col, plus(found.load::<V>(col), addend, col));
            }
        });
    })
}

pub(super) fn scatter_rows(cpu: &Cpu, x: &Tensor, groups: &RowGroups, table: &Tensor) -> Result<()> {
    assert!(x.cols() == table.cols());
    let (isa, x, table) = (cpu.isa, RawMatrix::of(x), RawMatrix::of(table));
    let [rows, starts, members] =
        [&groups.rows, &groups.starts, &groups.members].map(|t| RawMatrix::of(t).row::<u32>(0));
    cpu.threads.each_range(rows.len(), rows_per_task(x.cols), |_, groups| {
        vectorised!(isa, V => for group in groups {
            let (row, members) = (rows[group] as usize, &members[starts[group] as usize..starts[group + 1] as usize]);
            add_rows::<V>(x, members.iter().map(|&member| member as usize), table.with_rows(row..row + 1));
        });
    })
}

pub(super) fn rotate(
    cpu: &Cpu,
    x: &Tensor,
    table: &Tensor,
    positions: &Tensor,
    backward: bool,
) -> Result<()> {
    let (isa, x, table, positions) =
        (cpu.isa, RawMatrix::of(x), RawMatrix::of(table), RawMatrix::of(positions).row::<u32>(0));
    let (head_dim, half, sign) = (table.cols, table.cols / 2, if backward { -1.0 } else { 1.0 });
    cpu.threads.each_range(x.rows, rows_per_task(x.cols), |_, tokens| {
        vectorised!(isa, V => for token in tokens {
            let (x, angles) = (x.raw_row(token), table.raw_row(positions[token] as usize));
            let (cosines, sines) = (angles.part(0..half), angles.part(half..head_dim));
            for head in (0..x.len()).step_by(head_dim) {
                let (firsts, seconds) = (x.part(head..head + half), x.part(head + half..head + head_dim));
                for col in firsts.columns::<V>() {
                    let (cos, sin) = (cosines.load::<V>(col), sines.load::<V>(col) * V::splat(sign));
                    let (first, second) = (firsts.load::<V>(col), seconds.load::<V>(col));
                    firsts.store(col, first * cos - second * sin);
                    seconds.store(col, second.mul_add(cos, first * sin));
                }
            }
        });
    })
}
