//! y = x Wᵀ + b, plus LoRA's part if the layer has an adapter.
//!
//! Modules with one input, such as Q, K and V, are the parts of one layer, and their outputs lie side by side. Each
//! keeps its own parameters and its own adapter. Where the parameters lie end to end, one GEMM serves them all.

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
    in_features: usize,
    parts: Vec<Part>,
}

/// One of transformers' modules.
#[derive(Clone)]
struct Part {
    weight: ParamRef,
    bias: Option<ParamRef>,
    fan_in_fan_out: bool,
    /// Its columns of the layer's output.
    outputs: Range<usize>,
    adapter: Option<LoraLinear>,
}

/// A frozen layer saves nothing.
pub(crate) struct Saved {
    /// A caller that can recompute the input may take it, and put it back before [`Linear::backward_parameters`].
    pub(crate) x: Option<Tensor>,
    /// There is one for each adapter.
    lora_hidden: Vec<Tensor>,
}

/// What [`Linear::backward_input`] leaves for [`Linear::backward_parameters`].
pub(crate) struct PendingWeightGrad<'a> {
    d_y: &'a Tensor,
    d_lora_hidden: Vec<Tensor>,
}

impl Linear {
    pub(crate) fn declare(
        scope: &mut Scope,
        spec: LinearSpec,
        in_features: usize,
        out_features: usize,
    ) -> Self {
        Self::declare_fused(scope, in_features, [(spec, out_features)])
    }

    /// Each module comes with its number of outputs.
    pub(crate) fn declare_fused(
        scope: &mut Scope,
        in_features: usize,
        modules: impl IntoIterator<Item = (LinearSpec, usize)>,
    ) -> Self {
        let mut parts: Vec<Part> = Vec::new();
        for (LinearSpec { module, bias, fan_in_fan_out }, out_features) in modules {
            let mut scope = scope.within(module);
            let shape =
                if fan_in_fan_out { [in_features, out_features] } else { [out_features, in_features] };
            let weight = scope.parameter("weight", Role::Linear, &shape);
            let bias = bias.then(|| scope.parameter("bias", Role::Vector, &[out_features]));
            for param in bias.into_iter().chain([weight]) {
                scope.registry.parameters[param.index].is_fused = !parts.is_empty();
            }
            let adapter = LoraLinear::declare(&mut scope, weight, fan_in_fan_out);
            let first = parts.last().map_or(0, |part| part.outputs.end);
            parts.push(Part { weight, bias, fan_in_fan_out, outputs: first..first + out_features, adapter });
        }
        Self { in_features, parts }
    }

    /// Makes a layer of an [out, in] weight that is declared already. `scope` is the layer's own.
    pub(crate) fn with_weight(scope: &mut Scope, weight: ParamRef) -> Self {
        let adapter = LoraLinear::declare(scope, weight, false);
        let part = Part { weight, bias: None, fan_in_fan_out: false, outputs: 0..weight.rows, adapter };
        Self { in_features: weight.cols, parts: vec![part] }
    }

    /// Marks a layer of the head, whose rows are only the tokens that have a target.
    pub(crate) fn on_target_rows(mut self) -> Self {
        for part in &mut self.parts {
            part.adapter = part.adapter.take().map(LoraLinear::on_target_rows);
        }
        self
    }

    /// Returns such a layer for an input that holds only these of the target rows.
    pub(crate) fn for_chunk(&self, cx: Context, rows: Range<usize>) -> Self {
        let mut layer = self.clone();
        for adapter in layer.parts.iter_mut().filter_map(|part| part.adapter.as_mut()) {
            adapter.chunk_keys =
                cx.batch.target_dropout_keys.as_ref().map(|keys| keys.row_range(rows.clone()));
        }
        layer
    }

    pub(crate) fn out_features(&self) -> usize {
        self.parts[self.parts.len() - 1].outputs.end
    }

    /// Whether the backward pass reads the input, as it does for any parameter that trains.
    pub(crate) fn needs_input(&self) -> bool {
        self.parts.iter().any(|part| part.weight.trainable || part.adapter.is_some())
    }

    /// Returns `y` in the compute dtype.
    pub(crate) fn forward(&self, cx: Context, x: &Tensor) -> Result<(Tensor, Saved)> {
        let y = cx.device().allocate(x.rows(), self.out_features(), cx.compute())?;
        let saved = self.forward_into(cx, x, Destination::replacing(&y))?;
        Ok((y, saved))
    }

