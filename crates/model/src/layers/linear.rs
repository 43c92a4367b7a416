//! y = x Wᵀ + b

use std::ops::Range;

use anyhow::Result;
use kernels::{Gradient, Product, Tensor};

use crate::Context;
use crate::parameters::{Handle, Scope};

/// Where a result goes: `tensor = result + addend`. The two may be the same tensor.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub(super) tensor: &'a Tensor,
    pub(super) addend: Option<&'a Tensor>,
}

impl<'a> Destination<'a> {
    pub(super) fn replacing(tensor: &'a Tensor) -> Self {
        Self { tensor, addend: None }
    }

    pub(super) fn adding_to(tensor: &'a Tensor) -> Self {
        Self { tensor, addend: Some(tensor) }
    }
}

#[derive(Clone)]
pub(super) struct Linear {
    weight: Handle,
    bias: Option<Handle>,
    /// Whether the weight is stored [in, out].
    input_major: bool,
    /// This layer's share of the weight's outputs: all of them, unless the weight is fused.
    outputs: Range<usize>,
}

impl Linear {
    pub(super) fn declare(
        mut scope: Scope,
        inputs: usize,
        outputs: usize,
        biased: bool,
        input_major: bool,
    ) -> Self {
        let (rows, cols) = if input_major { (inputs, outputs) } else { (outputs, inputs) };
        let weight = scope.matrix("weight", rows, cols);
        Self { weight, bias: biased.then(|| scope.vector("bias", outputs)), input_major, outputs: 0..outputs }
    }

    /// Over an [out, in] weight that another layer declared.
    pub(super) fn sharing(weight: Handle) -> Self {
        Self { weight, bias: None, input_major: false, outputs: 0..weight.rows }
    }

    pub(super) fn part(&self, outputs: Range<usize>) -> Self {
        Self { outputs, ..self.clone() }
    }

    pub(super) fn inputs(&self) -> usize {
        if self.input_major { self.weight.rows } else { self.weight.cols }
    }

    pub(super) fn outputs(&self) -> usize {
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
    pub(super) fn forward(&self, cx: Context, x: &Tensor) -> Result<Tensor> {
        let y = cx.device().allocate(x.rows(), self.outputs(), cx.compute())?;
        self.forward_into(cx, x, Destination::replacing(&y))?;
        Ok(y)
    }

    pub(super) fn forward_into(&self, cx: Context, x: &Tensor, y: Destination) -> Result<()> {
        let weight = self.own_part(&cx.weight(self.weight));
        let bias = self.bias.map(|bias| cx.weight(bias).col_range(self.outputs.clone()));
        let product = Product {
            transpose_b: !self.input_major,
            bias: bias.as_ref(),
            addend: y.addend,
            ..Product::new(x, &weight)
        };
        cx.device().matmul(product, y.tensor)
    }

    /// Returns `d_x` in the compute type.
    pub(super) fn backward(&self, cx: Context, x: &Tensor, d_y: &Tensor) -> Result<Tensor> {
        let d_x = cx.device().allocate_like(x, cx.compute())?;
        self.backward_into(cx, x, d_y, Destination::replacing(&d_x))?;
        Ok(d_x)
    }

    pub(super) fn backward_into(
        &self,
        cx: Context,
        x: &Tensor,
        d_y: &Tensor,
        d_x: Destination,
    ) -> Result<()> {
        self.backward_input(cx, d_y, d_x)?;
        self.backward_parameters(cx, x, d_y, false)
    }

    /// d_x = d_y W
    pub(super) fn backward_input(&self, cx: Context, d_y: &Tensor, d_x: Destination) -> Result<()> {
        let weight = self.own_part(&cx.weight(self.weight));
        let product =
            Product { transpose_b: self.input_major, addend: d_x.addend, ..Product::new(d_y, &weight) };
        cx.device().matmul(product, d_x.tensor)
    }

    /// d_W = d_yᵀ x and d_b = Σ d_y. `again` says that this micro-batch has already written them once.
    pub(super) fn backward_parameters(
        &self,
        cx: Context,
        x: &Tensor,
        d_y: &Tensor,
        again: bool,
    ) -> Result<()> {
        if let Some(whole) = cx.gradient(self.weight) {
            let d_weight =
                Gradient { tensor: self.own_part(&whole.tensor), accumulate: whole.accumulate || again };
            let product = if self.input_major { Product::new(x, d_y) } else { Product::new(d_y, x) };
            cx.device().matmul(
                Product { transpose_a: true, addend: d_weight.addend(), ..product },
                &d_weight.tensor,
            )?;
        }
        if let Some(whole) = self.bias.and_then(|bias| cx.gradient(bias)) {
            let tensor = whole.tensor.col_range(self.outputs.clone());
            cx.device().sum_rows(d_y, &Gradient { tensor, accumulate: whole.accumulate || again })?;
        }
        Ok(())
    }
}
