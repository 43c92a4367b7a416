//! Cross-entropy, accuracy, entropy and the gradient, with one exponential per logit.

use anyhow::Result;

use super::Cpu;
use super::raw_row::RawRow;
use super::simd::{Vector, vectorised};
use super::threads::{rows_per_task, scratch};
use crate::host::RawMatrix;
use crate::{CrossEntropy, Dtype, SoftCap, TARGET_STATS, TokenLoss};

/// Logits are summed this many at a time. One chain of additions over a large vocabulary would lose digits.
const SPAN: usize = 2048;

pub(super) fn cross_entropy(cpu: &Cpu, op: CrossEntropy) -> Result<()> {
    let (isa, softcap, loss) = (cpu.isa, op.softcap, op.loss);
    let [logits, stats] = [op.logits, op.stats].map(RawMatrix::of);
    let targets = RawMatrix::of(op.targets).row::<u32>(0);
    let weights = op.weights.map(|weights| RawMatrix::of(weights).row::<f32>(0));
    let task_rows = rows_per_task(logits.cols);
    cpu.threads.parallel_for(logits.rows.div_ceil(task_rows), &|task| {
        let buffers = scratch(2, logits.cols, Dtype::F32)?;
        let [exps, capped] = [0, 1].map(|row| RawMatrix::of(&buffers).raw_row(row));
        for (row, &target) in targets.iter().enumerate().skip(task * task_rows).take(task_rows) {
            let logits = logits.raw_row(row);
            let weight = weights.map(|weights| weights[row]);
            let found = vectorised!(isa, V => match softcap {
                None => one_row::<V>(logits, loss, target as usize, weight, exps),
                Some(cap) => one_capped_row::<V>(logits, cap, loss, target as usize, weight, [exps, capped]),
            });
            stats.row_mut(row).copy_from_slice(&found);
        }
        Ok(())
    })
}

pub(super) fn soft_cap(cpu: &Cpu, SoftCap { x, cap }: SoftCap) -> Result<()> {
    let (isa, x) = (cpu.isa, RawMatrix::of(x));
    cpu.threads.parallel_blocks((x.rows, x.cols), |rows, cols| {
        vectorised!(isa, V => for row in rows {
            let part = x.raw_row(row).part(cols.clone());
            cap_row::<V>(part, cap, part);
        });
    })
}

#[inline(always)]
fn cap_row<V: Vector>(logits: RawRow, cap: f32, capped: RawRow) {
    for col in logits.columns::<V>() {
        capped.store(col, (logits.load::<V>(col) * V::splat(1.0 / cap)).tanh() * V::splat(cap));
    }
}

#[inline(always)]
fn one_capped_row<V: Vector>(
    logits: RawRow,
    cap: f32,
    loss: TokenLoss,
    target: usize,
    weight: Option<f32>,
    [exps, capped]: [RawRow; 2],
) -> [f32; TARGET_STATS] {
    let inverse = V::splat(1.0 / cap);
    cap_row::<V>(logits, cap, capped);
    // This turns `capped` into its gradient.
    let stats = one_row::<V>(capped, loss, target, weight, exps);
    if weight.is_some() {
        for col in logits.columns::<V>() {
            let tanh = (logits.load::<V>(col) * inverse).tanh();
            logits.store(col, capped.load::<V>(col) * (V::splat(1.0) - tanh * tanh));
        }
    }
    stats
}

/// Returns the row's stats. `exps` is scratch for the softmax's numerators.
#[inline(always)]
fn one_row<V: Vector>(
    logits: RawRow,
    loss: TokenLoss,
    target: usize,
    weight: Option<f32>,
    exps: RawRow,
) -> [f32; TARGET_STATS] {
    let before = logits.part(0..target).largest::<V>();
    let largest = before.max(logits.part(target..logits.len()).largest::<V>());
    let chosen = logits.get::<V>(target);

    // With z = logit - largest and w = eᶻ: total = Σ w, entropy = ln total - Σ w z / total, and Σ p² = Σ w² / total².
    let (mut total, mut weighted, mut squares) = (V::zero(), V::zero(), V::zero());
    for span in (0..logits.len()).step_by(SPAN) {
        let (mut span_total, mut span_weighted, mut span_squares) = (V::zero(), V::zero(), V::zero());
        for col in (span..logits.len().min(span + SPAN)).step_by(V::LANES) {
            let z = V::splat(-88.0).max(logits.load_or(col, V::splat(f32::NEG_INFINITY)) - V::splat(largest));
            let exp = z.exp();
            exps.store(col, exp);
            (span_total, span_weighted) = (span_total + exp, exp.mul_add(z, span_weighted));
            // The floor keeps the square from being subnormal, which is slow.
            let floored = exp.max(V::splat(1e-18));
            span_squares = floored.mul_add(floored, span_squares);
        }
        (total, weighted, squares) = (total + span_total, weighted + span_weighted, squares + span_squares);
    }
    let total = total.sum();
    let nll = total.ln() + (largest - chosen);
    let (smoothing, vocab_size) = (loss.smoothing(), logits.len() as f32);
    let mean_logit = sum::<V>(logits) / vocab_size;
    let (value, factor) = match loss {
        TokenLoss::Nll => (nll, 1.0),
        TokenLoss::Smoothed(_) => (nll + smoothing * (chosen - mean_logit), 1.0),
        TokenLoss::Dft => (nll, (-nll).exp()),
    };

    if let Some(weight) = weight {
        // The gradient is softmax - one-hot. Subtracting before rounding lets a confident target keep its small
        // gradient.
        let at_target = exps.part(target..target + 1);
        at_target.store(0, at_target.load::<V>(0) - V::splat((1.0 - smoothing) * total));
        let (weight, spread) = (weight * factor, smoothing / vocab_size);
        for col in logits.columns::<V>() {
            logits.store(col, exps.load::<V>(col) * V::splat(weight / total) - V::splat(weight * spread));
        }
    }
    let hit = chosen == largest && before < largest;
    let entropy = total.ln() - weighted.sum() / total;
    [factor * value, f32::from(hit), entropy, mean_logit, (squares.sum() / (total * total)).ln()]
}

#[inline(always)]
fn sum<V: Vector>(row: RawRow) -> f32 {
    let mut sum = V::zero();
    for col in row.columns::<V>() {
        sum = sum + row.load(col);
    }
    sum.sum()
}
