//! DoRA's two operations: the factor of each output of a layer, and scaling columns by those.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, get, get_or, set, sum};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Tensor};

/// Works out the norm of each row of W + s B A without forming that matrix:
///
/// ```text
/// norm[j]² = base_norms[j]² + Σᵢ b[j, i] · products[i, j],    where products = 2 s A Wᵀ + s² A Aᵀ Bᵀ
/// ```
#[derive(Clone, Copy)]
pub struct DoraFactors<'a> {
    /// The norms of the rows of W: fp32 [1, outputs].
    pub base_norms: &'a Tensor,
    /// [outputs, rank]
    pub b: &'a Tensor,
    /// fp32 [rank, outputs]
    pub products: &'a Tensor,
    /// fp32 [1, outputs]
    pub magnitudes: &'a Tensor,
    /// Gets magnitude / norm, and below that 1 / norm: fp32 [2, outputs]. Both are 0 for a row of zeros.
    pub out: &'a Tensor,
}

impl Operation for DoraFactors<'_> {
    fn label(&self) -> &'static str {
        "DoRA"
    }

    fn check(&self) {
        let (outputs, rank) = self.b.shape();
        check::typed("base_norms", self.base_norms, (1, outputs), Dtype::F32);
        check::float("b", self.b, (outputs, rank));
        check::typed("products", self.products, (rank, outputs), Dtype::F32);
        check::typed("magnitudes", self.magnitudes, (1, outputs), Dtype::F32);
        check::typed("out", self.out, (2, outputs), Dtype::F32);
    }

    fn reference(&self) {
        let Self { base_norms, b, products, magnitudes, out } = *self;
        for j in 0..b.rows() {
            let square =
                get(base_norms, 0, j).powi(2) + sum(b.cols(), |i| get(b, j, i) * get(products, i, j));
            let inverse = if square <= 0.0 { 0.0 } else { square.sqrt().recip() };
            set(out, 0, j, get(magnitudes, 0, j) * inverse);
            set(out, 1, j, inverse);
        }
    }
}

/// `out = x ⊙ factors ⊙ times + bias + addend`. Any matrix may be a range of columns.
#[derive(Clone, Copy)]
pub struct ScaleColumns<'a> {
    pub x: &'a Tensor,
    /// fp32 [1, cols]
    pub factors: &'a Tensor,
    pub times: Option<&'a Tensor>,
    /// [1, cols]
    pub bias: Option<&'a Tensor>,
    pub addend: Option<&'a Tensor>,
    /// The result. It may be any of the other matrices.
    pub out: &'a Tensor,
}

impl<'a> ScaleColumns<'a> {
    /// Returns `out = x ⊙ factors`. Set the other fields with struct update syntax.
    pub fn new(x: &'a Tensor, factors: &'a Tensor, out: &'a Tensor) -> Self {
        Self { x, factors, times: None, bias: None, addend: None, out }
    }
}

impl Operation for ScaleColumns<'_> {
    fn label(&self) -> &'static str {
        "DoRA"
    }

    fn check(&self) {
        let (shape, row) = (self.x.shape(), (1, self.x.cols()));
        check::strided_float("x", self.x, shape);
        check::typed("factors", self.factors, row, Dtype::F32);
        check::strided_float("times", self.times, shape);
        check::float("bias", self.bias, row);
        check::strided_float("addend", self.addend, shape);
        check::strided_float("out", self.out, shape);
    }

    fn reference(&self) {
        let Self { x, factors, times, bias, addend, out } = *self;
        fill(out, |i, j| {
            let product = get(x, i, j) * get(factors, 0, j) * get_or(1.0, times, i, j);
            product + get_or(0.0, bias, 0, j) + get_or(0.0, addend, i, j)
        });
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "DoRA", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    for (rows, cols, rank) in [(3, 301, 5), (700, 104, 16)] {
        let base_norms = &fixture.filled(1, cols, Dtype::F32, || 9.0 + fixture.uniform())?;
        let (b, products) = (&fixture.random(cols, rank, dtype)?, &fixture.random(rank, cols, Dtype::F32)?);
        for zeroed in [base_norms.col_range(1..2), b.row_range(1..2)] {
            device.zero(&zeroed)?;
        }
        let (magnitudes, out) = (&fixture.random(1, cols, Dtype::F32)?, fixture.output(2, cols, Dtype::F32)?);
        device.run(DoraFactors { base_norms, b, products, magnitudes, out: &out })?;

        let (factors, x) =
            (&out.row_range(0..1), fixture.random(rows, 2 * cols, dtype)?.col_range(cols..2 * cols));
        let (bias, summed) = (fixture.random(1, cols, dtype)?, fixture.random(rows, cols, Dtype::F32)?);
        let op = ScaleColumns::new(&x, factors, &summed);
        device.run(ScaleColumns { bias: Some(&bias), addend: Some(&summed), ..op })?;
        let product = fixture.random(rows, cols, dtype)?;
        device.run(ScaleColumns { times: Some(&product), out: &product, ..op })?;
        results.extend([out, summed, product]);
    }
    Ok(results)
}
