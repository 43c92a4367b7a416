//! How most mixers end: output(activation(x) · up).

use anyhow::Result;
use kernels::{Activate, ActivateBackward, Activation, Tensor};

use crate::context::Context;
use crate::layers::Destination;
use crate::layers::linear::{self, Linear};

/// Returns activation(x) · up.
pub(super) fn forward(
    cx: Context,
    activation: Activation,
    x: &Tensor,
    up: Option<&Tensor>,
) -> Result<Tensor> {
    let out = cx.device().allocate_like(x, cx.compute())?;
    cx.device().run(Activate { activation, x, up, out: &out }).map(|()| out)
}

/// Goes back through the output layer and the gate, and turns `x` and `up` into their gradients in place. If the layer's
/// input was dropped, it is computed again on the way.
pub(super) fn backward(
    cx: Context,
    (output, mut saved): (&Linear, linear::Saved),
    d_y: &Tensor,
    activation: Activation,
    (x, up): (&Tensor, Option<&Tensor>),
) -> Result<()> {
    let d_input = cx.device().allocate(d_y.rows(), x.len() / d_y.rows(), cx.compute())?;
    let pending = output.backward_input(cx, d_y, Destination::replacing(&d_input))?;
    let recomputes = saved.x.is_none() && output.needs_input();
    // `x` may have a row for each head.
    let d_out = &d_input.reshape(x.rows(), x.cols());
    cx.device().run(ActivateBackward { activation, x, up, d_out, out: recomputes.then_some(d_out) })?;
    if recomputes {
        saved.x = Some(d_input);
    }
    output.backward_parameters(cx, saved, pending, false)
}
