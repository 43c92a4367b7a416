//! Grouped GEMMs: each expert's rows meet that expert's matrix. An expert may have any number of rows, or none.
//!
//! The matrices of a group's experts are stacked, each below the last.

use anyhow::Result;
use quant::Format;

use super::support::check;
use super::support::scalar::{decoded, fill, get, get_or};
use super::{Case, ExpertGroup, Fixture, Matmul, Operation};
use crate::{Dtype, Gradient, Tensor};

/// For each expert e, `out[its rows] = scale · x[its rows] weights[e] + bias[e]`, accumulated in fp32. All operands have
/// one dtype.
#[derive(Clone, Copy)]
pub struct GroupedMatmul<'a> {
    pub group: &'a ExpertGroup,
    /// [rows, k]
    pub x: &'a Tensor,
    /// [experts · k, n], or [experts · n, k] if each is transposed.
    pub weights: &'a Tensor,
    /// If this is set, `weights` is quantised, as the `b` of a [`Matmul`] may be.
    pub format: Option<Format>,
    pub transpose: bool,
    pub scale: f32,
    /// [experts, n]
    pub bias: Option<&'a Tensor>,
    /// Whether the result is added to `out`.
    pub accumulate: bool,
    /// [rows, n]
    pub out: &'a Tensor,
}

impl<'a> GroupedMatmul<'a> {
    /// Returns `out = x weights`. Set the other fields with struct update syntax.
    pub fn new(group: &'a ExpertGroup, x: &'a Tensor, weights: &'a Tensor, out: &'a Tensor) -> Self {
        Self {
            group,
            x,
            weights,
            format: None,
            transpose: false,
            scale: 1.0,
            bias: None,
            accumulate: false,
            out,
        }
    }

    fn weights_shape(&self) -> (usize, usize) {
        let (experts, k, n) = (self.group.experts(), self.x.cols(), self.out.cols());
        if self.transpose { (experts * n, k) } else { (experts * k, n) }
    }
}

/// For each expert e, `out[e] = scale · a[its rows]ᵀ b[its rows]`, which is zero if it has none.
#[derive(Clone, Copy)]
pub struct GroupedWeightGradient<'a> {
    pub group: &'a ExpertGroup,
    /// [rows, m]
    pub a: &'a Tensor,
    /// [rows, n], of `a`'s dtype.
    pub b: &'a Tensor,
    pub scale: f32,
    /// [experts · m, n], in fp32 or in `a`'s dtype.
    pub out: &'a Gradient,
}

/// For each expert e, `out[e] = Σ x[its rows]`: the gradient of its bias.
#[derive(Clone, Copy)]
pub struct GroupedSumRows<'a> {
    pub group: &'a ExpertGroup,
    /// [rows, cols]
    pub x: &'a Tensor,
    /// [experts, cols]
    pub out: &'a Gradient,
}

/// Returns one expert's matrix of a group's stack.
fn of_expert(group: &ExpertGroup, stacked: &Tensor, expert: usize) -> Tensor {
    let rows = stacked.rows() / group.experts();
    stacked.row_range(expert * rows..(expert + 1) * rows)
}

impl Operation for GroupedMatmul<'_> {
    fn label(&self) -> &'static str {
        if self.transpose { "grouped matmul A·Bᵀ" } else { "grouped matmul A·B" }
    }

    fn check(&self) {
        let ((rows, k), n, dtype) = (self.x.shape(), self.out.cols(), self.x.dtype());
        let experts = self.group.experts();
        self.group.check();
        check::float("x", self.x, (rows, k));
        match self.format {
            Some(format) => check::quantized("weights", self.weights, format, experts * n * k),
            None => check::typed("weights", self.weights, self.weights_shape(), dtype),
        }
        check::typed("bias", self.bias, (experts, n), dtype);
        check::typed("out", self.out, (rows, n), dtype);
    }

    fn reference(&self) {
        let Self { group, x, weights, format, transpose, scale, bias, accumulate, out } = *self;
        let dense = format.map(|format| decoded(weights, format, self.weights_shape(), x.dtype()));
        let weights = dense.as_ref().unwrap_or(weights);
        for (expert, rows) in group.rows_on_host().enumerate() {
            let (x, weight, out) =
                (x.row_range(rows.clone()), of_expert(group, weights, expert), out.row_range(rows));
            let bias = bias.map(|bias| of_expert(group, bias, expert));
            let (bias, addend) = (bias.as_ref(), accumulate.then_some(&out));
            Matmul { transpose_b: transpose, scale, bias, addend, ..Matmul::new(&x, &weight, &out) }
                .reference();
        }
    }
}

