//! An expert's gated activation, times its routing weight.
//!
//! The weight is applied here and not after the down projection, which is linear. The backward pass then needs no
//! expert's output.

use std::ops::Range;

use anyhow::Result;

use super::activation::value_and_slope;
use super::support::check;
use super::support::scalar::{get, set};
use super::{Activation, Case, ExpertGroup, Fixture, Operation};
use crate::{Dtype, Tensor};

/// How the columns of a projection make a gated linear unit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Glu {
    /// activation(gate) · up, with the gates in the first half of the columns.
    Halves(Activation),
    /// g σ(alpha · g) · (u + 1), with g = min(gate, limit) and u = clamp(up, ±limit). Gates and ups alternate.
    Clamped { alpha: f32, limit: f32 },
}

/// `out = weights · glu(x)`
#[derive(Clone, Copy)]
pub struct WeightedGlu<'a> {
    pub glu: Glu,
    /// With no group, it takes all rows.
    pub group: Option<&'a ExpertGroup>,
    /// [rows, 2 · cols]
    pub x: &'a Tensor,
    /// fp32 [1, rows]
    pub weights: &'a Tensor,
    /// [rows, cols], of `x`'s dtype.
    pub out: &'a Tensor,
}

/// The backward pass of [`WeightedGlu`], in place: `x` becomes its gradient. `out` comes in as the gradient of the
/// output, and leaves as the output.
#[derive(Clone, Copy)]
pub struct WeightedGluBackward<'a> {
    pub forward: WeightedGlu<'a>,
    /// fp32 [1, rows]
    pub d_weights: &'a Tensor,
}

impl WeightedGlu<'_> {
    pub(crate) fn rows_on_host(&self) -> Range<usize> {
        self.group.map_or(0..self.x.rows(), ExpertGroup::all_rows_on_host)
    }

    /// Returns an output's two factors, each as its column of `x`, its value and its slope.
    fn factors(&self, row: usize, col: usize) -> [(usize, f64, f64); 2] {
        match self.glu {
            Glu::Halves(activation) => {
                let ((value, slope), up_col) =
                    (value_and_slope(activation, get(self.x, row, col)), self.out.cols() + col);
                [(col, value, slope), (up_col, get(self.x, row, up_col), 1.0)]
            }
            Glu::Clamped { alpha, limit } => {
                let (alpha, limit) = (f64::from(alpha), f64::from(limit));
                let (gate, up) = (get(self.x, row, 2 * col), get(self.x, row, 2 * col + 1));
                let (value, slope) = value_and_slope(Activation::Silu, alpha * gate.min(limit));
                [
                    (2 * col, value / alpha, slope * f64::from(gate <= limit)),
                    (2 * col + 1, up.clamp(-limit, limit) + 1.0, f64::from(up.abs() <= limit)),
                ]
            }
        }
    }
}

impl Operation for WeightedGlu<'_> {
    fn label(&self) -> &'static str {
        "activations"
    }

    fn check(&self) {
        let (rows, cols) = self.out.shape();
        self.group.inspect(|group| group.check());
        check::float("x", self.x, (rows, 2 * cols));
        check::typed("weights", self.weights, (1, rows), Dtype::F32);
        check::typed("out", self.out, (rows, cols), self.x.dtype());
    }

    fn reference(&self) {
        for row in self.rows_on_host() {
            for col in 0..self.out.cols() {
                let [(_, gate, _), (_, up, _)] = self.factors(row, col);
                set(self.out, row, col, get(self.weights, 0, row) * gate * up);
            }
        }
    }
}

impl Operation for WeightedGluBackward<'_> {
    fn label(&self) -> &'static str {
        "activations"
    }

    fn check(&self) {
        self.forward.check();
        check::typed("d_weights", self.d_weights, self.forward.weights.shape(), Dtype::F32);
    }

    fn reference(&self) {
        let WeightedGlu { x, weights, out, .. } = self.forward;
        for row in self.forward.rows_on_host() {
            let (weight, mut d_weight) = (get(weights, 0, row), 0.0);
            for col in 0..out.cols() {
                let [(gate_col, gate, gate_slope), (up_col, up, up_slope)] = self.forward.factors(row, col);
                let d = get(out, row, col);
                d_weight += d * gate * up;
                set(x, row, gate_col, d * weight * up * gate_slope);
                set(x, row, up_col, d * weight * gate * up_slope);
                set(out, row, col, weight * gate * up);
            }
            set(self.d_weights, 0, row, d_weight);
        }
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "experts' activations", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    let (group, rows) = fixture.expert_group(&[2, 9, 9, 20])?;
    let clamped = Glu::Clamped { alpha: 1.702, limit: 1.5 };
    for glu in [Glu::Halves(Activation::Silu), Glu::Halves(Activation::GeluTanh), clamped] {
        for (group, cols) in [(None, 37), (Some(&group), 296)] {
            let (x, weights) =
                (fixture.random(rows, 2 * cols, dtype)?, &fixture.random(1, rows, Dtype::F32)?);
            let (out, d_out) = (fixture.random(rows, cols, dtype)?, fixture.random(rows, cols, dtype)?);
            let d_weights = fixture.random(1, rows, Dtype::F32)?;
            let forward = WeightedGlu { glu, group, x: &x, weights, out: &out };
            device.run(forward)?;
            device.run(WeightedGluBackward {
                forward: WeightedGlu { out: &d_out, ..forward },
                d_weights: &d_weights,
            })?;
            results.extend([x, out, d_out, d_weights]);
        }
    }
    Ok(results)
}
