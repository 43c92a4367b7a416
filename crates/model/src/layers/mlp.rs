//! The feed-forward branch: out(f(in(x))), or with a gate out(f(in(x)) · up(x)).

use anyhow::Result;
use kernels::{Activation, Tensor};

use super::block::Branch;
use super::linear::{Destination, Linear};
use crate::parameters::Scope;
use crate::{Context, Description};

pub(super) struct Mlp {
    input: Linear,
    up: Option<Linear>,
    activation: Activation,
    output: Linear,
}

/// The activation's output, the largest tensor of a block, is made again in the backward pass instead.
pub(super) struct Saved {
    x: Tensor,
    input: Tensor,
    up: Option<Tensor>,
}

impl Mlp {
    pub(super) fn declare(scope: &mut Scope, model: &Description) -> Self {
        let Description { names, width, mlp_width, .. } = *model;
        let mut linear = |name, inputs, outputs| {
            Linear::declare(scope.within(name), inputs, outputs, model.biases.mlp, names.input_major)
        };
        Self {
            input: linear(names.mlp_in, width, mlp_width),
            up: names.mlp_up.map(|name| linear(name, width, mlp_width)),
            activation: model.activation,
            output: linear(names.mlp_out, mlp_width, width),
        }
    }
}

impl Branch for Mlp {
    type Saved = Saved;

    fn forward(&self, cx: Context, x: Tensor, y: Destination) -> Result<Saved> {
        let input = self.input.forward(cx, &x)?;
        let up = self.up.as_ref().map(|up| up.forward(cx, &x)).transpose()?;
        let hidden = cx.device().allocate_like(&input, cx.compute())?;
        cx.device().activate(self.activation, &input, up.as_ref(), &hidden)?;
        self.output.forward_into(cx, &hidden, y)?;
        Ok(Saved { x, input, up })
    }

    fn backward(
        &self,
        cx: Context,
        Saved { x, input, up }: Saved,
        d_y: &Tensor,
        d_x: Destination,
    ) -> Result<()> {
        let d_hidden = cx.device().allocate_like(&input, cx.compute())?;
        self.output.backward_input(cx, d_y, Destination::replacing(&d_hidden))?;
        cx.device().activate_backward(self.activation, &input, up.as_ref(), &d_hidden)?;
        let (hidden, d_input, d_up) = (d_hidden, input, up);
        self.output.backward_parameters(cx, &hidden, d_y, false)?;
        if let Some((up, d_up)) = self.up.as_ref().zip(d_up) {
            up.backward_into(cx, &x, &d_up, d_x)?;
            return self.input.backward_into(cx, &x, &d_input, Destination::adding_to(d_x.tensor));
        }
        self.input.backward_into(cx, &x, &d_input, d_x)
    }
}
