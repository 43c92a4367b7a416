//! Activations, alone or gated.

use anyhow::Result;
use kernels::{Activate, ActivateBackward, Activation};

use crate::launch::{Argument, Grid, group_len, launch};
use crate::queue::Queue;

pub(super) fn forward(queue: &dyn Queue, Activate { activation, x, up, out }: Activate) -> Result<()> {
    let (rows, cols) = x.shape();
    let n = group_len(cols, &[Some(x), up, Some(out)]);
    launch!(queue, activate{n, x, up, code(activation)}[Grid::of_threads(x.len() / n)](x, up, out, rows, cols))
}

pub(super) fn backward(queue: &dyn Queue, op: ActivateBackward) -> Result<()> {
    let ActivateBackward { activation, x, up, d_out, out } = op;
    let (rows, cols) = x.shape();
    let n = group_len(cols, &[Some(x), up, Some(d_out), out]);
    launch!(
        queue,
        activate_backward{n, x, up, out, code(activation)}[Grid::of_threads(x.len() / n)](
            Argument::updated(x), up.map(Argument::updated), d_out, out, rows, cols
        )
    )
}

/// Returns the value of the kernels' `enum Activation`.
pub(super) fn code(activation: Activation) -> usize {
    match activation {
        Activation::Relu => 0,
        Activation::Gelu => 1,
        Activation::GeluTanh => 2,
        Activation::Silu => 3,
        Activation::Sigmoid => 4,
        Activation::Identity => 5,
    }
}
