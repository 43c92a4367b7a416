//! Qwen's shared expert, which every token goes through: y = σ(gate(x)) · down(glu(gate_up(x))).

use anyhow::Result;
use kernels::{Activate, ActivateBackward, Activation, Dtype, Glu, Tensor, WeightedGlu, WeightedGluBackward};

use crate::context::Context;
use crate::layers::Destination;
use crate::layers::linear::{self, Linear, LinearSpec};
use crate::params::Scope;

pub(super) struct SharedExpert {
    glu: Glu,
    gate_up: Linear,
    down: Linear,
    gate: Linear,
}

pub(super) struct Saved {
    projected: Tensor,
    /// These two are fp32 [1, tokens].
    logits: Tensor,
    weights: Tensor,
    gate_up: linear::Saved,
    down: linear::Saved,
    gate: linear::Saved,
}

impl SharedExpert {
    pub(super) fn declare(
        scope: &mut Scope,
        (module, gate): (&str, LinearSpec),
        [hidden_size, size]: [usize; 2],
        glu: Glu,
    ) -> Self {
        let (mut own, plain) = (scope.within(module), |module| LinearSpec::new(module, false));
        Self {
            glu,
            gate_up: Linear::declare_fused(
                &mut own,
                hidden_size,
                [(plain("gate_proj"), size), (plain("up_proj"), size)],
            ),
            down: Linear::declare(&mut own, plain("down_proj"), size, hidden_size),
            gate: Linear::declare(scope, gate, hidden_size, 1),
        }
    }

    pub(super) fn forward(&self, cx: Context, x: &Tensor, y: Option<Destination>) -> Result<Saved> {
        let (device, tokens) = (cx.device(), x.rows());
        let (logits, weights) =
            (device.allocate(1, tokens, Dtype::F32)?, device.allocate(1, tokens, Dtype::F32)?);
        let gate = self.gate.forward_into(cx, x, Destination::replacing(&logits.reshape(tokens, 1)))?;
        device.run(Activate { activation: Activation::Sigmoid, x: &logits, up: None, out: &weights })?;
        let (projected, gate_up) = self.gate_up.forward(cx, x)?;
        let hidden = device.allocate(tokens, projected.cols() / 2, cx.compute())?;
        device.run(WeightedGlu {
            glu: self.glu,
            group: None,
            x: &projected,
            weights: &weights,
            out: &hidden,
        })?;
        let mut down = self.down.forward_into(cx, &hidden, y)?;
        // The activation's backward pass writes it again.
        down.x = None;
        Ok(Saved { projected, logits, weights, gate_up, down, gate })
    }

    pub(super) fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor, d_x: Destination) -> Result<()> {
        let Saved { projected, logits, weights, gate_up, mut down, gate } = saved;
        let (device, tokens) = (cx.device(), d_y.rows());
        let hidden = device.allocate(tokens, projected.cols() / 2, cx.compute())?;
        let d_weights = &device.allocate_like(&weights, Dtype::F32)?;
        let pending = self.down.backward_input(cx, d_y, Destination::replacing(&hidden))?;
        let forward =
            WeightedGlu { glu: self.glu, group: None, x: &projected, weights: &weights, out: &hidden };
        device.run(WeightedGluBackward { forward, d_weights })?;
        down.x = Some(hidden);
        self.down.backward_parameters(cx, down, pending, false)?;
        self.gate_up.backward_into(cx, gate_up, &projected, d_x)?;

        let activation = Activation::Sigmoid;
        device.run(ActivateBackward { activation, x: &logits, up: None, d_out: d_weights, out: None })?;
        let d_logits = device.cast(&logits, cx.compute())?.reshape(tokens, 1);
        self.gate.backward_into(cx, gate, &d_logits, Destination::adding_to(d_x.tensor))
    }
}
