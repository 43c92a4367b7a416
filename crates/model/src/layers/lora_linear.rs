//! LoRA's part of a linear layer: scale · dropout(x) Aᵀ Bᵀ.
//!
//! It is written first and the base's product is added to it, so that in bf16 a small change is not rounded away
//! against an output that is rounded already.

use std::ops::Range;

use anyhow::Result;
use kernels::{Dropout, Gradient, Matmul, Tensor};

use super::linear::Destination;
use crate::context::DropoutSite;
use crate::params::{ParamRef, Role, Scope};
use crate::{Context, lora};

#[derive(Clone)]
pub(crate) struct LoraLinear {
    a: ParamRef,
    b: ParamRef,
    scale: f32,
    dropout: DropoutSite,
    /// The dropout keys of the input's rows, if those are only some of the batch's.
    pub(crate) chunk_keys: Option<Tensor>,
    /// This layer's share of B's rows: all of them, unless the weight is fused.
    pub(crate) outputs: Range<usize>,
}

impl LoraLinear {
    /// `None` if `weight` is not to have one.
    pub(crate) fn declare(scope: &mut Scope, weight: ParamRef, input_major: bool) -> Option<Self> {
        let lora::AdapterShape { rank, scale, dropout } = scope.adapter_for(weight)?;
        let (inputs, outputs) =
            if input_major { (weight.rows, weight.cols) } else { (weight.cols, weight.rows) };
        let a = scope.within("lora_A").matrix(Role::Adapter, rank, inputs);
        let b = scope.within("lora_B").matrix(Role::Adapter, outputs, rank);
        let declared = lora::Adapter { weight: weight.index, a: a.index, b: b.index, scale, input_major };
        scope.registry.adapters.push(declared);
        let dropout = DropoutSite::new(dropout, &scope.prefix);
        Some(Self { a, b, scale, dropout, chunk_keys: None, outputs: 0..outputs })
    }

    pub(crate) fn on_predictors(self) -> Self {
        Self { dropout: self.dropout.on_predictors(), ..self }
    }

    fn dropout<'a>(&'a self, cx: Context<'a>) -> Option<Dropout<'a>> {
        let dropout = cx.dropout(self.dropout)?;
        Some(Dropout { token_keys: self.chunk_keys.as_ref().unwrap_or(dropout.token_keys), ..dropout })
    }

    /// Returns `lora_hidden` = dropout(x) Aᵀ, [tokens, rank].
    pub(crate) fn forward(&self, cx: Context, x: &Tensor, y: Destination) -> Result<Tensor> {
        let lora_hidden = cx.device().allocate(x.rows(), self.a.rows, cx.compute())?;
        let (dropped, a, b) = (dropped(cx, x, self.dropout(cx))?, cx.weight(self.a), self.own_b(cx));
        cx.device().run(Matmul { transpose_b: true, ..Matmul::new(&dropped, &a, &lora_hidden) })?;
        let widen = Matmul {
            transpose_b: true,
            scale: self.scale,
            addend: y.addend,
            ..Matmul::new(&lora_hidden, &b, y.tensor)
        };
        cx.device().run(widen)?;
        Ok(lora_hidden)
    }

    /// d_x = dropout(d_narrow A). Returns `d_lora_hidden` = scale · d_y B.
    pub(crate) fn backward_input(&self, cx: Context, d_y: &Tensor, d_x: Destination) -> Result<Tensor> {
        let (d_lora_hidden, a) =
            (cx.device().allocate(d_y.rows(), self.a.rows, cx.compute())?, cx.weight(self.a));
        cx.device().run(Matmul { scale: self.scale, ..Matmul::new(d_y, &self.own_b(cx), &d_lora_hidden) })?;
        let widen = Matmul::new(&d_lora_hidden, &a, d_x.tensor);
        if let Some(dropout) = self.dropout(cx) {
            let d_dropped = cx.device().allocate_like(d_x.tensor, cx.compute())?;
            cx.device().run(Matmul { out: &d_dropped, ..widen })?;
            cx.device().run(kernels::DropoutAdd {
                x: &d_dropped,
                dropout: Some(dropout),
                addend: d_x.addend,
                out: d_x.tensor,
            })?;
        } else {
            cx.device().run(Matmul { addend: d_x.addend, ..widen })?;
        }
        Ok(d_lora_hidden)
    }

    /// d_A = d_narrowᵀ dropout(x) and d_B = scale · d_yᵀ narrow. `again` says that this micro-batch has already
    /// written them once.
    pub(crate) fn backward_parameters(
        &self,
        cx: Context,
        [x, lora_hidden]: [&Tensor; 2],
        [d_y, d_lora_hidden]: [&Tensor; 2],
        again: bool,
    ) -> Result<()> {
        let [d_a, d_b] =
            [self.a, self.b].map(|matrix| cx.gradient(matrix).expect("an adapter always trains"));
        // The parts of a fused weight share A, and come in order.
        let d_a = Gradient { accumulate: d_a.accumulate || again || self.outputs.start > 0, ..d_a };
        let d_b = Gradient {
            tensor: d_b.tensor.row_range(self.outputs.clone()),
            accumulate: d_b.accumulate || again,
        };
        let dropped = dropped(cx, x, self.dropout(cx))?;
        for (left, right, scale, to) in
            [(d_lora_hidden, &dropped, 1.0, d_a), (d_y, lora_hidden, self.scale, d_b)]
        {
            let product = Matmul {
                transpose_a: true,
                scale,
                addend: to.addend(),
                ..Matmul::new(left, right, &to.tensor)
            };
            cx.device().run(product)?;
        }
        Ok(())
    }

    fn own_b(&self, cx: Context) -> Tensor {
        cx.weight(self.b).row_range(self.outputs.clone())
    }
}

/// Made again in the backward pass instead of kept: each adapter has its own mask.
fn dropped(cx: Context, x: &Tensor, dropout: Option<Dropout>) -> Result<Tensor> {
    if dropout.is_none() {
        return Ok(x.clone());
    }
    let dropped = cx.device().allocate_like(x, x.dtype())?;
    cx.device().run(kernels::DropoutAdd { x, dropout, addend: None, out: &dropped })?;
    Ok(dropped)
}
