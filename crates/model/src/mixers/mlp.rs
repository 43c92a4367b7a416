//! The feed-forward network: output(f(input(x))), or gated, as in SwiGLU, output(f(input(x)) · up).

use std::ops::Range;

use anyhow::Result;
use kernels::{Activation, Tensor};

use super::gate;
use crate::context::Context;
use crate::layers::Destination;
use crate::layers::linear::{self, Linear, LinearSpec};
use crate::params::Scope;
use crate::stream::{SideKey, SideValues};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MlpSpec {
    /// The layer whose output is activated. In a gated MLP this is the gate.
    pub(crate) input: LinearSpec,
    pub(crate) up: Option<Up>,
    pub(crate) output: LinearSpec,
    pub(crate) intermediate_size: usize,
    pub(crate) activation: Activation,
}

/// What a gated MLP multiplies its activation by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Up {
    Separate(LinearSpec),
    /// The second half of the input layer's outputs.
    Fused,
    /// This layer's columns of the per-layer embeddings.
    PerLayerInput,
}

pub(crate) struct Mlp {
    /// In most gated MLPs, this is the gate and `up` side by side.
    input: Linear,
    per_layer_columns: Option<Range<usize>>,
    intermediate_size: usize,
    activation: Activation,
    output: Linear,
}

pub(crate) struct Saved {
    projected: Tensor,
    per_layer_inputs: Option<Tensor>,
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
    pub(crate) fn declare(scope: &mut Scope, spec: &MlpSpec, hidden_size: usize, layer: usize) -> Self {
        let MlpSpec { input, up, output, intermediate_size: size, activation } = *spec;
        let inputs = match up {
            Some(Up::Separate(up)) => vec![(input, size), (up, size)],
            Some(Up::Fused) => vec![(input, 2 * size)],
            Some(Up::PerLayerInput) | None => vec![(input, size)],
        };
        Self {
            input: Linear::declare_fused(scope, hidden_size, inputs),
            per_layer_columns: (up == Some(Up::PerLayerInput)).then(|| layer * size..(layer + 1) * size),
            intermediate_size: size,
            activation,
            output: Linear::declare(scope, output, size, hidden_size),
        }
    }

    pub(crate) fn forward(
        &self,
        cx: Context,
        x: Tensor,
        side: &SideValues,
        y: Option<Destination>,
    ) -> Result<Saved> {
        let (projected, input) = self.input.forward(cx, &x)?;
        let per_layer_inputs = self.per_layer_columns.as_ref().map(|_| side.get(SideKey::PerLayerInputs));
        let (gate, up) = self.split(&projected);
        let up = up.or(self.own_columns(per_layer_inputs.as_ref()));
        let hidden = gate::forward(cx, self.activation, &gate, up.as_ref())?;
        let output = self.output.forward_into(cx, &hidden, y)?;
        Ok(Saved { projected, per_layer_inputs, input, output })
    }

    /// In place, this turns `projected` into its gradient.
    pub(crate) fn backward(
        &self,
        cx: Context,
        saved: Saved,
        d_y: &Tensor,
        d_side: &mut SideValues,
        d_x: Destination,
    ) -> Result<()> {
        let Saved { projected, per_layer_inputs, input, output } = saved;
        let (gate, mut up) = self.split(&projected);
        if let Some((all, columns)) = per_layer_inputs.zip(self.per_layer_columns.clone()) {
            let d_own = d_side
                .shared_gradient(cx.device(), SideKey::PerLayerInputs, &all)?
                .col_range(columns.clone());
            cx.device().copy(&all.col_range(columns), &d_own)?;
            up = Some(d_own);
        }
        gate::backward(cx, (&self.output, output), d_y, self.activation, (&gate, up.as_ref()))?;
        self.input.backward_into(cx, input, &projected, d_x)
    }

    /// Returns the activation's input, and its factor if the input layer makes one.
    fn split(&self, projected: &Tensor) -> (Tensor, Option<Tensor>) {
        let size = self.intermediate_size;
        (projected.col_range(0..size), (projected.cols() > size).then(|| projected.col_range(size..2 * size)))
    }

    fn own_columns(&self, per_layer_inputs: Option<&Tensor>) -> Option<Tensor> {
        Some(per_layer_inputs?.col_range(self.per_layer_columns.clone()?))
    }
}
