//! y = x Wᵀ + b, and an adapter's part if the layer has one.

use std::ops::Range;

use anyhow::Result;
use kernels::{Gradient, Matmul, Tensor};

use super::lora_linear::LoraLinear;
use crate::Context;
use crate::params::{ParamRef, Role, Scope};

/// Where a result goes: `tensor = result + addend`. The two may be the same tensor.
#[derive(Clone, Copy)]
pub(crate) struct Destination<'a> {
    pub(crate) tensor: &'a Tensor,
    pub(crate) addend: Option<&'a Tensor>,
}

impl<'a> Destination<'a> {
    pub(crate) fn replacing(tensor: &'a Tensor) -> Self {
        Self { tensor, addend: None }
    }

    pub(crate) fn adding_to(tensor: &'a Tensor) -> Self {
        Self { tensor, addend: Some(tensor) }
    }
}

#[derive(Clone)]
pub(crate) struct Linear {
    weight: ParamRef,
    bias: Option<ParamRef>,
    /// Whether the weight is stored [in, out].
    input_major: bool,
    /// This layer's share of the weight's outputs: all of them, unless the weight is fused.
    outputs: Range<usize>,
    adapter: Option<LoraLinear>,
}

/// A frozen layer keeps nothing.
pub(crate) struct Saved {
    /// A caller that can make it again may take it, and put it back before the parameters' gradients are due.
    pub(crate) x: Option<Tensor>,
    lora_hidden: Option<Tensor>,
}

/// What the gradient of the input leaves for those of the parameters.
pub(crate) struct PendingWeightGrad<'a> {
    d_y: &'a Tensor,
    d_lora_hidden: Option<Tensor>,
}

impl Linear {
    pub(crate) fn declare(
        mut scope: Scope,
        inputs: usize,
        outputs: usize,
        biased: bool,
        input_major: bool,
    ) -> Self {
        let (rows, cols) = if input_major { (inputs, outputs) } else { (outputs, inputs) };
        let weight = scope.matrix(Role::Projection, rows, cols);
        let bias = biased.then(|| scope.vector("bias", outputs));
        let adapter = LoraLinear::declare(&mut scope, weight, input_major);
        Self { weight, bias, input_major, outputs: 0..outputs, adapter }
    }

    /// Over an [out, in] weight that is declared already.
    pub(crate) fn over(scope: &mut Scope, weight: ParamRef) -> Self {
        let adapter = LoraLinear::declare(scope, weight, false);
        Self { weight, bias: None, input_major: false, outputs: 0..weight.rows, adapter }
    }

    pub(crate) fn part(&self, outputs: Range<usize>) -> Self {
        let mut part = Self { outputs: outputs.clone(), ..self.clone() };
        if let Some(adapter) = &mut part.adapter {
            adapter.outputs = outputs;
        }
        part
    }

    /// For a layer of the head, whose rows are only the tokens that have a target.
    pub(crate) fn on_predictors(self) -> Self {
        Self { adapter: self.adapter.map(LoraLinear::on_predictors), ..self }
    }

    /// Such a layer, for an input that holds only these `rows` of the tokens that have a target.
    pub(crate) fn for_chunk(&self, cx: Context, rows: Range<usize>) -> Self {
        let mut layer = self.clone();
        if let Some(adapter) = &mut layer.adapter {
            adapter.chunk_keys = cx.batch.predictor_keys.as_ref().map(|keys| keys.row_range(rows));
        }
        layer
    }

    pub(crate) fn inputs(&self) -> usize {
        if self.input_major { self.weight.rows } else { self.weight.cols }
    }

    pub(crate) fn outputs(&self) -> usize {
        self.outputs.len()
    }

    fn own_part(&self, whole: &Tensor) -> Tensor {
        if self.input_major {
            whole.col_range(self.outputs.clone())
        } else {
            whole.row_range(self.outputs.clone())
        }
    }

    /// The output is of the compute type.
    pub(crate) fn forward(&self, cx: Context, x: &Tensor) -> Result<(Tensor, Saved)> {
        let y = cx.device().allocate(x.rows(), self.outputs(), cx.compute())?;
        let saved = self.forward_into(cx, x, Destination::replacing(&y))?;
        Ok((y, saved))
    }

    pub(crate) fn forward_into(&self, cx: Context, x: &Tensor, y: Destination) -> Result<Saved> {
        let lora_hidden = self.adapter.as_ref().map(|adapter| adapter.forward(cx, x, y)).transpose()?;
        let weight = self.own_part(&cx.weight(self.weight));
        let bias = self.bias.map(|bias| cx.weight(bias).col_range(self.outputs.clone()));
        let product = Matmul {
            transpose_b: !self.input_major,
            bias: bias.as_ref(),
            addend: self.after_adapter(y),
            ..Matmul::new(x, &weight, y.tensor)
        };
        cx.device().run(product)?;
        Ok(Saved { x: (self.weight.trainable || lora_hidden.is_some()).then(|| x.clone()), lora_hidden })
    }

    /// What the weight's product is added to.
    fn after_adapter<'a>(&self, destination: Destination<'a>) -> Option<&'a Tensor> {
        if self.adapter.is_some() { Some(destination.tensor) } else { destination.addend }
    }

    /// Returns `d_x` in the compute type.
    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor) -> Result<Tensor> {
        let d_x = cx.device().allocate(d_y.rows(), self.inputs(), cx.compute())?;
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
        self.backward_parameters(cx, saved, self.backward_input(cx, d_y, d_x)?, false)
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
        let (weight, addend) = (self.own_part(&cx.weight(self.weight)), self.after_adapter(d_x));
        let product =
            Matmul { transpose_b: self.input_major, addend, ..Matmul::new(d_y, &weight, d_x.tensor) };
        cx.device().run(product)?;
        Ok(PendingWeightGrad { d_y, d_lora_hidden })
    }

    /// d_W = d_yᵀ x and d_b = Σ d_y. `again` says that this micro-batch has already written them once.
    pub(crate) fn backward_parameters(
        &self,
        cx: Context,
        Saved { x, lora_hidden }: Saved,
        PendingWeightGrad { d_y, d_lora_hidden }: PendingWeightGrad,
        again: bool,
    ) -> Result<()> {
        let x = || x.as_ref().expect("a layer that learns keeps its input");
        if let (Some(adapter), Some(lora_hidden), Some(d_lora_hidden)) =
            (&self.adapter, lora_hidden, d_lora_hidden)
        {
            adapter.backward_parameters(cx, [x(), &lora_hidden], [d_y, &d_lora_hidden], again)?;
        }
        if let Some(whole) = cx.gradient(self.weight) {
            let d_weight =
                Gradient { tensor: self.own_part(&whole.tensor), accumulate: whole.accumulate || again };
            let product = if self.input_major {
                Matmul::new(x(), d_y, &d_weight.tensor)
            } else {
                Matmul::new(d_y, x(), &d_weight.tensor)
            };
            cx.device().run(Matmul { transpose_a: true, addend: d_weight.addend(), ..product })?;
        }
        if let Some(whole) = self.bias.and_then(|bias| cx.gradient(bias)) {
            let tensor = whole.tensor.col_range(self.outputs.clone());
            cx.device().run(kernels::SumRows {
                x: d_y,
                out: &Gradient { tensor, accumulate: whole.accumulate || again },
            })?;
        }
        Ok(())
    }
}
