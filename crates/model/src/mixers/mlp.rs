//! The feed-forward branch: out(f(in(x))), or with a gate out(f(in(x)) · up(x)).

use anyhow::Result;
use kernels::{Activation, Tensor};

use crate::layers::block::Branch;
use crate::layers::linear::{self, Destination, Linear};
use crate::params::Scope;
use crate::{Context, ModelSpec};

pub(crate) struct Mlp {
    input: Linear,
    up: Option<Linear>,
    activation: Activation,
    output: Linear,
}

/// The activation's output, the largest tensor of a block, is made again in the backward pass instead.
pub(crate) struct Saved {
    input: (Tensor, linear::Saved),
    up: Option<(Tensor, linear::Saved)>,
    output: linear::Saved,
}

impl Mlp {
    pub(crate) fn declare(scope: &mut Scope, model: &ModelSpec) -> Self {
        let ModelSpec { names, hidden_size, intermediate_size, .. } = *model;
        let mut linear = |name, inputs, outputs| {
            Linear::declare(scope.within(name), inputs, outputs, model.biases.mlp, names.input_major)
        };
        Self {
            input: linear(names.mlp_in, hidden_size, intermediate_size),
            up: names.mlp_up.map(|name| linear(name, hidden_size, intermediate_size)),
            activation: model.activation,
            output: linear(names.mlp_out, intermediate_size, hidden_size),
        }
    }
}

impl Branch for Mlp {
    type Saved = Saved;

    fn forward(&self, cx: Context, x: Tensor, y: Destination) -> Result<Saved> {
        let input = self.input.forward(cx, &x)?;
        let up = self.up.as_ref().map(|up| up.forward(cx, &x)).transpose()?;
        let hidden = cx.device().allocate_like(&input.0, cx.compute())?;
        cx.device().run(kernels::Activate {
            activation: self.activation,
            x: &input.0,
            up: up.as_ref().map(|up| &up.0),
            out: &hidden,
        })?;
        let mut output = self.output.forward_into(cx, &hidden, y)?;
        output.x = None;
        Ok(Saved { input, up, output })
    }

    fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor, mut d_x: Destination) -> Result<()> {
        let Saved { input, up, mut output } = saved;
        let d_hidden = cx.device().allocate_like(&input.0, cx.compute())?;
        let pending = self.output.backward_input(cx, d_y, Destination::replacing(&d_hidden))?;
        cx.device().run(kernels::ActivateBackward {
            activation: self.activation,
            x: &input.0,
            up: up.as_ref().map(|up| &up.0),
            d_out: &d_hidden,
        })?;
        // In place, that made the activation's output again, and turned its inputs into their gradients.
        output.x = Some(d_hidden);
        self.output.backward_parameters(cx, output, pending, false)?;
        for (layer, (d_output, saved)) in self.up.as_ref().zip(up).into_iter().chain([(&self.input, input)]) {
            layer.backward_into(cx, saved, &d_output, d_x)?;
            d_x = Destination::adding_to(d_x.tensor);
        }
        Ok(())
    }
}
