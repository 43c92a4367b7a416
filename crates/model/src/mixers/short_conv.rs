//! LFM2's gated short convolution: output(C · conv(B · x)), where one projection makes B, C and x.

use anyhow::Result;
use kernels::{ActivateBackward, Activation, Tensor};

use super::gate;
use crate::context::Context;
use crate::layers::Destination;
use crate::layers::conv::{Conv, ConvSpec};
use crate::layers::linear::{self, Linear, LinearSpec};
use crate::params::Scope;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ShortConvSpec {
    pub(crate) input: LinearSpec,
    pub(crate) conv: ConvSpec,
    pub(crate) output: LinearSpec,
}

pub(crate) struct ShortConv {
    input: Linear,
    conv: Conv,
    output: Linear,
}

pub(crate) struct Saved {
    input: linear::Saved,
    projected: Tensor,
    convolved: Tensor,
    output: linear::Saved,
}

impl ShortConv {
    pub(crate) fn declare(scope: &mut Scope, spec: &ShortConvSpec, hidden_size: usize) -> Self {
        Self {
            conv: Conv::declare(scope, spec.conv, hidden_size),
            input: Linear::declare(scope, spec.input, hidden_size, 3 * hidden_size),
            output: Linear::declare(scope, spec.output, hidden_size, hidden_size),
        }
    }

    pub(crate) fn forward(&self, cx: Context, x: Tensor, y: Option<Destination>) -> Result<Saved> {
        let (projected, input) = self.input.forward(cx, &x)?;
        let [b, c, x] = split(&projected);
        let convolved = self.conv.forward(cx, &product(cx, &b, &x)?)?;
        let mut output = self.output.forward_into(cx, &product(cx, &c, &convolved)?, y)?;
        // The backward pass makes both products again.
        output.x = None;
        Ok(Saved { input, projected, convolved, output })
    }

    /// In place, this turns `projected` and `convolved` into their gradients.
    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor, d_x: Destination) -> Result<()> {
        let Saved { input, projected, convolved, output } = saved;
        let [b, c, x] = split(&projected);
        let activation = Activation::Identity;
        gate::backward(cx, (&self.output, output), d_y, activation, (&c, Some(&convolved)))?;
        let d_product = cx.device().allocate_like(&convolved, cx.compute())?;
        self.conv.backward(cx, &product(cx, &b, &x)?, &convolved, &d_product)?;
        cx.device().run(ActivateBackward {
            activation,
            x: &b,
            up: Some(&x),
            d_out: &d_product,
            out: None,
        })?;
        self.input.backward_into(cx, input, &projected, d_x)
    }
}

fn split(projected: &Tensor) -> [Tensor; 3] {
    let size = projected.cols() / 3;
    [0, 1, 2].map(|part| projected.col_range(part * size..(part + 1) * size))
}

fn product(cx: Context, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    gate::forward(cx, Activation::Identity, a, Some(b))
}
