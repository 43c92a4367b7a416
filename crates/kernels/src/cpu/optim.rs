//! The gradient norm and AdamW: one pass over memory each.

use anyhow::Result;

use super::Cpu;
use super::raw_row::optional_row;
use super::simd::{Vector, vectorised};
use super::threads::{TASK_ELEMENTS, scratch};
use crate::host::RawMatrix;
use crate::{AdamW, Dtype, Tensor};

pub(super) fn sum_squares(cpu: &Cpu, x: &Tensor, out: &Tensor) -> Result<()> {
    let partials = scratch(x.len().div_ceil(TASK_ELEMENTS), 1, Dtype::F32)?;
    let (isa, x, partials) = (cpu.isa, RawMatrix::of(x), RawMatrix::of(&partials));
    cpu.threads.each_range(x.cols, TASK_ELEMENTS, |task, cols| {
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
    RawMatrix::of(out).row_mut(0)[0] = total as f32;
    Ok(())
}

pub(super) fn adamw(
    cpu: &Cpu,
    update: AdamW,
    gradient: &Tensor,
    weights: &Tensor,
    [m, v]: [&Tensor; 2],
    copy: Option<&Tensor>,
) -> Result<()> {
    assert!([gradient, m, v].into_iter().chain(copy).all(|other| other.shape() == (1, weights.len())));
    let (isa, grids, copy) = (cpu.isa, [gradient, weights, m, v].map(RawMatrix::of), copy.map(RawMatrix::of));
    cpu.threads.each_range(weights.len(), TASK_ELEMENTS, |_, cols| {
        let ([gradient, weights, m, v], copy) = (grids.map(|grid| grid.raw_row(0)), optional_row(copy, 0));
        vectorised!(isa, V => for col in cols.step_by(V::LANES) {
            let (g, old_m, old_v) = (gradient.load::<V>(col) * V::splat(update.clip), m.load::<V>(col), v.load::<V>(col));
            let new_m = (g - old_m).mul_add(V::splat(update.one_minus_beta1), old_m);
            let new_v = (g * g - old_v).mul_add(V::splat(update.one_minus_beta2), old_v);
            let spread = new_v.sqrt().mul_add(V::splat(update.variance_correction), V::splat(update.epsilon));
            let decayed = weights.load::<V>(col) * V::splat(update.decay);
            let new_weights = (new_m / spread).mul_add(V::splat(-update.step_size), decayed);
            m.store(col, new_m);
            v.store(col, new_v);
            weights.store(col, new_weights);
            if let Some(copy) = copy {
                copy.store(col, new_weights);
            }
        });
    })
}
