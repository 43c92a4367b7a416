//! LayerNorm and RMSNorm.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, fill_gradient, get, get_or, set, sum};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Gradient, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// (x - mean) / sqrt(variance + epsilon)
    Layer,
    /// x / sqrt(mean(x²) + epsilon)
    Rms,
}

/// Normalises each row of `x`, then multiplies by `weight` and adds `bias`, which are both [1, cols].
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub kind: NormKind,
    pub epsilon: f32,
    pub x: &'a Tensor,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub out: &'a Tensor,
    /// An output for the backward pass, fp32 [rows, 2]: each row's mean (0 in RMSNorm) and its rstd, the factor
    /// that normalised it.
    pub stats: &'a Tensor,
}

impl Operation for Norm<'_> {
    fn label(&self) -> &'static str {
        "norms"
    }

    fn check(&self) {
        let (rows, cols) = self.x.shape();
        check::float("x", self.x, (rows, cols));
        check::float("weight", self.weight, (1, cols));
        check::float("bias", self.bias, (1, cols));
        check::float("out", self.out, (rows, cols));
        check::typed("stats", self.stats, (rows, 2), Dtype::F32);
    }

    fn reference(&self) {
        let Self { kind, epsilon, x, weight, bias, out, stats } = *self;
        for i in 0..x.rows() {
            let mean = if kind == NormKind::Layer { mean_of(x.cols(), |j| get(x, i, j)) } else { 0.0 };
            let variance = mean_of(x.cols(), |j| (get(x, i, j) - mean).powi(2));
            set(stats, i, 0, mean);
            set(stats, i, 1, 1.0 / (variance + f64::from(epsilon)).sqrt());
        }
        fill(out, |i, j| normalised(x, stats, i, j) * get_or(1.0, weight, 0, j) + get_or(0.0, bias, 0, j));
    }
}

/// The backward pass of [`Norm`]. With n the normalised row and g = d_out · weight:
///
/// ```text
/// d_x = rstd · (g - mean(g) - n · mean(g · n)) + addend        RMSNorm has no mean(g)
/// ```
#[derive(Clone, Copy)]
pub struct NormBackward<'a> {
    pub kind: NormKind,
    pub x: &'a Tensor,
    pub weight: Option<&'a Tensor>,
    /// What the forward pass wrote to [`Norm::stats`].
    pub stats: &'a Tensor,
    pub d_out: &'a Tensor,
    /// The gradient that bypassed the norm on the residual path.
    pub addend: Option<&'a Tensor>,
    /// The input's gradient. It may be `d_out` or `addend` itself.
    pub d_x: &'a Tensor,
    pub d_weight: Option<&'a Gradient>,
    pub d_bias: Option<&'a Gradient>,
}

impl Operation for NormBackward<'_> {
    fn label(&self) -> &'static str {
        "norms"
    }

    fn check(&self) {
        let (rows, cols) = self.x.shape();
        check::float("x", self.x, (rows, cols));
        check::float("weight", self.weight, (1, cols));
        check::typed("stats", self.stats, (rows, 2), Dtype::F32);
        check::float("d_out", self.d_out, (rows, cols));
        check::float("addend", self.addend, (rows, cols));
        check::float("d_x", self.d_x, (rows, cols));
        check::gradient("d_weight", self.d_weight, cols);
        check::gradient("d_bias", self.d_bias, cols);
    }

    fn reference(&self) {
        let Self { kind, x, weight, stats, d_out, addend, d_x, d_weight, d_bias } = *self;
        let (rows, cols) = x.shape();
        let n = |i, j| normalised(x, stats, i, j);
        let g = |i, j| get(d_out, i, j) * get_or(1.0, weight, 0, j);
        fill_gradient(d_weight, |j| sum(rows, |i| get(d_out, i, j) * n(i, j)));
        fill_gradient(d_bias, |j| sum(rows, |i| get(d_out, i, j)));
        for i in 0..rows {
            let mean_g = if kind == NormKind::Layer { mean_of(cols, |j| g(i, j)) } else { 0.0 };
            let mean_gn = mean_of(cols, |j| g(i, j) * n(i, j));
            fill(&d_x.row_range(i..i + 1), |_, j| {
                (g(i, j) - mean_g - n(i, j) * mean_gn) * get(stats, i, 1) + get_or(0.0, addend, i, j)
            });
        }
    }
}

fn mean_of(count: usize, term: impl Fn(usize) -> f64) -> f64 {
    sum(count, term) / count as f64
}

fn normalised(x: &Tensor, stats: &Tensor, row: usize, col: usize) -> f64 {
    (get(x, row, col) - get(stats, row, 0)) * get(stats, row, 1)
}

pub(super) const CASES: &[Case] = &[Case { name: "norms", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    for (kind, rows, cols, affine) in [
        (NormKind::Layer, 150, 60, true),
        (NormKind::Layer, 3, 1100, false),
        (NormKind::Layer, 61, 1100, true),
        (NormKind::Rms, 131, 14, true),
    ] {
        let biased = affine && kind == NormKind::Layer;
        let weight = fixture.random(1, cols, dtype)?;
        let bias = fixture.random(1, cols, dtype)?;
        let weight = affine.then_some(&weight);
        let bias = biased.then_some(&bias);
        let x = &fixture.random(rows, cols, if kind == NormKind::Rms { dtype } else { Dtype::F32 })?;
        let out = fixture.output(rows, cols, dtype)?;
        let stats = fixture.output(rows, 2, Dtype::F32)?;
        device.run(Norm { kind, epsilon: 1e-2, x, weight, bias, out: &out, stats: &stats })?;

        let d_out = fixture.random(rows, cols, dtype)?;
        let d_x = fixture.random(rows, cols, Dtype::F32)?;
        let d_weight = fixture.gradient(cols, !affine)?;
        let d_bias = fixture.gradient(cols, true)?;
        let backward = NormBackward {
            kind,
            x,
            weight,
            stats: &stats,
            d_out: &d_out,
            addend: Some(&d_x),
            d_x: &d_x,
            d_weight: affine.then_some(&d_weight),
            d_bias: biased.then_some(&d_bias),
        };
        device.run(backward)?;
        device.run(NormBackward { addend: None, d_x: &d_out, d_weight: None, d_bias: None, ..backward })?;
        results.extend([out, stats, d_x, d_out, d_weight.tensor, d_bias.tensor]);
    }
    Ok(results)
}
