//! LoRA's part of a linear layer: scale · dropout(x) Aᵀ Bᵀ.
//!
//! It is written first and the base's matmul adds to it, so that in bf16 a small change is not rounded away against
//! an output that is rounded already.

use anyhow::Result;
use kernels::{Dropout, DropoutAdd, Matmul, Tensor};

use super::Destination;
use super::magnitude::Magnitude;
use crate::context::{Context, DropoutSite};
use crate::params::adapters::{Adapter, AdapterShape, LINEAR_A, LINEAR_B};
use crate::params::{ParamRef, Role, Scope};

#[derive(Clone)]
pub(super) struct LoraLinear {
    pub(super) a: ParamRef,
    pub(super) b: ParamRef,
    pub(super) scale: f32,
    /// Under DoRA, the adapter is a part of a [`DoraLinear`](super::dora_linear::DoraLinear).
    pub(super) magnitude: Option<Magnitude>,
    dropout: DropoutSite,
}

impl LoraLinear {
    /// Returns `None` if `weight` is to have no adapter.
    pub(super) fn declare(scope: &mut Scope, weight: ParamRef, fan_in_fan_out: bool) -> Option<Self> {
        let AdapterShape { rank, scale, dropout, is_dora } = scope.adapter_for(weight)?;
        let (in_features, out_features) =
            if fan_in_fan_out { (weight.rows, weight.cols) } else { (weight.cols, weight.rows) };
        let a = scope.parameter(LINEAR_A, Role::Adapter, &[rank, in_features]);
        let b = scope.parameter(LINEAR_B, Role::Adapter, &[out_features, rank]);
        let magnitude = is_dora.then(|| Magnitude::declare(scope, out_features));
        scope.registry.adapters.push(Adapter {
            weight: weight.index,
            a: a.index,
            b: b.index,
            scale,
            fan_in_fan_out,
            dora: magnitude.map(Magnitude::indices),
        });
        let dropout = DropoutSite::new(dropout, &scope.prefix);
        Some(Self { a, b, scale, magnitude, dropout })
    }

    /// Returns `lora_hidden` = dropout(x) Aᵀ, [tokens, rank].
    pub(super) fn project(&self, cx: Context, x: &Tensor) -> Result<Tensor> {
        let lora_hidden = cx.device().allocate(x.rows(), self.a.rows, cx.compute())?;
        let (dropped, a) = (self.dropped(cx, x)?, cx.weight(self.a)?);
        cx.device().run(Matmul { transpose_b: true, ..Matmul::new(&dropped, &a, &lora_hidden) })?;
        Ok(lora_hidden)
    }

    /// y = scale · lora_hidden Bᵀ
    pub(super) fn expand(&self, cx: Context, lora_hidden: &Tensor, y: Destination) -> Result<()> {
        cx.device().run(Matmul {
            transpose_b: true,
            scale: self.scale,
            addend: y.addend,
            ..Matmul::new(lora_hidden, &cx.weight(self.b)?, y.tensor)
        })
    }

    /// d_x = dropout(d_lora_hidden A). Returns `d_lora_hidden` = scale · d_y B.
    pub(super) fn backward_input(&self, cx: Context, d_y: &Tensor, d_x: Destination) -> Result<Tensor> {
        let device = cx.device();
        let d_lora_hidden = device.allocate(d_y.rows(), self.a.rows, cx.compute())?;
        device.run(Matmul { scale: self.scale, ..Matmul::new(d_y, &cx.weight(self.b)?, &d_lora_hidden) })?;
        let a = cx.weight(self.a)?;
        let dropout = self.dropout(cx);
        if dropout.is_some() {
            let d_dropped = device.allocate_like(d_x.tensor, cx.compute())?;
            device.run(Matmul::new(&d_lora_hidden, &a, &d_dropped))?;
            device.run(DropoutAdd { x: &d_dropped, dropout, addend: d_x.addend, out: d_x.tensor })?;
        } else {
            device.run(Matmul { addend: d_x.addend, ..Matmul::new(&d_lora_hidden, &a, d_x.tensor) })?;
        }
        Ok(d_lora_hidden)
    }

    /// d_A = d_lora_hiddenᵀ dropout(x). `accumulate` says that this micro-batch has already written it once.
    pub(super) fn backward_a(
        &self,
        cx: Context,
        x: &Tensor,
        d_lora_hidden: &Tensor,
        accumulate: bool,
    ) -> Result<()> {
        let d_a = cx.adapter_gradient(self.a, accumulate);
        let dropped = self.dropped(cx, x)?;
        cx.device().run(Matmul {
            transpose_a: true,
            addend: d_a.addend(),
            ..Matmul::new(d_lora_hidden, &dropped, &d_a.tensor)
        })
    }

    /// d_B = scale · d_yᵀ lora_hidden
    pub(super) fn backward_b(
        &self,
        cx: Context,
        lora_hidden: &Tensor,
        d_y: &Tensor,
        accumulate: bool,
    ) -> Result<()> {
        let d_b = cx.adapter_gradient(self.b, accumulate);
        cx.device().run(Matmul {
            transpose_a: true,
            scale: self.scale,
            addend: d_b.addend(),
            ..Matmul::new(d_y, lora_hidden, &d_b.tensor)
        })
    }

    pub(super) fn dropout<'a>(&self, cx: Context<'a>) -> Option<Dropout<'a>> {
        cx.dropout(self.dropout)
    }

    /// Returns dropout(x). The backward pass recomputes it, since each adapter has its own mask and would save a copy.
    pub(super) fn dropped(&self, cx: Context, x: &Tensor) -> Result<Tensor> {
        let dropout = self.dropout(cx);
        if dropout.is_none() {
            return Ok(x.clone());
        }
        let dropped = cx.device().allocate_like(x, x.dtype())?;
        cx.device().run(DropoutAdd { x, dropout, addend: None, out: &dropped })?;
        Ok(dropped)
    }
}
