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
}

/// `out = activation(x) · up`, all of one shape and dtype.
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

/// The backward pass of [`Activate`], in place. `x` and `up` become their gradients. `d_out` becomes the forward
/// output again, which therefore need not be saved.
#[derive(Clone, Copy)]
pub struct ActivateBackward<'a> {
    pub activation: Activation,
    pub x: &'a Tensor,
    pub up: Option<&'a Tensor>,
    pub d_out: &'a Tensor,
}

impl Operation for ActivateBackward<'_> {
    fn label(&self) -> &'static str {
        "activations"
    }

    fn check(&self) {
        check_inputs(self.x, self.up);
        check::typed("d_out", self.d_out, self.x.shape(), self.x.dtype());
    }

    fn reference(&self) {
        let Self { activation, x, up, d_out } = *self;
        for (i, j) in elements(x) {
            let (value, slope) = value_and_slope(activation, get(x, i, j));
            let factor = get_or(1.0, up, i, j);
            let d = get(d_out, i, j);
            set(x, i, j, d * factor * slope);
            if let Some(up) = up {
                set(up, i, j, d * value);
            }
            set(d_out, i, j, value * factor);
        }
    }
}

fn check_inputs(x: &Tensor, up: Option<&Tensor>) {
    check::float("x", x, x.shape());
    check::typed("up", up, x.shape(), x.dtype());
}

/// Returns f(x) and f'(x). Every activation has the form x · gate(x).
fn value_and_slope(activation: Activation, x: f64) -> (f64, f64) {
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
        Activation::Silu => {
            let sigmoid = 1.0 / (1.0 + (-x).exp());
            (sigmoid, sigmoid * (1.0 - sigmoid))
        }
    };
    (x * gate, gate + x * d_gate)
}

pub(super) const CASES: &[Case] = &[Case { name: "activations", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    for activation in [Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu] {
        // The larger range saturates every exponential.
        for (gated, range) in [(false, 4.0), (true, 4.0), (true, 300.0)] {
            let x = fixture.filled(23, 101, dtype, || range * fixture.uniform())?;
            let up = fixture.random(23, 101, dtype)?;
            let d_out = fixture.random(23, 101, dtype)?;
            let out = fixture.output(23, 101, dtype)?;
            device.run(Activate { activation, x: &x, up: gated.then_some(&up), out: &out })?;
            device.run(ActivateBackward { activation, x: &x, up: gated.then_some(&up), d_out: &d_out })?;
            results.extend([out, x, up, d_out]);
        }
    }
    Ok(results)
}
