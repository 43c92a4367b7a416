//! The optimizer's operations: the squared gradient norm, and AdamW.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, get, sum};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Tensor};

/// Writes the sum of the squares of the fp32 vector `x` to `out`, fp32 [1, 1].
#[derive(Clone, Copy)]
pub struct SumSquares<'a> {
    pub x: &'a Tensor,
    pub out: &'a Tensor,
}

impl Operation for SumSquares<'_> {
    fn label(&self) -> &'static str {
        "gradient norm"
    }

    fn check(&self) {
        check::typed("x", self.x, (1, self.x.len()), Dtype::F32);
        check::typed("out", self.out, (1, 1), Dtype::F32);
    }

    fn reference(&self) {
        fill(self.out, |_, _| sum(self.x.len(), |j| get(self.x, 0, j).powi(2)));
    }
}

/// One AdamW update, in place, on fp32 vectors of one length. With g = gradient · clip:
///
/// ```text
/// exp_avg    += (g - exp_avg) · one_minus_beta1
/// exp_avg_sq += (g² - exp_avg_sq) · one_minus_beta2
/// weights     = weights · decay - step_size · exp_avg / (√exp_avg_sq · variance_correction + epsilon)
/// ```
#[derive(Clone, Copy)]
pub struct AdamW<'a> {
    pub scalars: AdamWScalars,
    pub gradient: &'a Tensor,
    pub weights: &'a Tensor,
    pub exp_avg: &'a Tensor,
    pub exp_avg_sq: &'a Tensor,
    /// A bf16 vector that also receives the new weights.
    pub bf16_copy: Option<&'a Tensor>,
}

/// The scalars of one [`AdamW`] update, with those that depend on the step t already worked out.
#[derive(Clone, Copy, Debug)]
pub struct AdamWScalars {
    /// The factor by which clipping scales the gradient.
    pub clip: f32,
    pub one_minus_beta1: f32,
    pub one_minus_beta2: f32,
    /// 1 - lr · weight_decay
    pub decay: f32,
    /// lr / (1 - β₁ᵗ)
    pub step_size: f32,
    /// 1 / √(1 - β₂ᵗ)
    pub variance_correction: f32,
    pub epsilon: f32,
}

impl Operation for AdamW<'_> {
    fn label(&self) -> &'static str {
        "AdamW"
    }

    fn check(&self) {
        let shape = (1, self.weights.len());
        check::typed("gradient", self.gradient, shape, Dtype::F32);
        check::typed("weights", self.weights, shape, Dtype::F32);
        check::typed("exp_avg", self.exp_avg, shape, Dtype::F32);
        check::typed("exp_avg_sq", self.exp_avg_sq, shape, Dtype::F32);
        check::typed("bf16_copy", self.bf16_copy, shape, Dtype::Bf16);
    }

    fn reference(&self) {
        let Self { scalars, gradient, weights, exp_avg, exp_avg_sq, bf16_copy } = *self;
        let g = |j| get(gradient, 0, j) * f64::from(scalars.clip);
        let m = |j| get(exp_avg, 0, j);
        let v = |j| get(exp_avg_sq, 0, j);
        fill(exp_avg, |_, j| m(j) + (g(j) - m(j)) * f64::from(scalars.one_minus_beta1));
        fill(exp_avg_sq, |_, j| v(j) + (g(j) * g(j) - v(j)) * f64::from(scalars.one_minus_beta2));
        fill(weights, |_, j| {
            let denominator =
                v(j).sqrt() * f64::from(scalars.variance_correction) + f64::from(scalars.epsilon);
            get(weights, 0, j) * f64::from(scalars.decay) - f64::from(scalars.step_size) * m(j) / denominator
        });
        if let Some(copy) = bf16_copy {
            fill(copy, |_, j| get(weights, 0, j));
        }
    }
}

pub(super) const CASES: &[Case] =
    &[Case { name: "gradient norm", run: sum_squares_case }, Case { name: "AdamW", run: adamw_case }];

fn sum_squares_case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for len in [1, 61, 40_000, 150_001] {
        let out = fixture.output(1, 1, Dtype::F32)?;
        fixture.device.run(SumSquares { x: &fixture.random(1, len, Dtype::F32)?, out: &out })?;
        results.push(out);
    }
    Ok(results)
}

fn adamw_case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    Ok([adamw_update(fixture, 70_003)?, adamw_update(fixture, 5000)?].concat())
}

fn adamw_update(fixture: &Fixture, len: usize) -> Result<Vec<Tensor>> {
    let scalars = AdamWScalars {
        clip: 0.7,
        one_minus_beta1: 0.2,
        one_minus_beta2: 0.05,
        decay: 0.99,
        step_size: 0.1,
        variance_correction: 1.5,
        epsilon: 1e-2,
    };
    let gradient = fixture.random(1, len, Dtype::F32)?;
    let weights = fixture.random(1, len, Dtype::F32)?;
    let exp_avg = fixture.random(1, len, Dtype::F32)?;
    let exp_avg_sq = fixture.filled(1, len, Dtype::F32, || fixture.uniform().abs())?;
    let bf16_copy =
        if fixture.dtype == Dtype::Bf16 { Some(fixture.output(1, len, Dtype::Bf16)?) } else { None };
    fixture.device.run(AdamW {
        scalars,
        gradient: &gradient,
        weights: &weights,
        exp_avg: &exp_avg,
        exp_avg_sq: &exp_avg_sq,
        bf16_copy: bf16_copy.as_ref(),
    })?;
    Ok([weights, exp_avg, exp_avg_sq].into_iter().chain(bf16_copy).collect())
}
