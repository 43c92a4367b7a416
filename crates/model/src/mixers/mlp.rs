//! The feed-forward network: output(f(input(x))), or gated, as in SwiGLU, output(f(input(x)) · up(x)).

use anyhow::Result;
use kernels::{Activate, ActivateBackward, Activation, Tensor};

use crate::context::Context;
use crate::layers::Destination;
use crate::layers::linear::{self, Linear, LinearSpec};
use crate::params::Scope;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MlpSpec {
    /// The layer whose output is activated. In a gated MLP this is the gate.
    pub(crate) input: LinearSpec,
    pub(crate) up: Option<LinearSpec>,
    pub(crate) output: LinearSpec,
    pub(crate) intermediate_size: usize,
    pub(crate) activation: Activation,
}

pub(crate) struct Mlp {
    input: Linear,
    up: Option<Linear>,
    activation: Activation,
    output: Linear,
}

/// The activation's output, the largest tensor of a block, is not saved: the backward pass recomputes it.
pub(crate) struct Saved {
    pre_activation: Tensor,
    up_output: Option<Tensor>,
    input: linear::Saved,
    up: Option<linear::Saved>,
    output: linear::Saved,
}

impl Mlp {
    pub(crate) fn declare(scope: &mut Scope, spec: &MlpSpec, hidden_size: usize) -> Self {
        Self {
            input: Linear::declare(scope, spec.input, hidden_size, spec.intermediate_size),
            up: spec.up.map(|up| Linear::declare(scope, up, hidden_size, spec.intermediate_size)),
            activation: spec.activation,
            output: Linear::declare(scope, spec.output, spec.intermediate_size, hidden_size),
        }
    }

    pub(crate) fn forward(&self, cx: Context, x: Tensor, y: Destination) -> Result<Saved> {
        let (pre_activation, input) = self.input.forward(cx, &x)?;
        let (up_output, up) = self.up.as_ref().map(|up| up.forward(cx, &x)).transpose()?.unzip();
        let hidden = cx.device().allocate_like(&pre_activation, cx.compute())?;
        let activation = self.activation;
        cx.device().run(Activate { activation, x: &pre_activation, up: up_output.as_ref(), out: &hidden })?;
        let mut output = self.output.forward_into(cx, &hidden, y)?;
        output.x = None;
        Ok(Saved { pre_activation, up_output, input, up, output })
    }

    pub(crate) fn backward(
        &self,
        cx: Context,
        saved: Saved,
        d_y: &Tensor,
        mut d_x: Destination,
    ) -> Result<()> {
        let Saved { pre_activation, up_output, input, up, mut output } = saved;
        let d_hidden = cx.device().allocate_like(&pre_activation, cx.compute())?;
        let pending = self.output.backward_input(cx, d_y, Destination::replacing(&d_hidden))?;
        let activation = self.activation;
        cx.device().run(ActivateBackward {
            activation,
            x: &pre_activation,
            up: up_output.as_ref(),
            d_out: &d_hidden,
        })?;
        // In place, that turned the activation's inputs into their gradients, and `d_hidden` into its output.
        let (d_pre_activation, d_up_output, hidden) = (pre_activation, up_output, d_hidden);
        output.x = Some(hidden);
        self.output.backward_parameters(cx, output, pending, false)?;
        if let (Some(layer), Some(saved), Some(d_up_output)) = (&self.up, up, d_up_output) {
            layer.backward_into(cx, saved, &d_up_output, d_x)?;
            d_x = Destination::adding_to(d_x.tensor);
        }
        self.input.backward_into(cx, input, &d_pre_activation, d_x)
    }
}
