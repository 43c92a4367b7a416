//! An expert's gated activation, times its routing weight.

use anyhow::Result;

use super::Cpu;
use super::activation::value_and_slope;
use super::raw_row::RawRow;
use super::simd::{Vector, vectorised};
use super::threads::rows_per_task;
use crate::host::RawMatrix;
use crate::{Activation, Glu, WeightedGlu, WeightedGluBackward};

pub(super) fn forward(cpu: &Cpu, op: WeightedGlu) -> Result<()> {
    let (isa, glu) = (cpu.isa, op.glu);
    for_each_row(cpu, op, |_, weight, x, out| {
        vectorised!(isa, V => for col in out.columns::<V>() {
            let [(gate, _), (up, _)] = factors::<V>(glu, x, col);
            out.store(col, gate * up * V::splat(weight));
        });
    })
}

pub(super) fn backward(cpu: &Cpu, op: WeightedGluBackward) -> Result<()> {
    let (isa, glu, d_weights) = (cpu.isa, op.forward.glu, RawMatrix::of(op.d_weights));
    for_each_row(cpu, op.forward, |row, weight, x, out| {
        d_weights.with_cols(row..row + 1).row_mut::<f32>(0)[0] = vectorised!(isa, V => {
            let mut d_weight = V::zero();
            for col in out.columns::<V>() {
                let [(gate, gate_slope), (up, up_slope)] = factors::<V>(glu, x, col);
                let (d, product) = (out.load::<V>(col), gate * up);
                d_weight = d.mul_add(product, d_weight);
                let d = d * V::splat(weight);
                store_pair(glu, x, col, (d * up * gate_slope, d * gate * up_slope));
                out.store(col, product * V::splat(weight));
            }
            d_weight.sum()
        });
    })
}

/// Calls `visit` with each row's index, its weight, and its rows of `x` and `out`.
fn for_each_row(cpu: &Cpu, op: WeightedGlu, visit: impl Fn(usize, f32, RawRow, RawRow) + Sync) -> Result<()> {
    let ([x, out], all) = ([op.x, op.out].map(RawMatrix::of), op.rows_on_host());
    let weights = RawMatrix::of(op.weights).row::<f32>(0);
    cpu.threads.parallel_ranges(all.len(), rows_per_task(x.cols), |_, rows| {
        let rows = all.start + rows.start..all.start + rows.end;
        for (row, &weight) in rows.clone().zip(&weights[rows]) {
            visit(row, weight, x.raw_row(row), out.raw_row(row));
        }
    })
}

/// Returns the two factors of the outputs from `col` on, each with its slope.
#[inline(always)]
fn factors<V: Vector>(glu: Glu, x: RawRow, col: usize) -> [(V, V); 2] {
    let (zero, one, half) = (V::zero(), V::splat(1.0), x.len() / 2);
    match glu {
        Glu::Halves(activation) => {
            [value_and_slope(activation, x.part(0..half).load(col)), (x.part(half..2 * half).load(col), one)]
        }
        Glu::Clamped { alpha, limit } => {
            // One more perfect shuffle than these would restore the order, so together they undo one.
            let (mut gate, mut up) = (x.load::<V>(2 * col), x.load::<V>(2 * col + V::LANES));
            for _ in 0..V::LANES.ilog2() {
                (gate, up) = gate.zip(up);
            }
            let limit = V::splat(limit);
            let (value, slope) = value_and_slope(Activation::Silu, limit.min(gate) * V::splat(alpha));
            [
                (value * V::splat(1.0 / alpha), gate.select_gt(limit, zero, slope)),
                ((zero - limit).max(limit.min(up)) + one, up.max(zero - up).select_gt(limit, zero, one)),
            ]
        }
    }
}

/// Stores where [`factors`] loads.
#[inline(always)]
fn store_pair<V: Vector>(glu: Glu, x: RawRow, col: usize, (gate, up): (V, V)) {
    let half = x.len() / 2;
    match glu {
        Glu::Halves(_) => {
            x.part(0..half).store(col, gate);
            x.part(half..2 * half).store(col, up);
        }
        Glu::Clamped { .. } => {
            let (first, second) = gate.zip(up);
            x.store(2 * col, first);
            x.store(2 * col + V::LANES, second);
        }
    }
}
