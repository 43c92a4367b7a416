//! y = x Wᵀ + b, plus LoRA's part if the layer has an adapter.

use std::ops::Range;

use anyhow::Result;
use kernels::{Gradient, Matmul, SumRows, Tensor};

use super::Destination;
use super::lora_linear::LoraLinear;
use crate::context::Context;
use crate::params::{ParamRef, Role, Scope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LinearSpec {
    pub(crate) module: &'static str,
    pub(crate) bias: bool,
    /// Whether the weight is stored [in, out], as by transformers' `Conv1D`.
    pub(crate) fan_in_fan_out: bool,
}

impl LinearSpec {
    pub(crate) const fn new(module: &'static str, bias: bool) -> Self {
        Self { module, bias, fan_in_fan_out: false }
    }
}

#[derive(Clone)]
pub(crate) struct Linear {
    weight: ParamRef,
    bias: Option<ParamRef>,
    fan_in_fan_out: bool,
    /// This layer's range of the weight's outputs: all of them, unless the weight is fused.
    outputs: Range<usize>,
    adapter: Option<LoraLinear>,
}

/// A frozen layer saves nothing.
pub(crate) struct Saved {
    /// A caller that can recompute the input may take it, and put it back before [`Linear::backward_parameters`].
    pub(crate) x: Option<Tensor>,
    lora_hidden: Option<Tensor>,
}

/// What [`Linear::backward_input`] leaves for [`Linear::backward_parameters`].
pub(crate) struct PendingWeightGrad<'a> {
    d_y: &'a Tensor,
    d_lora_hidden: Option<Tensor>,
}

impl Linear {
    pub(crate) fn declare(
        scope: &mut Scope,
        spec: LinearSpec,
        in_features: usize,
        out_features: usize,
    ) -> Self {
        let LinearSpec { module, bias, fan_in_fan_out } = spec;
        let mut scope = scope.within(module);
        let shape = if fan_in_fan_out { [in_features, out_features] } else { [out_features, in_features] };
        let weight = scope.parameter("weight", Role::Linear, &shape);
        let bias = bias.then(|| scope.parameter("bias", Role::Vector, &[out_features]));
        let adapter = LoraLinear::declare(&mut scope, weight, fan_in_fan_out);
        Self { weight, bias, fan_in_fan_out, outputs: 0..out_features, adapter }
    }

    /// Makes a layer of an [out, in] weight that is declared already. `scope` is the layer's own.
    pub(crate) fn with_weight(scope: &mut Scope, weight: ParamRef) -> Self {
        let adapter = LoraLinear::declare(scope, weight, false);
        Self { weight, bias: None, fan_in_fan_out: false, outputs: 0..weight.rows, adapter }
    }

    /// Returns the layer that computes these `outputs` of a fused one.
    pub(crate) fn split(&self, outputs: Range<usize>) -> Self {
        let mut part = Self { outputs: outputs.clone(), ..self.clone() };
        if let Some(adapter) = &mut part.adapter {
            adapter.outputs = outputs;
        }
        part
    }

    /// Marks a layer of the head, whose rows are only the tokens that have a target.
    pub(crate) fn on_target_rows(self) -> Self {
        Self { adapter: self.adapter.map(LoraLinear::on_target_rows), ..self }
    }

    /// Returns such a layer for an input that holds only these of the target rows.
    pub(crate) fn for_chunk(&self, cx: Context, rows: Range<usize>) -> Self {
        let mut layer = self.clone();
        if let Some(adapter) = &mut layer.adapter {
            adapter.chunk_keys = cx.batch.target_dropout_keys.as_ref().map(|keys| keys.row_range(rows));
        }
        layer
    }

    fn in_features(&self) -> usize {
        if self.fan_in_fan_out { self.weight.rows } else { self.weight.cols }
    }

    pub(crate) fn out_features(&self) -> usize {
        self.outputs.len()
    }

    /// Returns `y` in the compute dtype.
    pub(crate) fn forward(&self, cx: Context, x: &Tensor) -> Result<(Tensor, Saved)> {
        let y = cx.device().allocate(x.rows(), self.out_features(), cx.compute())?;
        let saved = self.forward_into(cx, x, Destination::replacing(&y))?;
        Ok((y, saved))
    }

