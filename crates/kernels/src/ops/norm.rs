//! LayerNorm, RMSNorm and the L2 norm.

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
    /// x / sqrt(Σ x² + epsilon). In the formulas below, each of its means is a sum.
    L2,
}

impl NormKind {
    /// Returns what a sum over a vector of `dim` elements is divided by.
    pub(crate) fn divisor(self, dim: usize) -> usize {
        if self == Self::L2 { 1 } else { dim }
    }
}

/// A weight that is closer to zero than this, 2⁻⁶⁰, is applied as this. That is lost in the rounding of any sum, and
/// lets the backward pass divide the output by the weight.
pub const MIN_NORM_WEIGHT: f32 = 8.673_617e-19;

/// Normalises each vector of `x`, then multiplies by `weight` and adds `bias`, which are both [1, dim].
///
/// A row of `x` is one vector, or several of them as in QK norm. The rows of `stats` tell how many. `x` may be a range
/// of columns.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub kind: NormKind,
    pub epsilon: f32,
    pub x: &'a Tensor,
    pub weight: Option<&'a Tensor>,
    /// Whether the factor is 1 + weight, as in Gemma.
    pub zero_centered: bool,
    pub bias: Option<&'a Tensor>,
    /// This is added to the result, as the residual is to a normalised branch. It may be `out` itself.
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
    /// An output for the backward pass, fp32 [vectors, 2]: each vector's mean (0 in RMSNorm) and its rstd, the factor
    /// that normalised it.
    pub stats: &'a Tensor,
}

impl Operation for Norm<'_> {
    fn label(&self) -> &'static str {
        "norms"
    }

    fn check(&self) {
        let dim = check_input(self.x, self.weight, self.stats);
        check::float("bias", self.bias, (1, dim));
        check::float("addend", self.addend, self.x.shape());
        check::float("out", self.out, self.x.shape());
    }

    fn reference(&self) {
        let Self { kind, epsilon, x, weight, zero_centered, bias, addend, out, stats } = *self;
        for index in 0..stats.rows() {
            let (x, out) = (vector(x, stats, index), vector(out, stats, index));
            let addend = addend.map(|addend| vector(addend, stats, index));
            let mean = if kind == NormKind::Layer { mean_of(kind, x.cols(), |j| get(&x, 0, j)) } else { 0.0 };
            let variance = mean_of(kind, x.cols(), |j| (get(&x, 0, j) - mean).powi(2));
            set(stats, index, 0, mean);
            set(stats, index, 1, 1.0 / (variance + f64::from(epsilon)).sqrt());
            let n = |j| (get(&x, 0, j) - get(stats, index, 0)) * get(stats, index, 1);
            let added = |j| get_or(0.0, bias, 0, j) + get_or(0.0, addend.as_ref(), 0, j);
            fill(&out, |_, j| n(j) * nonzero(factor(weight, zero_centered, j)) + added(j));
        }
    }
}

/// The backward pass of [`Norm`]. With n the normalised vector and g = d_out · weight:
///
/// ```text
/// d_x = rstd · (g - mean(g) - n · mean(g · n)) + addend        RMSNorm has no mean(g)
/// ```
#[derive(Clone, Copy)]
pub struct NormBackward<'a> {
    pub kind: NormKind,
    /// The forward pass's input or, if `from_output`, its output.
    pub x: &'a Tensor,
    /// Whether n is the output over the weight, as it is where nothing was added. The input then need not be saved.
    pub from_output: bool,
    pub weight: Option<&'a Tensor>,
    pub zero_centered: bool,
    /// What the forward pass wrote to [`Norm::stats`].
    pub stats: &'a Tensor,
    pub d_out: &'a Tensor,
    /// The gradient that bypassed the norm on the residual path.
    pub addend: Option<&'a Tensor>,
    /// The input's gradient. It may be `d_out` or `addend` itself, or a range of columns.
    pub d_x: &'a Tensor,
    /// This also gets the input's gradient, in the dtype in which the next GEMMs take it. It may be `d_out` itself.
    pub d_x_copy: Option<&'a Tensor>,
    pub d_weight: Option<&'a Gradient>,
    pub d_bias: Option<&'a Gradient>,
}

impl Operation for NormBackward<'_> {
    fn label(&self) -> &'static str {
        "norms"
    }

    fn check(&self) {
        let (dim, shape) = (check_input(self.x, self.weight, self.stats), self.x.shape());
        check::float("d_out", self.d_out, shape);
        check::float("addend", self.addend, shape);
        check::strided_float("d_x", self.d_x, shape);
        check::float("d_x_copy", self.d_x_copy, shape);
        check::gradient("d_weight", self.d_weight, dim);
        check::gradient("d_bias", self.d_bias, dim);
    }

    fn reference(&self) {
        let Self { kind, x, from_output, stats, d_out, addend, d_x, d_x_copy, d_weight, d_bias, .. } = *self;
        let weight = |j| factor(self.weight, self.zero_centered, j);
        let (vectors, dim) = (stats.rows(), x.len() / stats.rows());
        let at = |tensor, i, j| get(&vector(tensor, stats, i), 0, j);
        let n = |i, j| match from_output {
            true => at(x, i, j) / nonzero(weight(j)),
            false => (at(x, i, j) - get(stats, i, 0)) * get(stats, i, 1),
        };
        let g = |i, j| at(d_out, i, j) * weight(j);
        fill_gradient(d_weight, |j| sum(vectors, |i| at(d_out, i, j) * n(i, j)));
        fill_gradient(d_bias, |j| sum(vectors, |i| at(d_out, i, j)));
        for i in 0..vectors {
            let mean_g = if kind == NormKind::Layer { mean_of(kind, dim, |j| g(i, j)) } else { 0.0 };
            let mean_gn = mean_of(kind, dim, |j| g(i, j) * n(i, j));
            fill(&vector(d_x, stats, i), |_, j| {
                let bypass = addend.map_or(0.0, |addend| at(addend, i, j));
                (g(i, j) - mean_g - n(i, j) * mean_gn) * get(stats, i, 1) + bypass
            });
        }
        if let Some(copy) = d_x_copy {
            fill(copy, |i, j| get(d_x, i, j));
        }
    }
}

