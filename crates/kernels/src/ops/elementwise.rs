//! Zeroing, dropout or scaling with a residual add, the sum over rows that gives a bias's gradient, and transposition.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{dropout_factor, fill, fill_gradient, get, get_or, sum};
use super::{Case, Fixture, Operation};
use crate::{Dropout, Dtype, Gradient, Tensor};

/// Sets `out` to zero: a tensor of any dtype, or a range of columns of floats.
/// [`Backend::zero`](crate::Backend::zero) is short for it.
#[derive(Clone, Copy)]
pub struct Zero<'a> {
    pub out: &'a Tensor,
}

impl Operation for Zero<'_> {
    fn label(&self) -> &'static str {
        "zeroing"
    }

    fn check(&self) {
        if !self.out.is_contiguous() {
            check::strided_float("out", self.out, self.out.shape());
        }
    }

    fn reference(&self) {
        fill(self.out, |_, _| 0.0);
    }
}

/// `out = dropout(x) + addend`, all of one shape. With neither option it is a copy or a cast. Any operand may
/// be a range of columns.
#[derive(Clone, Copy)]
pub struct DropoutAdd<'a> {
    pub x: &'a Tensor,
    pub dropout: Option<Dropout<'a>>,
    pub addend: Option<&'a Tensor>,
    /// The result. It may be `x` or `addend` itself.
    pub out: &'a Tensor,
}

impl Operation for DropoutAdd<'_> {
    fn label(&self) -> &'static str {
        "casts, adds and dropout"
    }

    fn check(&self) {
        let shape = self.x.shape();
        check::strided_float("x", self.x, shape);
        check::dropout(self.dropout, self.x.rows());
        check::strided_float("addend", self.addend, shape);
        check::strided_float("out", self.out, shape);
    }

    fn reference(&self) {
        let Self { x, dropout, addend, out } = *self;
        fill(out, |i, j| get(x, i, j) * dropout_factor(dropout, i, 0, j) + get_or(0.0, addend, i, j));
    }
}

/// `out = factor · scalar · x + addend`. All but the scalar have one shape.
#[derive(Clone, Copy)]
pub struct Scale<'a> {
    pub x: &'a Tensor,
    pub factor: f32,
    /// A second factor, which lies on the device: [1, 1].
    pub scalar: Option<&'a Tensor>,
    pub addend: Option<&'a Tensor>,
    /// The result. It may be `x` or `addend` itself.
    pub out: &'a Tensor,
}

impl<'a> Scale<'a> {
    /// Returns `x = factor · x`. Set the other fields with struct update syntax.
    pub fn in_place(x: &'a Tensor, factor: f32) -> Self {
        Self { x, factor, scalar: None, addend: None, out: x }
    }
}

impl Operation for Scale<'_> {
    fn label(&self) -> &'static str {
        "casts, adds and dropout"
    }

    fn check(&self) {
        let shape = self.x.shape();
        check::float("x", self.x, shape);
        check::float("scalar", self.scalar, (1, 1));
        check::float("addend", self.addend, shape);
        check::float("out", self.out, shape);
    }

    fn reference(&self) {
        let Self { x, factor, scalar, addend, out } = *self;
        let factor = f64::from(factor) * get_or(1.0, scalar, 0, 0);
        fill(out, |i, j| factor * get(x, i, j) + get_or(0.0, addend, i, j));
    }
}

/// Sums the rows of `x`, [rows, cols], into `out`, [1, cols]. `x` may be a range of columns.
#[derive(Clone, Copy)]
pub struct SumRows<'a> {
    pub x: &'a Tensor,
    pub out: &'a Gradient,
}

impl Operation for SumRows<'_> {
    fn label(&self) -> &'static str {
        "bias gradients"
    }

    fn check(&self) {
        check::strided_float("x", self.x, self.x.shape());
        check::gradient("out", Some(self.out), self.x.cols());
    }

    fn reference(&self) {
        let Self { x, out } = *self;
        fill_gradient(Some(out), |j| sum(x.rows(), |i| get(x, i, j)));
    }
}

/// `out = xᵀ`. The dtypes may differ.
#[derive(Clone, Copy)]
pub struct Transpose<'a> {
    pub x: &'a Tensor,
    pub out: &'a Tensor,
}

impl Operation for Transpose<'_> {
    fn label(&self) -> &'static str {
        "casts, adds and dropout"
    }

    fn check(&self) {
        check::float("x", self.x, self.x.shape());
        check::float("out", self.out, (self.x.cols(), self.x.rows()));
    }

    fn reference(&self) {
        fill(self.out, |i, j| get(self.x, j, i));
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "dropout and sums", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    for (rows, cols) in [(150, 101), (1, 70_001), (1100, 72)] {
        let x = fixture.random(rows, 2 * cols, dtype)?.col_range(cols..2 * cols);
        let residual = fixture.random(rows, cols, Dtype::F32)?;
        let dropped = fixture.output(rows, cols, dtype)?;
        let token_keys = &fixture.token_keys(rows)?;
        let dropout = Some(Dropout { rate: 0.3, site: 5, token_keys });
        device.run(DropoutAdd { x: &residual, dropout, addend: None, out: &dropped })?;
        device.run(DropoutAdd { x: &x, dropout, addend: Some(&residual), out: &residual })?;

        let zeroed = fixture.output(rows, cols, dtype)?;
        device.zero(&zeroed)?;
        let wide = fixture.random(rows, 3 * cols, dtype)?;
        device.zero(&wide.col_range(0..cols))?;
        device.copy(&dropped, &wide.col_range(2 * cols..3 * cols))?;

        let (scaled, scalar) = (fixture.random(rows, cols, Dtype::F32)?, fixture.random(1, 1, dtype)?);
        device.run(Scale { scalar: Some(&scalar), ..Scale::in_place(&scaled, 1.0) })?;
        let branch = fixture.random(rows, cols, dtype)?;
        device.run(Scale { addend: Some(&scaled), out: &scaled, ..Scale::in_place(&branch, 0.22) })?;

        for (gradient_dtype, accumulate) in [(dtype, false), (Dtype::F32, true)] {
            let total = fixture.gradient(cols, gradient_dtype, accumulate)?;
            device.run(SumRows { x: &x, out: &total })?;
            results.push(total.tensor);
        }
        results.extend([dropped, residual, zeroed, wide, scaled]);
    }
    let transposed = fixture.output(37, 70, dtype)?;
    device.run(Transpose { x: &fixture.random(70, 37, dtype)?, out: &transposed })?;
    results.push(transposed);
    Ok(results)
}
