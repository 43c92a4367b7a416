//! y = x Wᵀ + b, plus LoRA's part if the layer has an adapter.
//!
//! Modules with one input, such as Q, K and V, are the parts of one layer, and their outputs lie side by side. Each
//! keeps its own parameters and its own adapter. Where the parameters lie end to end, one GEMM serves them all.
//! A part under DoRA runs by itself.

use std::ops::Range;

use anyhow::Result;
use kernels::{Gradient, Matmul, SumRows, Tensor};

use super::Destination;
use super::dora_linear::{self, DoraLinear};
use super::lora_linear::LoraLinear;
use super::weight::Weight;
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
    /// There is one for each plain adapter.
    lora_hidden: Vec<Tensor>,
    dora: Vec<dora_linear::Saved>,
}

/// What [`Linear::backward_input`] leaves for [`Linear::backward_parameters`].
pub(crate) struct PendingWeightGrad<'a> {
    d_y: &'a Tensor,
    d_lora_hidden: Vec<Tensor>,
    dora: Vec<dora_linear::Pending>,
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
            scope.registry.parameters[weight.index].fan_in_fan_out = fan_in_fan_out;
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
        let mut saved = Saved { x: self.needs_input().then(|| x.clone()), lora_hidden, dora: Vec::new() };
        let y = y.into();
        assert!(y.is_none_or(|y| y.addend.is_none()) || self.parts.len() == 1, "a fused layer has an addend");
        for (part, outputs) in self.dora_parts(cx)? {
            let columns = y.map(|y| y.tensor.col_range(outputs));
            let own = y.zip(columns.as_ref()).map(|(y, tensor)| Destination { tensor, ..y });
            saved.dora.push(part.forward(cx, x, own)?);
        }
        let Some(mut y) = y else { return Ok(saved) };

        if !saved.lora_hidden.is_empty() {
            for ((adapter, outputs), lora_hidden) in self.adapters().zip(&saved.lora_hidden) {
                adapter.expand(cx, lora_hidden, Destination { tensor: &y.tensor.col_range(outputs), ..y })?;
            }
            for part in self.parts.iter().filter(|part| part.adapter.is_none()) {
                cx.device().zero(&y.tensor.col_range(part.outputs.clone()))?;
            }
            y = Destination::adding_to(y.tensor);
        }
        for Operands { weight, bias, outputs } in self.weights(cx)? {
            let addend = y.addend.map(|addend| addend.col_range(outputs.clone()));
            cx.device().run(Matmul {
                bias: bias.as_ref(),
                addend: addend.as_ref(),
                ..weight.forward(x, &y.tensor.col_range(outputs))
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
        let mut dora = Vec::new();
        for (part, outputs) in self.dora_parts(cx)? {
            dora.push(part.backward_input(cx, &d_y.col_range(outputs), d_x)?);
            d_x = Destination::adding_to(d_x.tensor);
        }
        for Operands { weight, outputs, .. } in self.weights(cx)? {
            cx.device()
                .run(Matmul { addend: d_x.addend, ..weight.backward(&d_y.col_range(outputs), d_x.tensor) })?;
            d_x = Destination::adding_to(d_x.tensor);
        }
        Ok(PendingWeightGrad { d_y, d_lora_hidden, dora })
    }

    /// d_W = d_yᵀ x and d_b = Σ d_y. `accumulate` says that this micro-batch has already written them once.
    pub(crate) fn backward_parameters(
        &self,
        cx: Context,
        saved: Saved,
        pending: PendingWeightGrad,
        accumulate: bool,
    ) -> Result<()> {
        let PendingWeightGrad { d_y, d_lora_hidden, dora } = pending;
        let x = || saved.x.as_ref().expect("a layer that trains saves its input");
        let adapted = self.adapters().zip(saved.lora_hidden.iter().zip(&d_lora_hidden));
        for ((adapter, outputs), (lora_hidden, d_lora_hidden)) in adapted {
            adapter.backward_a(cx, x(), d_lora_hidden, accumulate)?;
            adapter.backward_b(cx, lora_hidden, &d_y.col_range(outputs), accumulate)?;
        }
        for ((part, outputs), both) in self.dora_parts(cx)?.into_iter().zip(saved.dora.into_iter().zip(dora))
        {
            part.backward_parameters(cx, (x(), &d_y.col_range(outputs)), both, accumulate)?;
        }

        // A unit's gradients all accumulate, or none does.
        let params = self.parts.iter().flat_map(|part| part.bias.into_iter().chain([part.weight]));
        let accumulate =
            accumulate || params.filter_map(|param| cx.gradient(param)).any(|own| own.accumulate);
        let write_bias = |d_y: &Tensor, d_bias: Option<Tensor>| {
            let Some(tensor) = d_bias else { return Ok(()) };
            cx.device().run(SumRows { x: d_y, out: &Gradient { tensor, accumulate } })
        };
        let mut gradients = Vec::new();
        for Part { weight, bias, fan_in_fan_out, outputs, .. } in &self.parts {
            let (bias, outputs) = (bias.and_then(|bias| Some(cx.gradient(bias)?.tensor)), outputs.clone());
            match cx.gradient(*weight) {
                Some(own) => gradients.push(Operands {
                    weight: Weight::dense(own.tensor, *fan_in_fan_out),
                    bias,
                    outputs,
                }),
                None => write_bias(&d_y.col_range(outputs), bias)?,
            }
        }
        for Operands { weight: d_weight, bias: d_bias, outputs } in Operands::fuse(gradients) {
            let (d_y, addend) = (&d_y.col_range(outputs), accumulate.then_some(&d_weight.tensor));
            let (a, b) = if d_weight.fan_in_fan_out { (x(), d_y) } else { (d_y, x()) };
            cx.device().run(Matmul { transpose_a: true, addend, ..Matmul::new(a, b, &d_weight.tensor) })?;
            write_bias(d_y, d_bias)?;
        }
        Ok(())
    }

    /// Yields each plain adapter with its columns of the output.
    fn adapters(&self) -> impl Iterator<Item = (&LoraLinear, Range<usize>)> {
        let plain = self.parts.iter().filter(|part| !part.is_dora());
        plain.filter_map(|part| Some((part.adapter.as_ref()?, part.outputs.clone())))
    }

    fn dora_parts(&self, cx: Context) -> Result<Vec<(DoraLinear<'_>, Range<usize>)>> {
        let mut parts = Vec::new();
        for part in &self.parts {
            let Some(lora @ &LoraLinear { magnitude: Some(magnitude), .. }) = part.adapter.as_ref() else {
                continue;
            };
            let Operands { weight, bias, outputs } = part.operands(cx)?;
            parts.push((DoraLinear { lora, magnitude, weight, bias }, outputs));
        }
        Ok(parts)
    }

    /// Returns the GEMMs of the parts that are not under DoRA.
    fn weights(&self, cx: Context) -> Result<Vec<Operands>> {
        let plain = self.parts.iter().filter(|part| !part.is_dora());
        plain.map(|part| part.operands(cx)).collect::<Result<Vec<_>>>().map(Operands::fuse)
    }
}

impl Part {
    fn is_dora(&self) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| adapter.magnitude.is_some())
    }

    fn operands(&self, cx: Context) -> Result<Operands> {
        Ok(Operands {
            weight: Weight::of(cx, self.weight, self.fan_in_fan_out)?,
            bias: cx.optional_weight(self.bias)?,
            outputs: self.outputs.clone(),
        })
    }
}

/// The weight and the bias of one GEMM, or their gradients.
struct Operands {
    weight: Weight,
    bias: Option<Tensor>,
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
        let weight = self.weight.joined(&next.weight).filter(|_| self.outputs.end == next.outputs.start)?;
        let bias = match (&self.bias, &next.bias) {
            (None, None) => None,
            (first, second) => Some(first.as_ref()?.joined(second.as_ref()?)?),
        };
        Some(Self { weight, bias, outputs: self.outputs.start..next.outputs.end })
    }
}