    /// With no `y`, it computes only what the backward pass needs. A layer of several parts takes no addend.
    pub(crate) fn forward_into<'a>(
        &self,
        cx: Context,
        x: &Tensor,
        y: impl Into<Option<Destination<'a>>>,
    ) -> Result<Saved> {
        let lora_hidden =
            self.adapters().map(|(adapter, _)| adapter.project(cx, x)).collect::<Result<_>>()?;
        let saved = Saved { x: self.needs_input().then(|| x.clone()), lora_hidden };
        let Some(mut y) = y.into() else { return Ok(saved) };
        assert!(y.addend.is_none() || self.parts.len() == 1, "a fused layer has an addend");

        if !saved.lora_hidden.is_empty() {
            for ((adapter, outputs), lora_hidden) in self.adapters().zip(&saved.lora_hidden) {
                adapter.expand(cx, lora_hidden, Destination { tensor: &y.tensor.col_range(outputs), ..y })?;
            }
            for part in self.parts.iter().filter(|part| part.adapter.is_none()) {
                cx.device().zero(&y.tensor.col_range(part.outputs.clone()))?;
            }
            y = Destination::adding_to(y.tensor);
        }
        for Operands { weight, bias, fan_in_fan_out, outputs } in self.weights(cx)? {
            let addend = y.addend.map(|addend| addend.col_range(outputs.clone()));
            cx.device().run(Matmul {
                transpose_b: !fan_in_fan_out,
                bias: bias.as_ref(),
                addend: addend.as_ref(),
                ..Matmul::new(x, &weight, &y.tensor.col_range(outputs))
            })?;
        }
        Ok(saved)
    }

    /// Returns `d_x` in the compute dtype.
    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor) -> Result<Tensor> {
        let d_x = cx.device().allocate(d_y.rows(), self.in_features, cx.compute())?;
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
        mut d_x: Destination,
    ) -> Result<PendingWeightGrad<'a>> {
        let mut d_lora_hidden = Vec::new();
        for (adapter, outputs) in self.adapters() {
            d_lora_hidden.push(adapter.backward_input(cx, &d_y.col_range(outputs), d_x)?);
            d_x = Destination::adding_to(d_x.tensor);
        }
        for Operands { weight, fan_in_fan_out, outputs, .. } in self.weights(cx)? {
            cx.device().run(Matmul {
                transpose_b: fan_in_fan_out,
                addend: d_x.addend,
                ..Matmul::new(&d_y.col_range(outputs), &weight, d_x.tensor)
            })?;
            d_x = Destination::adding_to(d_x.tensor);
        }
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
        let adapted = self.adapters().zip(saved.lora_hidden.iter().zip(&d_lora_hidden));
        for ((adapter, outputs), (lora_hidden, d_lora_hidden)) in adapted {
            adapter.backward_a(cx, x(), d_lora_hidden, accumulate)?;
            adapter.backward_b(cx, lora_hidden, &d_y.col_range(outputs), accumulate)?;
        }

        // A unit's gradients all accumulate, or none does.
        let mut gradients = self.parts.iter().filter_map(|part| cx.gradient(part.weight));
        let accumulate = accumulate || gradients.any(|gradient| gradient.accumulate);
        let gradients = self.parts.iter().filter_map(|part| {
            let d_bias = part.bias.and_then(|bias| cx.gradient(bias));
            Some(part.operands(cx.gradient(part.weight)?.tensor, d_bias.map(|d_bias| d_bias.tensor)))
        });
        for Operands { weight: d_weight, bias: d_bias, fan_in_fan_out, outputs } in Operands::fuse(gradients)
        {
            let (d_y, addend) = (&d_y.col_range(outputs), accumulate.then_some(&d_weight));
            let (a, b) = if fan_in_fan_out { (x(), d_y) } else { (d_y, x()) };
            cx.device().run(Matmul { transpose_a: true, addend, ..Matmul::new(a, b, &d_weight) })?;
            if let Some(tensor) = d_bias {
                cx.device().run(SumRows { x: d_y, out: &Gradient { tensor, accumulate } })?;
            }
        }
        Ok(())
    }

    /// Yields each adapter with its columns of the output.
    fn adapters(&self) -> impl Iterator<Item = (&LoraLinear, Range<usize>)> {
        self.parts.iter().filter_map(|part| Some((part.adapter.as_ref()?, part.outputs.clone())))
    }

    fn weights(&self, cx: Context) -> Result<Vec<Operands>> {
        let of_part = |part: &Part| {
            let bias = part.bias.map(|bias| cx.weight(bias)).transpose()?;
            Ok(part.operands(cx.weight(part.weight)?, bias))
        };
        self.parts.iter().map(of_part).collect::<Result<Vec<_>>>().map(Operands::fuse)
    }
}

impl Part {
    fn operands(&self, weight: Tensor, bias: Option<Tensor>) -> Operands {
        Operands { weight, bias, fan_in_fan_out: self.fan_in_fan_out, outputs: self.outputs.clone() }
    }
}

/// The weight and the bias of one GEMM, or their gradients.
struct Operands {
    weight: Tensor,
    bias: Option<Tensor>,
    fan_in_fan_out: bool,
    outputs: Range<usize>,
}

impl Operands {
    /// Joins each run of parts that lie end to end.
    fn fuse(parts: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut fused: Vec<Self> = Vec::new();
        for part in parts {
            if let Some(last) = fused.last_mut()
                && let Some(joined) = last.joined(&part)
            {
                *last = joined;
            } else {
                fused.push(part);
            }
        }
        fused
    }

    fn joined(&self, next: &Self) -> Option<Self> {
        if self.fan_in_fan_out || next.fan_in_fan_out || self.outputs.end != next.outputs.start {
            return None;
        }
        let flat = |weight: &Tensor| weight.reshape(1, weight.len());
        let outputs = self.outputs.start..next.outputs.end;
        let weight =
            flat(&self.weight).joined(&flat(&next.weight))?.reshape(outputs.len(), self.weight.cols());
        let bias = match (&self.bias, &next.bias) {
            (None, None) => None,
            (first, second) => Some(first.as_ref()?.joined(second.as_ref()?)?),
        };
        Some(Self { weight, bias, fan_in_fan_out: false, outputs })
    }
}
