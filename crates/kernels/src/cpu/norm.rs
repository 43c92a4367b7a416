//! LayerNorm, RMSNorm and the L2 norm. Each vector is read from memory once, and its later passes hit L1.

use anyhow::Result;

use super::Cpu;
use super::elementwise::finish_sum;
use super::raw_row::{RawRow, optional_row, plus};
use super::simd::{Vector, vectorised};
use super::threads::{rows_per_task, scratch};
use crate::host::RawMatrix;
use crate::{Dtype, Gradient, MIN_NORM_WEIGHT, Norm, NormBackward, NormKind, Tensor};

pub(super) fn forward(cpu: &Cpu, op: Norm) -> Result<()> {
    let isa = cpu.isa;
    let centred = op.kind == NormKind::Layer;
    let epsilon = op.epsilon;
    let [x, out, stats] = [op.x, op.out, op.stats].map(RawMatrix::of);
    let [bias, addend] = [op.bias, op.addend].map(|operand| operand.map(RawMatrix::of));
    let (per_row, dim) = (stats.rows / x.rows, op.x.len() / stats.rows);
    let width = op.kind.divisor(dim) as f32;
    let factors = factors(cpu, op.weight, op.zero_centered, dim)?;
    let weight = RawMatrix::of(&factors);
    cpu.threads.parallel_ranges(stats.rows, rows_per_task(dim), |_, rows| {
        let (weight, bias) = (weight.raw_row(0).typed(false), optional_row(bias, 0));
        vectorised!(isa, V => for row in rows {
            let (x, out) = (vector(x, per_row, row), vector(out, per_row, row));
            let addend = optional_vector(addend, per_row, row);
            let mut sum = V::zero();
            if centred {
                for col in x.columns::<V>() {
                    sum = sum + x.load(col);
                }
            }
            let mean = sum.sum() / width;
            let mut squares = V::zero();
            for col in x.columns::<V>() {
                let deviation = x.load_or(col, V::splat(mean)) - V::splat(mean);
                squares = deviation.mul_add(deviation, squares);
            }
            let rstd = 1.0 / (squares.sum() / width + epsilon).sqrt();
            for col in x.columns::<V>() {
                let normed = (x.load::<V>(col) - V::splat(mean)) * V::splat(rstd);
                out.store(col, plus(plus(normed * weight.load(col), bias, col), addend, col));
            }
            stats.row_mut(row).copy_from_slice(&[mean, rstd]);
        });
    })
}

/// [`NormBackward`] gives the formula, and defines g and n.
pub(super) fn backward(cpu: &Cpu, op: NormBackward) -> Result<()> {
    let isa = cpu.isa;
    let centred = op.kind == NormKind::Layer;
    let [x, stats, d_out, d_x] = [op.x, op.stats, op.d_out, op.d_x].map(RawMatrix::of);
    let addend = op.addend.map(RawMatrix::of);
    let from_output = op.from_output;
    let copy = op.d_x_copy.map(RawMatrix::of);
    let (per_row, dim) = (stats.rows / x.rows, op.x.len() / stats.rows);
    let width = op.kind.divisor(dim) as f32;
    let factors = factors(cpu, op.weight, op.zero_centered, dim)?;
    let weight = RawMatrix::of(&factors);
    let task_rows = rows_per_task(dim);
    // Each task sums its share of a parameter's gradient into a row of its own.
    let partials = |_: &Gradient| scratch(stats.rows.div_ceil(task_rows), dim, Dtype::F32);
    let d_weights = op.d_weight.map(partials).transpose()?;
    let d_biases = op.d_bias.map(partials).transpose()?;
    let (d_weights, d_biases) = (d_weights.as_ref().map(RawMatrix::of), d_biases.as_ref().map(RawMatrix::of));
    cpu.threads.parallel_ranges(stats.rows, task_rows, |task, rows| {
        let weight = weight.raw_row(0).typed(false);
        let (d_weight, d_bias) = (optional_row(d_weights, task), optional_row(d_biases, task));
        d_weight.iter().chain(&d_bias).for_each(|partial| partial.fill_zero());
        vectorised!(isa, V => for row in rows {
            let (x, d_out, d_x) = (vector(x, per_row, row), vector(d_out, per_row, row), vector(d_x, per_row, row));
            let (addend, copy) = (optional_vector(addend, per_row, row), optional_vector(copy, per_row, row));
            let (mean, rstd) = (V::splat(stats.row(row)[0]), V::splat(stats.row(row)[1]));
            let (mut sum_g, mut sum_gn) = (V::zero(), V::zero());
            for col in x.columns::<V>() {
                let normed = normalised(x.load::<V>(col), from_output, (mean, rstd), weight, col);
                let d = d_out.load::<V>(col);
                if let Some(d_weight) = d_weight {
                    d_weight.store(col, d.mul_add(normed, d_weight.load(col)));
                }
                if let Some(d_bias) = d_bias {
                    d_bias.store(col, d + d_bias.load(col));
                }
                let g = d * weight.load(col);
                sum_g = sum_g + g;
                sum_gn = g.mul_add(normed, sum_gn);
            }
            let mean_g = V::splat(if centred { sum_g.sum() / width } else { 0.0 });
            let mean_gn = V::splat(sum_gn.sum() / width);
            for col in x.columns::<V>() {
                let normed = normalised(x.load::<V>(col), from_output, (mean, rstd), weight, col);
                let g = d_out.load::<V>(col) * weight.load(col);
                let result = plus((g - mean_g - normed * mean_gn) * rstd, addend, col);
                d_x.store(col, result);
                if let Some(copy) = copy {
                    copy.store(col, result);
                }
            }
        });
    })?;
    if let Some((partials, d_weight)) = d_weights.zip(op.d_weight) {
        finish_sum(isa, partials, d_weight);
    }
    if let Some((partials, d_bias)) = d_biases.zip(op.d_bias) {
        finish_sum(isa, partials, d_bias);
    }
    Ok(())
}

/// Returns what multiplies each element of a normalised vector, in fp32 and clear of zero.
fn factors(cpu: &Cpu, weight: Option<&Tensor>, zero_centered: bool, dim: usize) -> Result<Tensor> {
    let factors = scratch(1, dim, Dtype::F32)?;
    let (out, weight) = (RawMatrix::of(&factors).raw_row(0), optional_row(weight.map(RawMatrix::of), 0));
    let offset = f32::from(zero_centered || weight.is_none());
    vectorised!(cpu.isa, V => for col in out.columns::<V>() {
        let (factor, min) = (plus(V::splat(offset), weight, col), V::splat(MIN_NORM_WEIGHT));
        out.store(col, min.select_gt(factor.max(V::zero() - factor), min, factor));
    });
    Ok(factors)
}

/// Returns n, from the forward pass's input or output.
#[inline(always)]
fn normalised<V: Vector>(x: V, from_output: bool, (mean, rstd): (V, V), weight: RawRow, col: usize) -> V {
    if from_output { x / weight.load_or(col, V::splat(1.0)) } else { (x - mean) * rstd }
}

/// Returns the vector with this `index`, where each row holds `per_row` of them.
#[inline(always)]
fn vector(matrix: RawMatrix, per_row: usize, index: usize) -> RawRow {
    let dim = matrix.cols / per_row;
    matrix.raw_row(index / per_row).part(index % per_row * dim..(index % per_row + 1) * dim)
}

#[inline(always)]
fn optional_vector(matrix: Option<RawMatrix>, per_row: usize, index: usize) -> Option<RawRow> {
    Some(vector(matrix?, per_row, index))
}
