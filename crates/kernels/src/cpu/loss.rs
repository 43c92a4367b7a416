//! Cross-entropy, accuracy, entropy and the gradient, with one exponential per logit.

use anyhow::Result;

use super::Cpu;
use super::raw_row::RawRow;
use super::simd::{Vector, vectorised};
use super::threads::{rows_per_task, scratch};
use crate::host::RawMatrix;
use crate::{Dtype, TARGET_STATS, Tensor};

pub(super) fn cross_entropy(
    cpu: &Cpu,
    logits: &Tensor,
    targets: &Tensor,
    gradient_scale: Option<f32>,
    stats: &Tensor,
) -> Result<()> {
    let (isa, logits, targets, stats) =
        (cpu.isa, RawMatrix::of(logits), RawMatrix::of(targets).row::<u32>(0), RawMatrix::of(stats));
    let task_rows = rows_per_task(logits.cols);
    cpu.threads.try_each(logits.rows.div_ceil(task_rows), &|task| {
        let weights = scratch(1, logits.cols, Dtype::F32)?;
        let weights = RawMatrix::of(&weights).raw_row(0);
        for (row, &target) in targets.iter().enumerate().skip(task * task_rows).take(task_rows) {
            let found = vectorised!(isa, V => one_row::<V>(logits.raw_row(row), target as usize, gradient_scale, weights));
            stats.row_mut(row).copy_from_slice(&found);
        }
        Ok(())
    })
}

#[inline(always)]
fn one_row<V: Vector>(
    logits: RawRow,
    target: usize,
    gradient_scale: Option<f32>,
    weights: RawRow,
) -> [f32; TARGET_STATS] {
    let before = logits.part(0..target).largest::<V>();
    let (largest, chosen) =
        (before.max(logits.part(target..logits.len()).largest::<V>()), logits.get::<V>(target));

    // With z = logit - largest and w = eᶻ: total = Σ w, and entropy = ln total - Σ w z / total.
    let (mut total, mut weighted) = (V::zero(), V::zero());
    for col in logits.columns::<V>() {
        let z = V::splat(-88.0).max(logits.load_or(col, V::splat(f32::NEG_INFINITY)) - V::splat(largest));
        let weight = z.exp();
        weights.store(col, weight);
        (total, weighted) = (total + weight, weight.mul_add(z, weighted));
    }
    let total = total.sum();

    if let Some(scale) = gradient_scale {
        // softmax - one-hot, subtracted before rounding so that a confident target keeps its small gradient.
        let at_target = weights.part(target..target + 1);
        at_target.store(0, at_target.load::<V>(0) - V::splat(total));
        for col in logits.columns::<V>() {
            logits.store(col, weights.load::<V>(col) * V::splat(scale / total));
        }
    }
    let hit = chosen == largest && before < largest;
    [total.ln() + (largest - chosen), f32::from(hit), total.ln() - weighted.sum() / total]
}