/// Returns the length of a vector.
fn check_input(x: &Tensor, weight: Option<&Tensor>, stats: &Tensor) -> usize {
    let per_row = stats.rows() / x.rows();
    assert!(
        per_row > 0 && x.cols().is_multiple_of(per_row),
        "`stats` is {stats:?}, and does not divide {x:?}"
    );
    check::strided_float("x", x, x.shape());
    check::float("weight", weight, (1, x.cols() / per_row));
    check::typed("stats", stats, (x.rows() * per_row, 2), Dtype::F32);
    x.cols() / per_row
}

/// Views the vector that has this row of `stats`.
fn vector(tensor: &Tensor, stats: &Tensor, index: usize) -> Tensor {
    let (per_row, dim) = (stats.rows() / tensor.rows(), tensor.len() / stats.rows());
    let (row, first) = (index / per_row, index % per_row * dim);
    tensor.row_range(row..row + 1).col_range(first..first + dim)
}

fn factor(weight: Option<&Tensor>, zero_centered: bool, col: usize) -> f64 {
    weight.map_or(1.0, |weight| get(weight, 0, col) + f64::from(zero_centered))
}

fn nonzero(weight: f64) -> f64 {
    let min = f64::from(MIN_NORM_WEIGHT);
    if weight.abs() < min { min } else { weight }
}

fn mean_of(kind: NormKind, count: usize, term: impl Fn(usize) -> f64) -> f64 {
    sum(count, term) / kind.divisor(count) as f64
}

pub(super) const CASES: &[Case] = &[Case { name: "norms", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    for (kind, rows, per_row, dim, affine) in [
        (NormKind::Layer, 150, 1, 60, true),
        (NormKind::Layer, 3, 1, 1100, false),
        (NormKind::Layer, 61, 1, 1100, true),
        (NormKind::Rms, 131, 1, 14, true),
        (NormKind::Rms, 45, 3, 128, true),
        (NormKind::L2, 33, 4, 24, false),
    ] {
        let (cols, biased) = (per_row * dim, affine && kind == NormKind::Layer);
        let (weight, zero_centered) = (fixture.random(1, dim, dtype)?, dim == 128);
        device.zero(&weight.col_range(3..5))?;
        let bias = fixture.random(1, dim, dtype)?;
        let weight = affine.then_some(&weight);
        let bias = biased.then_some(&bias);
        let x_dtype = if kind == NormKind::Layer { Dtype::F32 } else { dtype };
        let x = &fixture.random(rows, 2 * cols, x_dtype)?.col_range(cols..2 * cols);
        let out = fixture.output(rows, cols, dtype)?;
        let stats = fixture.output(rows * per_row, 2, Dtype::F32)?;
        let forward = Norm {
            kind,
            epsilon: 1e-2,
            x,
            weight,
            zero_centered,
            bias,
            addend: None,
            out: &out,
            stats: &stats,
        };
        let residual = fixture.random(rows, cols, Dtype::F32)?;
        device.run(Norm { addend: Some(&residual), out: &residual, ..forward })?;
        device.run(forward)?;

        let d_out = fixture.random(rows, cols, dtype)?;
        let d_x = fixture.random(rows, cols, Dtype::F32)?;
        let d_x_copy = fixture.output(rows, cols, dtype)?;
        let d_weight = fixture.gradient(dim, if per_row > 1 { dtype } else { Dtype::F32 }, !affine)?;
        let d_bias = fixture.gradient(dim, Dtype::F32, true)?;
        let backward = NormBackward {
            kind,
            x,
            from_output: false,
            weight,
            zero_centered,
            stats: &stats,
            d_out: &d_out,
            addend: Some(&d_x),
            d_x: &d_x,
            d_x_copy: Some(&d_x_copy),
            d_weight: affine.then_some(&d_weight),
            d_bias: biased.then_some(&d_bias),
        };
        device.run(backward)?;
        let alone = NormBackward { addend: None, d_x_copy: None, d_weight: None, d_bias: None, ..backward };
        let wide = fixture.random(rows, 2 * cols, dtype)?;
        device.run(NormBackward { d_x: &wide.col_range(0..cols), ..alone })?;
        if !biased {
            // Two back ends may round `out` differently, so these results have its dtype.
            let (d_x, d_weight) = (fixture.output(rows, cols, dtype)?, fixture.gradient(dim, dtype, false)?);
            device.run(NormBackward {
                x: &out,
                from_output: true,
                d_x: &d_x,
                d_weight: Some(&d_weight),
                ..alone
            })?;
            results.extend([d_x, d_weight.tensor]);
        }
        device.run(NormBackward { d_x: &d_out, ..alone })?;
        results.extend([out, residual, stats, d_x, d_x_copy, wide, d_out, d_weight.tensor, d_bias.tensor]);
    }
    Ok(results)
}
