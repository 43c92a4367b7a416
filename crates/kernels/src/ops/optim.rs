//! The optimizer's operations: the squared gradient norm, and AdamW.

use anyhow::Result;
use quant::{Format, moments};

use super::support::check;
use super::support::scalar::{decoded, fill, get, sum};
use super::{Case, Fixture, Operation};
use crate::host::{RawMatrix, bytes_of};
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
    /// Whether the moments are instead U32 vectors in the [`MOMENT_FORMATS`]. They are rounded after the weights have
    /// been updated.
    pub is_8bit: bool,
    /// A bf16 vector that also receives the new weights.
    pub bf16_copy: Option<&'a Tensor>,
}

pub const MOMENT_FORMATS: [Format; 2] = [moments::FIRST, moments::SECOND];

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
        for (moment, format) in [self.exp_avg, self.exp_avg_sq].into_iter().zip(MOMENT_FORMATS) {
            match self.is_8bit {
                true => check::quantized("moment", moment, format, shape.1),
                false => check::typed("moment", moment, shape, Dtype::F32),
            }
        }
        check::typed("bf16_copy", self.bf16_copy, shape, Dtype::Bf16);
    }

    fn reference(&self) {
        let Self { scalars, gradient, weights, exp_avg, exp_avg_sq, is_8bit, bf16_copy } = *self;
        if is_8bit {
            return self.reference_8bit();
        }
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

impl AdamW<'_> {
    fn reference_8bit(&self) {
        let stored = [self.exp_avg, self.exp_avg_sq];
        let dense = [0, 1].map(|i| decoded(stored[i], MOMENT_FORMATS[i], self.weights.shape(), Dtype::F32));
        AdamW { exp_avg: &dense[0], exp_avg_sq: &dense[1], is_8bit: false, ..*self }.reference();
        for (i, format) in MOMENT_FORMATS.into_iter().enumerate() {
            let blocks = RawMatrix::of(&dense[i]).row::<f32>(0).chunks(moments::BLOCK);
            for (block, stored) in blocks.zip(bytes_of(stored[i]).chunks_mut(format.super_block_bytes())) {
                moments::round(format, block, stored);
            }
        }
    }
}

pub(super) const CASES: &[Case] = &[
    Case { name: "gradient norm", run: sum_squares_case },
    Case { name: "AdamW", run: adamw_case },
    Case { name: "8-bit AdamW", run: adamw_8bit_case },
];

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

const SCALARS: AdamWScalars = AdamWScalars {
    clip: 0.7,
    one_minus_beta1: 0.2,
    one_minus_beta2: 0.05,
    decay: 0.99,
    step_size: 0.1,
    variance_correction: 1.5,
    epsilon: 1e-2,
};

fn adamw_update(fixture: &Fixture, len: usize) -> Result<Vec<Tensor>> {
    let gradient = fixture.random(1, len, Dtype::F32)?;
    let weights = fixture.random(1, len, Dtype::F32)?;
    let exp_avg = fixture.random(1, len, Dtype::F32)?;
    let exp_avg_sq = fixture.filled(1, len, Dtype::F32, || fixture.uniform().abs())?;
    let bf16_copy =
        if fixture.dtype == Dtype::Bf16 { Some(fixture.output(1, len, Dtype::Bf16)?) } else { None };
    fixture.device.run(AdamW {
        scalars: SCALARS,
        gradient: &gradient,
        weights: &weights,
        exp_avg: &exp_avg,
        exp_avg_sq: &exp_avg_sq,
        is_8bit: false,
        bf16_copy: bf16_copy.as_ref(),
    })?;
    Ok([weights, exp_avg, exp_avg_sq].into_iter().chain(bf16_copy).collect())
}

/// A moment within rounding of a midpoint might get either code, so the case has few elements. Its second block has
/// never had a gradient.
fn adamw_8bit_case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let (device, len, idle) = (fixture.device, 9 * moments::BLOCK + 45, moments::BLOCK..2 * moments::BLOCK);
    let moment = |format: Format| {
        let mut values: Vec<f32> = (0..len).map(|_| fixture.uniform().powi(3)).collect();
        if format == moments::SECOND {
            values.iter_mut().for_each(|value| *value = value.abs());
        }
        values[idle.clone()].fill(0.0);
        let mut stored = vec![0; format.bytes(len)];
        moments::encode(format, &values, &mut stored);
        fixture.words(&stored)
    };
    let (exp_avg, exp_avg_sq) = (&moment(moments::FIRST)?, &moment(moments::SECOND)?);
    let (gradient, weights) = (&fixture.random(1, len, Dtype::F32)?, &fixture.random(1, len, Dtype::F32)?);
    device.zero(&gradient.col_range(idle))?;
    let copy = (fixture.dtype == Dtype::Bf16).then(|| fixture.output(1, len, Dtype::Bf16)).transpose()?;
    let bf16_copy = copy.as_ref();
    device.run(AdamW {
        scalars: SCALARS,
        gradient,
        weights,
        exp_avg,
        exp_avg_sq,
        is_8bit: true,
        bf16_copy,
    })?;

    let mut results: Vec<Tensor> = [weights].into_iter().chain(bf16_copy).cloned().collect();
    for (moment, format) in [exp_avg, exp_avg_sq].into_iter().zip(MOMENT_FORMATS) {
        let dense = device.allocate(1, len, Dtype::F32)?;
        device.write(&device.read_quantized(moment, format, len)?, &dense)?;
        results.push(dense);
    }
    Ok(results)
}
