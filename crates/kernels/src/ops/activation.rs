//! Activation functions, alone or gated as in SwiGLU and GeGLU.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use anyhow::Result;

use super::support::check;
use super::support::scalar::{elements, fill, get, get_or, set};
use super::{Case, Fixture, Operation};
use crate::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Relu,
    /// x Φ(x)
    Gelu,
    /// x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2
    GeluTanh,
    /// x σ(x)
    Silu,
    /// σ(x), which as a gate scales attention's output
    Sigmoid,
    /// x, which with a gate is a plain product
    Identity,
}

/// `out = activation(x) · up`, all of one shape and dtype. `x` and `up` may be ranges of columns.
#[derive(Clone, Copy)]
pub struct Activate<'a> {
    pub activation: Activation,
    pub x: &'a Tensor,
    pub up: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

impl Operation for Activate<'_> {
    fn label(&self) -> &'static str {
        "activations"
    }

    fn check(&self) {
        check_inputs(self.x, self.up);
        check::typed("out", self.out, self.x.shape(), self.x.dtype());
    }

    fn reference(&self) {
        let Self { activation, x, up, out } = *self;
        fill(out, |i, j| value_and_slope(activation, get(x, i, j)).0 * get_or(1.0, up, i, j));
    }
}

/// The backward pass of [`Activate`], in place: `x` and `up` become their gradients.
#[derive(Clone, Copy)]
pub struct ActivateBackward<'a> {
    pub activation: Activation,
    pub x: &'a Tensor,
    pub up: Option<&'a Tensor>,
    pub d_out: &'a Tensor,
    /// This gets the forward output again, for a caller that has not saved it. It may be `d_out` itself.
    pub out: Option<&'a Tensor>,
}

impl Operation for ActivateBackward<'_> {
    fn label(&self) -> &'static str {
        "activations"
    }

    fn check(&self) {
        check_inputs(self.x, self.up);
        check::typed("d_out", self.d_out, self.x.shape(), self.x.dtype());
        check::typed("out", self.out, self.x.shape(), self.x.dtype());
    }

    fn reference(&self) {
        let Self { activation, x, up, d_out, out } = *self;
        for (i, j) in elements(x) {
            let (value, slope) = value_and_slope(activation, get(x, i, j));
            let factor = get_or(1.0, up, i, j);
            let d = get(d_out, i, j);
            set(x, i, j, d * factor * slope);
            if let Some(up) = up {
                set(up, i, j, d * value);
            }
            if let Some(out) = out {
                set(out, i, j, value * factor);
            }
        }
    }
}

fn check_inputs(x: &Tensor, up: Option<&Tensor>) {
    check::strided_float("x", x, x.shape());
    check::strided("up", up, x.shape(), x.dtype());
}

/// Returns f(x) and f'(x). Every activation but the sigmoid has the form x · gate(x).
pub(super) fn value_and_slope(activation: Activation, x: f64) -> (f64, f64) {
    let sigmoid = 1.0 / (1.0 + (-x).exp());
    let (gate, d_gate) = match activation {
        Activation::Relu => (f64::from(x > 0.0), 0.0),
        Activation::Gelu => {
            ((1.0 + libm::erf(x * FRAC_1_SQRT_2)) / 2.0, (-x * x / 2.0).exp() / (2.0 * PI).sqrt())
        }
        Activation::GeluTanh => {
            let c = (2.0 / PI).sqrt();
            let tanh = (c * (x + 0.044715 * x.powi(3))).tanh();
            ((1.0 + tanh) / 2.0, (1.0 - tanh * tanh) * c * (1.0 + 3.0 * 0.044715 * x * x) / 2.0)
        }
        Activation::Silu => (sigmoid, sigmoid * (1.0 - sigmoid)),
        Activation::Sigmoid => return (sigmoid, sigmoid * (1.0 - sigmoid)),
        Activation::Identity => (1.0, 0.0),
    };
    (x * gate, gate + x * d_gate)
}

pub(super) const CASES: &[Case] = &[Case { name: "activations", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    use Activation::*;
    for activation in [Relu, Gelu, GeluTanh, Silu, Sigmoid, Identity] {
        // The larger range saturates every exponential.
        for (gated, range, cols) in [(false, 4.0, 101), (true, 4.0, 104), (true, 300.0, 104)] {
            // The two inputs are the halves of one GEMM's output.
            let both = fixture.random(23, 2 * cols, dtype)?;
            let (x, up) = (&both.col_range(0..cols), &both.col_range(cols..2 * cols));
            let up = gated.then_some(up);
            device.copy(&fixture.filled(23, cols, dtype, || range * fixture.uniform())?, x)?;
            let d_out = fixture.random(23, cols, dtype)?;
            let out = fixture.output(23, cols, dtype)?;
            device.run(Activate { activation, x, up, out: &out })?;
            let again = (range < 100.0).then_some(&d_out);
            device.run(ActivateBackward { activation, x, up, d_out: &d_out, out: again })?;
            results.extend([out, both.col_range(0..cols), both.col_range(cols..2 * cols), d_out]);
        }
    }
    Ok(results)
}