    pub(crate) fn forward_into(&self, cx: Context, x: &Tensor, y: Destination) -> Result<Saved> {
        let lora_hidden = self.adapter.as_ref().map(|adapter| adapter.forward(cx, x, y)).transpose()?;
        let weight = self.select_outputs(&cx.weight(self.weight)?);
        let bias = self.bias.map(|bias| cx.weight(bias)).transpose()?;
        let bias = bias.map(|bias| bias.col_range(self.outputs.clone()));
        cx.device().run(Matmul {
            transpose_b: !self.fan_in_fan_out,
            bias: bias.as_ref(),
            addend: self.addend_after_adapter(y),
            ..Matmul::new(x, &weight, y.tensor)
        })?;
        let needs_input = self.weight.trainable || lora_hidden.is_some();
        Ok(Saved { x: needs_input.then(|| x.clone()), lora_hidden })
    }

    /// Returns `d_x` in the compute dtype.
    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor) -> Result<Tensor> {
        let d_x = cx.device().allocate(d_y.rows(), self.in_features(), cx.compute())?;
        self.backward_into(cx, saved, d_y, Destination::replacing(&d_x))?;
        Ok(d_x)
    }

    pub(crate) fn backward_into(
        &self,
        cx: Context,
        saved: Saved,
        d_y: &Tensor,
        d_x: Destination,
    ) -> Result<()> {
        let pending = self.backward_input(cx, d_y, d_x)?;
        self.backward_parameters(cx, saved, pending, false)
    }

    /// d_x = d_y W
    pub(crate) fn backward_input<'a>(
        &self,
        cx: Context,
        d_y: &'a Tensor,
        d_x: Destination,
    ) -> Result<PendingWeightGrad<'a>> {
        let d_lora_hidden =
            self.adapter.as_ref().map(|adapter| adapter.backward_input(cx, d_y, d_x)).transpose()?;
        let weight = self.select_outputs(&cx.weight(self.weight)?);
        cx.device().run(Matmul {
            transpose_b: self.fan_in_fan_out,
            addend: self.addend_after_adapter(d_x),
            ..Matmul::new(d_y, &weight, d_x.tensor)
        })?;
        Ok(PendingWeightGrad { d_y, d_lora_hidden })
    }

    /// d_W = d_yᵀ x and d_b = Σ d_y. `accumulate` says that this micro-batch has already written them once.
    pub(crate) fn backward_parameters(
        &self,
        cx: Context,
        saved: Saved,
        pending: PendingWeightGrad,
        accumulate: bool,
    ) -> Result<()> {
        let PendingWeightGrad { d_y, d_lora_hidden } = pending;
        let x = || saved.x.as_ref().expect("a layer that trains saves its input");
        if let (Some(adapter), Some(lora_hidden), Some(d_lora_hidden)) =
            (&self.adapter, &saved.lora_hidden, &d_lora_hidden)
        {
            adapter.backward_a(cx, x(), d_lora_hidden, accumulate)?;
            adapter.backward_b(cx, lora_hidden, d_y, accumulate)?;
        }
        if let Some(whole) = cx.gradient(self.weight) {
            let d_weight = self.select_outputs(&whole.tensor);
            let addend = (whole.accumulate || accumulate).then_some(&d_weight);
            let (a, b) = if self.fan_in_fan_out { (x(), d_y) } else { (d_y, x()) };
            cx.device().run(Matmul { transpose_a: true, addend, ..Matmul::new(a, b, &d_weight) })?;
        }
        if let Some(whole) = self.bias.and_then(|bias| cx.gradient(bias)) {
            let tensor = whole.tensor.col_range(self.outputs.clone());
            let d_bias = Gradient { tensor, accumulate: whole.accumulate || accumulate };
            cx.device().run(SumRows { x: d_y, out: &d_bias })?;
        }
        Ok(())
    }

    /// Returns this layer's part of the weight, or of its gradient.
    fn select_outputs(&self, whole: &Tensor) -> Tensor {
        let outputs = self.outputs.clone();
        if self.fan_in_fan_out { whole.col_range(outputs) } else { whole.row_range(outputs) }
    }

    /// An adapter runs first, and leaves its result plus the addend in the destination.
    fn addend_after_adapter<'a>(&self, destination: Destination<'a>) -> Option<&'a Tensor> {
        if self.adapter.is_some() { Some(destination.tensor) } else { destination.addend }
    }
}
