//! Matrix multiplication (GEMM), with a fused bias and residual.

use anyhow::Result;
use quant::Format;

use super::support::check;
use super::support::scalar::{decoded, fill, get, get_or, sum};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Tensor};

/// `out = scale · a b + bias + addend`, accumulated in fp32. Any operand may be a range of columns.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    /// The left operand: [m, k], or [k, m] if transposed.
    pub a: &'a Tensor,
    pub transpose_a: bool,
    /// The right operand, of `a`'s dtype: [k, n], or [n, k] if transposed.
    pub b: &'a Tensor,
    pub transpose_b: bool,
    /// If this is set, `b` is that matrix quantised: a U32 vector, whose values are rounded to `a`'s dtype.
    pub b_format: Option<Format>,
    pub scale: f32,
    /// A vector of `a`'s dtype that is added to every row: [1, n].
    pub bias: Option<&'a Tensor>,
    /// A matrix of `out`'s shape and dtype. It may be `out` itself.
    pub addend: Option<&'a Tensor>,
    /// The result, in fp32 or in `a`'s dtype: [m, n].
    pub out: &'a Tensor,
}

impl<'a> Matmul<'a> {
    /// Returns `out = a b`. Set the other fields with struct update syntax.
    pub fn new(a: &'a Tensor, b: &'a Tensor, out: &'a Tensor) -> Self {
        Self {
            a,
            transpose_a: false,
            b,
            transpose_b: false,
            b_format: None,
            scale: 1.0,
            bias: None,
            addend: None,
            out,
        }
    }

    /// Returns (m, n, k).
    pub fn dimensions(&self) -> (usize, usize, usize) {
        let (m, k) = transposed_if(self.transpose_a, self.a.shape());
        let (_, n) = transposed_if(self.transpose_b, self.b.shape());
        (m, if self.b_format.is_some() { self.out.cols() } else { n }, k)
    }
}

fn transposed_if(transpose: bool, (row, col): (usize, usize)) -> (usize, usize) {
    if transpose { (col, row) } else { (row, col) }
}

impl Operation for Matmul<'_> {
    fn label(&self) -> &'static str {
        match (self.transpose_a, self.transpose_b) {
            (false, true) => "matmul A·Bᵀ",
            (false, false) => "matmul A·B",
            (true, _) => "matmul Aᵀ·B",
        }
    }

    fn check(&self) {
        let (m, n, k) = self.dimensions();
        let dtype = self.a.dtype();
        let out_dtype = if self.out.dtype() == Dtype::F32 { Dtype::F32 } else { dtype };
        assert!(dtype != Dtype::U32, "`a` is {:?}, and must hold floats", self.a);
        match self.b_format {
            Some(format) => check::quantized("b", self.b, format, k * n),
            None => check::strided("b", self.b, transposed_if(self.transpose_b, (k, n)), dtype),
        }
        check::strided("bias", self.bias, (1, n), dtype);
        check::strided("addend", self.addend, (m, n), out_dtype);
        check::strided("out", self.out, (m, n), out_dtype);
    }

    fn reference(&self) {
        let Self { a, transpose_a, b, transpose_b, b_format, scale, bias, addend, out } = *self;
        let (_, n, k) = self.dimensions();
        let dense = b_format.map(|format| decoded(b, format, transposed_if(transpose_b, (k, n)), a.dtype()));
        let b = dense.as_ref().unwrap_or(b);
        let at = |tensor, transpose, row, col| {
            let (row, col) = transposed_if(transpose, (row, col));
            get(tensor, row, col)
        };
        fill(out, |i, j| {
            let dot = sum(k, |p| at(a, transpose_a, i, p) * at(b, transpose_b, p, j));
            f64::from(scale) * dot + get_or(0.0, bias, 0, j) + get_or(0.0, addend, i, j)
        });
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "matmul", run: case }, super::quantized_matmul::CASE];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    // Operands are column ranges of wider matrices, as the parts of a fused weight are.
    let operand = |shape, transpose| -> Result<Tensor> {
        let (rows, cols) = transposed_if(transpose, shape);
        Ok(fixture.random(rows, 2 * cols, dtype)?.col_range(cols..2 * cols))
    };
    let mut results = Vec::new();
    for (m, n, k) in [(1, 1, 1), (7, 27, 101), (50, 128, 64), (7, 331, 1100), (1301, 18, 9)] {
        for (transpose_a, transpose_b) in [(false, false), (false, true), (true, false)] {
            let a = operand((m, k), transpose_a)?;
            let b = operand((k, n), transpose_b)?;
            let bias = fixture.random(1, n, dtype)?;
            let into = |out| Matmul { transpose_a, transpose_b, ..Matmul::new(&a, &b, out) };

            let biased = fixture.output(m, n, dtype)?;
            device.run(Matmul { bias: Some(&bias), ..into(&biased) })?;

            let residual = fixture.random(m, n, Dtype::F32)?;
            let summed = fixture.output(m, n, Dtype::F32)?;
            device.run(Matmul { bias: Some(&bias), addend: Some(&residual), ..into(&summed) })?;

            let wide = fixture.random(m, n + 4, Dtype::F32)?;
            let columns = wide.col_range(4..n + 4);
            device.run(Matmul { scale: 0.5, addend: Some(&columns), ..into(&columns) })?;

            let in_place = fixture.random(m, n, dtype)?;
            device.run(Matmul { addend: Some(&in_place), ..into(&in_place) })?;
            results.extend([biased, summed, wide, in_place]);
        }
    }
    Ok(results)
}
