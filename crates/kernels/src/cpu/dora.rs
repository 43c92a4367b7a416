//! DoRA's factors, and scaling columns by them.

use anyhow::Result;

use super::Cpu;
use super::raw_row::{optional_row, plus, times};
use super::simd::{MAX_LANES, Vector, vectorised};
use super::threads::rows_per_task;
use crate::host::RawMatrix;
use crate::{DoraFactors, ScaleColumns};

pub(super) fn factors(cpu: &Cpu, op: DoraFactors) -> Result<()> {
    let isa = cpu.isa;
    let [base_norms, b, products, magnitudes, out] =
        [op.base_norms, op.b, op.products, op.magnitudes, op.out].map(RawMatrix::of);
    cpu.threads.parallel_ranges(b.rows, rows_per_task(b.cols).next_multiple_of(MAX_LANES), |_, outputs| {
        vectorised!(isa, V => for first in outputs.step_by(V::LANES) {
            let base_norm = base_norms.raw_row(0).load::<V>(first);
            let mut square = base_norm * base_norm;
            for rank in (0..b.cols).step_by(V::LANES) {
                let mut columns = [V::zero(); MAX_LANES];
                for (vector, output) in columns[..V::LANES].iter_mut().zip(first..b.rows) {
                    *vector = b.raw_row(output).load(rank);
                }
                V::transpose(&mut columns);
                for (column, rank) in columns[..V::LANES].iter().zip(rank..b.cols) {
                    square = column.mul_add(products.raw_row(rank).load(first), square);
                }
            }
            let least = V::splat(f32::MIN_POSITIVE);
            let inverse = least.select_gt(square, V::zero(), V::splat(1.0) / square.sqrt());
            out.raw_row(0).store(first, magnitudes.raw_row(0).load::<V>(first) * inverse);
            out.raw_row(1).store(first, inverse);
        });
    })
}

pub(super) fn scale_columns(cpu: &Cpu, op: ScaleColumns) -> Result<()> {
    let isa = cpu.isa;
    let [x, factors, out] = [op.x, op.factors, op.out].map(RawMatrix::of);
    let [other, bias, addend] = [op.times, op.bias, op.addend].map(|tensor| tensor.map(RawMatrix::of));
    cpu.threads.parallel_blocks(op.out.shape(), |rows, cols| {
        vectorised!(isa, V => for row in rows {
            let (x, factors, out) = (x.raw_row(row), factors.raw_row(0), out.raw_row(row));
            let (other, bias, addend) = (optional_row(other, row), optional_row(bias, 0), optional_row(addend, row));
            for col in cols.clone().step_by(V::LANES) {
                let product = times(x.load::<V>(col) * factors.load(col), other, col);
                out.store(col, plus(plus(product, bias, col), addend, col));
            }
        });
    })
}