impl Operation for GroupedWeightGradient<'_> {
    fn label(&self) -> &'static str {
        "grouped matmul Aᵀ·B"
    }

    fn check(&self) {
        let ((rows, m), n, out) = (self.a.shape(), self.b.cols(), &self.out.tensor);
        self.group.check();
        check::float("a", self.a, (rows, m));
        check::typed("b", self.b, (rows, n), self.a.dtype());
        let out_dtype = if out.dtype() == Dtype::F32 { Dtype::F32 } else { self.a.dtype() };
        check::typed("out", out, (self.group.experts() * m, n), out_dtype);
    }

    fn reference(&self) {
        let Self { group, a, b, scale, out } = *self;
        for (expert, rows) in group.rows_on_host().enumerate() {
            let (a, b, own) =
                (a.row_range(rows.clone()), b.row_range(rows), of_expert(group, &out.tensor, expert));
            let addend = out.accumulate.then_some(&own);
            Matmul { transpose_a: true, scale, addend, ..Matmul::new(&a, &b, &own) }.reference();
        }
    }
}

impl Operation for GroupedSumRows<'_> {
    fn label(&self) -> &'static str {
        "bias gradients"
    }

    fn check(&self) {
        self.group.check();
        check::float("x", self.x, self.x.shape());
        check::float("out", &self.out.tensor, (self.group.experts(), self.x.cols()));
    }

    fn reference(&self) {
        let Self { group, x, out } = *self;
        let rows: Vec<_> = group.rows_on_host().collect();
        fill(&out.tensor, |expert, col| {
            rows[expert].clone().map(|row| get(x, row, col)).sum::<f64>()
                + get_or(0.0, out.addend(), expert, col)
        });
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "grouped matmul", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    // The last is the worst routing: one expert has every row.
    let shapes: [(&[u32], _, _); 4] = [
        (&[0, 0, 0], 1, 1),
        (&[3, 3, 40, 41, 41, 48], 27, 101),
        (&[120, 251, 256, 256, 290], 136, 168),
        (&[0, 0, 700, 700], 8, 16),
    ];
    for (starts, n, k) in shapes {
        let (group, rows) = fixture.expert_group(starts)?;
        let (group, experts) = (&group, starts.len() - 1);
        let (x, bias) = (&fixture.random(rows, k, dtype)?, &fixture.random(experts, n, dtype)?);
        for transpose in [false, true] {
            let weights = fixture.random(experts * k, n, dtype)?;
            let weights = &if transpose { weights.reshape(experts * n, k) } else { weights };
            let out = fixture.random(rows, n, dtype)?;
            let op = GroupedMatmul { transpose, ..GroupedMatmul::new(group, x, weights, &out) };
            device.run(GroupedMatmul { bias: transpose.then_some(bias), ..op })?;
            device.run(GroupedMatmul { scale: 0.5, accumulate: true, ..op })?;
            results.push(out);
        }
        let d_y = &fixture.random(rows, n, dtype)?;
        for (gradient_dtype, accumulate) in [(dtype, false), (Dtype::F32, true)] {
            let gradient = |rows: usize, cols| {
                let flat = fixture.gradient(rows * cols, gradient_dtype, accumulate)?;
                anyhow::Ok(Gradient { tensor: flat.tensor.reshape(rows, cols), accumulate })
            };
            let (d_weights, d_bias) = (gradient(experts * n, k)?, gradient(experts, n)?);
            device.run(GroupedWeightGradient { group, a: d_y, b: x, scale: 0.5, out: &d_weights })?;
            device.run(GroupedSumRows { group, x: d_y, out: &d_bias })?;
            results.extend([d_weights.tensor, d_bias.tensor]);
        }
    }
    Ok(results)
}
