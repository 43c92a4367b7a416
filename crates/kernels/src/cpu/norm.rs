//! LayerNorm and RMSNorm. Each row is read from memory once; its later passes hit L1.

use anyhow::Result;

use super::Cpu;
use super::elementwise::finish_sum;
use super::raw_row::{optional_row, plus, times};
use super::simd::{Vector, vectorised};
use super::threads::{rows_per_task, scratch};
use crate::host::RawMatrix;
use crate::{Dtype, Norm, NormGradients, NormKind, Tensor};

pub(super) fn forward(cpu: &Cpu, norm: Norm, x: &Tensor, out: &Tensor, stats: &Tensor) -> Result<()> {
    assert!(x.shape() == out.shape());
    let (isa, centred, epsilon) = (cpu.isa, norm.kind == NormKind::Layer, norm.epsilon);
    let (weight, bias) = (norm.weight.map(RawMatrix::of), norm.bias.map(RawMatrix::of));
    let [x, out, stats] = [x, out, stats].map(RawMatrix::of);
    cpu.threads.each_range(x.rows, rows_per_task(x.cols), |_, rows| {
        let (weight, bias, width) = (optional_row(weight, 0), optional_row(bias, 0), x.cols as f32);
        vectorised!(isa, V => for row in rows {
            let (x, out, mut sum, mut squares) = (x.raw_row(row), out.raw_row(row), V::zero(), V::zero());
            if centred {
                for col in x.columns::<V>() {
                    sum = sum + x.load(col);
                }
            }
            let mean = sum.sum() / width;
            for col in x.columns::<V>() {
                let deviation = x.load_or(col, V::splat(mean)) - V::splat(mean);
                squares = deviation.mul_add(deviation, squares);
            }
            let factor = 1.0 / (squares.sum() / width + epsilon).sqrt();
            for col in x.columns::<V>() {
                let normed = (x.load::<V>(col) - V::splat(mean)) * V::splat(factor);
                out.store(col, plus(times(normed, weight, col), bias, col));
            }
            stats.row_mut(row).copy_from_slice(&[mean, factor]);
        });
    })
}

/// With n the normed row and g = d_out · weight: d_x = factor · (g - mean(g) - n · mean(g · n)), where RMSNorm
/// has no mean(g).
pub(super) fn backward(
    cpu: &Cpu,
    norm: Norm,
    x: &Tensor,
    stats: &Tensor,
    d_out: &Tensor,
    to: NormGradients,
) -> Result<()> {
    assert!(x.shape() == d_out.shape() && x.shape() == to.d_x.shape());
    let (isa, centred, weight) = (cpu.isa, norm.kind == NormKind::Layer, norm.weight.map(RawMatrix::of));
    let (task_rows, addend) = (rows_per_task(x.cols()), to.addend.map(RawMatrix::of));
    let partials = |wanted: bool| {
        wanted.then(|| scratch(x.rows().div_ceil(task_rows), x.cols(), Dtype::F32)).transpose()
    };
    let (d_weights, d_biases) = (partials(to.d_weight.is_some())?, partials(to.d_bias.is_some())?);
    let (d_weights, d_biases) = (d_weights.as_ref().map(RawMatrix::of), d_biases.as_ref().map(RawMatrix::of));
    let [x, stats, d_out, d_x] = [x, stats, d_out, to.d_x].map(RawMatrix::of);
    cpu.threads.each_range(x.rows, task_rows, |task, rows| {
        let (weight, d_weight, d_bias) = (optional_row(weight, 0), optional_row(d_weights, task), optional_row(d_biases, task));
        d_weight.iter().chain(&d_bias).for_each(|partial| partial.fill_zero());
        let width = x.cols as f32;
        vectorised!(isa, V => for row in rows {
            let (x, d_out, d_x, addend) = (x.raw_row(row), d_out.raw_row(row), d_x.raw_row(row), optional_row(addend, row));
            let (mean, factor) = (V::splat(stats.row(row)[0]), V::splat(stats.row(row)[1]));
            let (mut sum, mut along) = (V::zero(), V::zero());
            for col in x.columns::<V>() {
                let (normed, d) = ((x.load::<V>(col) - mean) * factor, d_out.load::<V>(col));
                if let Some(d_weight) = d_weight {
                    d_weight.store(col, d.mul_add(normed, d_weight.load(col)));
                }
                if let Some(d_bias) = d_bias {
                    d_bias.store(col, d + d_bias.load(col));
                }
                let g = times(d, weight, col);
                (sum, along) = (sum + g, g.mul_add(normed, along));
            }
            let (shift, along) = (V::splat(if centred { sum.sum() / width } else { 0.0 }), V::splat(along.sum() / width));
            for col in x.columns::<V>() {
                let (normed, g) = ((x.load::<V>(col) - mean) * factor, times(d_out.load::<V>(col), weight, col));
                d_x.store(col, plus((g - shift - normed * along) * factor, addend, col));
            }
        });
    })?;
    for (partials, gradient) in d_weights.zip(to.d_weight).into_iter().chain(d_biases.zip(to.d_bias)) {
        finish_sum(isa, partials, gradient);
    }
    Ok(())
}
