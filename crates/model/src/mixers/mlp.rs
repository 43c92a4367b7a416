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
    /// In a gated MLP, this is the gate and `up` side by side.
    input: Linear,
    intermediate_size: usize,
    activation: Activation,
    output: Linear,
}

pub(crate) struct Saved {
    projected: Tensor,
    input: linear::Saved,
    output: linear::Saved,
}

impl Saved {
    /// Frees the activation's output. The backward pass then recomputes it, for the price of writing it again.
    pub(crate) fn drop_activation(&mut self) {
        self.output.x = None;
    }
}

impl Mlp {
    pub(crate) fn declare(scope: &mut Scope, spec: &MlpSpec, hidden_size: usize) -> Self {
        let MlpSpec { input, up, output, intermediate_size, activation } = *spec;
        let inputs = [input].into_iter().chain(up).map(|module| (module, intermediate_size));
        Self {
            input: Linear::declare_fused(scope, hidden_size, inputs),
            intermediate_size,
            activation,
            output: Linear::declare(scope, output, intermediate_size, hidden_size),
        }
    }

    pub(crate) fn forward(&self, cx: Context, x: Tensor, y: Option<Destination>) -> Result<Saved> {
        let (projected, input) = self.input.forward(cx, &x)?;
        let (gate, up) = self.split(&projected);
        let hidden = cx.device().allocate_like(&gate, cx.compute())?;
        cx.device().run(Activate { activation: self.activation, x: &gate, up: up.as_ref(), out: &hidden })?;
        let output = self.output.forward_into(cx, &hidden, y)?;
        Ok(Saved { projected, input, output })
    }

    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor, d_x: Destination) -> Result<()> {
        let Saved { projected, input, mut output } = saved;
        let (gate, up) = self.split(&projected);
        let d_hidden = cx.device().allocate_like(&gate, cx.compute())?;
        let pending = self.output.backward_input(cx, d_y, Destination::replacing(&d_hidden))?;
        let recomputes = output.x.is_none() && self.output.needs_input();
        cx.device().run(ActivateBackward {
            activation: self.activation,
            x: &gate,
            up: up.as_ref(),
            d_out: &d_hidden,
            out: recomputes.then_some(&d_hidden),
        })?;
        // In place, that turned `projected` into its gradient, and perhaps `d_hidden` into the activation's output.
        output.x = output.x.or(recomputes.then_some(d_hidden));
        self.output.backward_parameters(cx, output, pending, false)?;
        self.input.backward_into(cx, input, &projected, d_x)
    }

    /// Returns the activation's input, and in a gated MLP its factor.
    fn split(&self, projected: &Tensor) -> (Tensor, Option<Tensor>) {
        let size = self.intermediate_size;
        (projected.col_range(0..size), (projected.cols() > size).then(|| projected.col_range(size..2 * size)))
    }
}
