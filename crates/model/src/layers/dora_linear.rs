//! A linear module under DoRA. With x̃ = dropout(x):
//!
//! ```text
//! z = x̃ Wᵀ + scale · x̃ Aᵀ Bᵀ
//! y = factors ⊙ z + b + (x - x̃) Wᵀ
//! ```
//!
//! The last term is PEFT's, and makes dropout cost a second GEMM with W in each direction.

use anyhow::Result;
use kernels::{DropoutAdd, Matmul, Scale, ScaleColumns, Tensor};

use super::Destination;
use super::lora_linear::LoraLinear;
use super::magnitude::{Factors, Magnitude};
use super::weight::Weight;
use crate::context::Context;

pub(super) struct DoraLinear<'a> {
    pub(super) lora: &'a LoraLinear,
    pub(super) magnitude: Magnitude,
    pub(super) weight: Weight,
    pub(super) bias: Option<Tensor>,
}

pub(super) struct Saved {
    lora_hidden: Tensor,
    z: Tensor,
}

pub(super) struct Pending {
    factors: Factors,
    d_z: Tensor,
    d_lora_hidden: Tensor,
}

impl DoraLinear<'_> {
    fn factors(&self, cx: Context) -> Result<Factors> {
        self.magnitude.factors(cx, &self.weight, [self.lora.a, self.lora.b], self.lora.scale)
    }

    /// With no `y`, it computes only what the backward pass needs.
    pub(super) fn forward(&self, cx: Context, x: &Tensor, y: Option<Destination>) -> Result<Saved> {
        let (device, lora_hidden) = (cx.device(), self.lora.project(cx, x)?);
        let z = device.allocate(x.rows(), self.lora.b.rows, cx.compute())?;
        let dropped = self.lora.dropped(cx, x)?;
        self.lora.expand(cx, &lora_hidden, Destination::replacing(&z))?;
        device.run(Matmul { addend: Some(&z), ..self.weight.forward(&dropped, &z) })?;
        if let Some(Destination { tensor: y, addend }) = y {
            let factors = self.factors(cx)?.factors;
            device.run(ScaleColumns {
                bias: self.bias.as_ref(),
                addend,
                ..ScaleColumns::new(&z, &factors, y)
            })?;
            if self.lora.dropout(cx).is_some() {
                // The cast makes a range of columns contiguous.
                let (rest, x) = (&dropped, device.cast(x, cx.compute())?);
                device.run(Scale { addend: Some(&x), ..Scale::in_place(rest, -1.0) })?;
                device.run(Matmul { addend: Some(y), ..self.weight.forward(rest, y) })?;
            }
        }
        Ok(Saved { lora_hidden, z })
    }

    /// d_x = d_y W + dropout((d_z - d_y) W + d_lora_hidden A)
    pub(super) fn backward_input(&self, cx: Context, d_y: &Tensor, d_x: Destination) -> Result<Pending> {
        let (device, factors) = (cx.device(), self.factors(cx)?);
        let d_z = factors.backward(cx, d_y)?;
        let d_lora_hidden = self.lora.backward_input(cx, &d_z, d_x)?;
        let (d_x, dropout) = (d_x.tensor, self.lora.dropout(cx));
        if dropout.is_none() {
            device.run(Matmul { addend: Some(d_x), ..self.weight.backward(&d_z, d_x) })?;
        } else {
            let d_dropped = &device.allocate_like(d_x, cx.compute())?;
            device.run(Matmul { scale: -1.0, ..self.weight.backward(d_y, d_dropped) })?;
            device.run(Scale { addend: Some(d_x), out: d_x, ..Scale::in_place(d_dropped, -1.0) })?;
            device.run(Matmul { addend: Some(d_dropped), ..self.weight.backward(&d_z, d_dropped) })?;
            device.run(DropoutAdd { x: d_dropped, dropout, addend: Some(d_x), out: d_x })?;
        }
        Ok(Pending { factors, d_z, d_lora_hidden })
    }

    /// `accumulate` says that this micro-batch has already written the gradients once.
    pub(super) fn backward_parameters(
        &self,
        cx: Context,
        (x, d_y): (&Tensor, &Tensor),
        (saved, pending): (Saved, Pending),
        accumulate: bool,
    ) -> Result<()> {
        self.lora.backward_a(cx, x, &pending.d_lora_hidden, accumulate)?;
        self.lora.backward_b(cx, &saved.lora_hidden, &pending.d_z, accumulate)?;
        self.magnitude.backward(cx, &pending.factors, saved.z, d_y, accumulate)
    }
}
