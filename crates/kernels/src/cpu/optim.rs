//! The gradient norm and AdamW: one pass over memory each.

use anyhow::Result;
use quant::moments;

use super::Cpu;
use super::raw_row::{RawRow, optional_row};
use super::simd::{Vector, vectorised};
use super::threads::{TASK_ELEMENTS, scratch};
use crate::host::RawMatrix;
use crate::{AdamW, AdamWScalars, Dtype, MOMENT_FORMATS, SumSquares};

pub(super) fn sum_squares(cpu: &Cpu, op: SumSquares) -> Result<()> {
    let isa = cpu.isa;
    let partials = scratch(op.x.len().div_ceil(TASK_ELEMENTS), 1, Dtype::F32)?;
    let [x, partials] = [op.x, &partials].map(RawMatrix::of);
    cpu.threads.parallel_ranges(x.cols, TASK_ELEMENTS, |task, cols| {
        let x = x.raw_row(0).part(cols);
        partials.row_mut::<f32>(task)[0] = vectorised!(isa, V => {
            // Four sums hide the latency of the additions, and shorten each one's chain of rounding.
            let mut sums = [V::zero(); 4];
            for col in (0..x.len()).step_by(sums.len() * V::LANES) {
                for (i, sum) in sums.iter_mut().enumerate() {
                    let value = x.load::<V>(col + i * V::LANES);
                    *sum = value.mul_add(value, *sum);
                }
            }
            (sums[0] + sums[1] + sums[2] + sums[3]).sum()
        });
    })?;
    let total: f64 = (0..partials.rows).map(|task| f64::from(partials.row::<f32>(task)[0])).sum();
    RawMatrix::of(op.out).row_mut(0)[0] = total as f32;
    Ok(())
}

pub(super) fn adamw(cpu: &Cpu, op: AdamW) -> Result<()> {
    if op.is_8bit {
        return adamw_8bit(cpu, op);
    }
    let (isa, scalars) = (cpu.isa, op.scalars);
    let vectors = [op.gradient, op.weights, op.exp_avg, op.exp_avg_sq].map(RawMatrix::of);
    let bf16_copy = op.bf16_copy.map(RawMatrix::of);
    cpu.threads.parallel_ranges(op.weights.len(), TASK_ELEMENTS, |_, cols| {
        let rows = vectors.map(|vector| vector.raw_row(0).part(cols.clone()));
        let bf16_copy = optional_row(bf16_copy, 0).map(|copy| copy.part(cols));
        vectorised!(isa, V => update::<V>(scalars, rows, bf16_copy));
    })
}

/// Decodes, updates and rounds one block at a time.
fn adamw_8bit(cpu: &Cpu, op: AdamW) -> Result<()> {
    let (isa, scalars, len) = (cpu.isa, op.scalars, op.weights.len());
    let [gradient, weights, exp_avg, exp_avg_sq] =
        [op.gradient, op.weights, op.exp_avg, op.exp_avg_sq].map(RawMatrix::of);
    let bf16_copy = op.bf16_copy.map(RawMatrix::of);
    let words = moments::FIRST.super_block_bytes() / Dtype::U32.bytes();
    cpu.threads.parallel_for(len.div_ceil(TASK_ELEMENTS), &|task| {
        let buffer = scratch(2, moments::BLOCK, Dtype::F32)?;
        for first in (task * TASK_ELEMENTS..len.min((task + 1) * TASK_ELEMENTS)).step_by(moments::BLOCK) {
            let (cols, block) = (first..len.min(first + moments::BLOCK), first / moments::BLOCK);
            let decoded = RawMatrix::of(&buffer).with_cols(0..cols.len());
            let stored: [&mut [u8]; 2] = [exp_avg, exp_avg_sq].map(|moment| {
                bytemuck::cast_slice_mut(
                    moment.with_cols(block * words..(block + 1) * words).row_mut::<u32>(0),
                )
            });
            let [gradient, weights] = [gradient, weights].map(|vector| vector.raw_row(0).part(cols.clone()));
            let bf16_copy = optional_row(bf16_copy, 0).map(|copy| copy.part(cols));
            vectorised!(isa, V => {
                for (i, format) in MOMENT_FORMATS.into_iter().enumerate() {
                    format.decode(stored[i], 0, decoded.row_mut(i));
                }
                update::<V>(scalars, [gradient, weights, decoded.raw_row(0), decoded.raw_row(1)], bf16_copy);
                for (i, format) in MOMENT_FORMATS.into_iter().enumerate() {
                    moments::round(format, decoded.row(i), stored[i]);
                }
            });
        }
        Ok(())
    })
}

#[inline(always)]
fn update<V: Vector>(scalars: AdamWScalars, rows: [RawRow; 4], bf16_copy: Option<RawRow>) {
    let [gradient, weights, exp_avg, exp_avg_sq] = rows;
    for col in weights.columns::<V>() {
        let g = gradient.load::<V>(col) * V::splat(scalars.clip);
        let (old_m, old_v) = (exp_avg.load::<V>(col), exp_avg_sq.load::<V>(col));
        let m = (g - old_m).mul_add(V::splat(scalars.one_minus_beta1), old_m);
        let v = (g * g - old_v).mul_add(V::splat(scalars.one_minus_beta2), old_v);
        let denominator = v.sqrt().mul_add(V::splat(scalars.variance_correction), V::splat(scalars.epsilon));
        let decayed = weights.load::<V>(col) * V::splat(scalars.decay);
        let updated = (m / denominator).mul_add(V::splat(-scalars.step_size), decayed);
        exp_avg.store(col, m);
        exp_avg_sq.store(col, v);
        weights.store(col, updated);
        if let Some(copy) = bf16_copy {
            copy.store(col, updated);
        }
    }
}
