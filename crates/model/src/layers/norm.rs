//! LayerNorm, RMSNorm and the L2 norm, over rows or over each head of a row.

use anyhow::Result;
use kernels::{Dtype, NormBackward, NormKind, Tensor};

use super::Destination;
use crate::context::Context;
use crate::params::{ParamRef, Role, Scope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NormSpec {
    pub(crate) module: &'static str,
    pub(crate) kind: NormKind,
    pub(crate) epsilon: f32,
    /// Whether it has a weight and, in a LayerNorm, a bias.
    pub(crate) affine: bool,
    /// Whether it multiplies by 1 + weight.
    pub(crate) zero_centered: bool,
}

impl NormSpec {
    pub(crate) fn new(module: &'static str, kind: NormKind, epsilon: f32) -> Self {
        Self { module, kind, epsilon, affine: true, zero_centered: false }
    }

    pub(crate) fn named(self, module: &'static str) -> Self {
        Self { module, ..self }
    }
}

pub(crate) struct Norm {
    kind: NormKind,
    epsilon: f32,
    zero_centered: bool,
    /// Each run of this many elements is normalised by itself.
    dim: usize,
    weight: Option<ParamRef>,
    bias: Option<ParamRef>,
}

pub(crate) struct Saved {
    /// The input, or the output if `is_output`.
    x: Tensor,
    is_output: bool,
    stats: Tensor,
}

/// Returns `x` in `dtype`, normalised if there is a `norm`. Nothing may change the result.
pub(crate) fn forward_or_cast(
    norm: Option<&Norm>,
    cx: Context,
    x: &Tensor,
    dtype: Dtype,
) -> Result<(Tensor, Option<Saved>)> {
    let Some(norm) = norm else { return Ok((cx.device().cast(x, dtype)?, None)) };
    norm.forward_saving_output(cx, x, dtype).map(|(y, saved)| (y, Some(saved)))
}

impl Norm {
    pub(crate) fn declare(scope: &mut Scope, spec: NormSpec, dim: usize) -> Self {
        let NormSpec { module, kind, epsilon, affine, zero_centered } = spec;
        let mut scope = scope.within(module);
        let weight = affine.then(|| scope.parameter("weight", Role::Vector, &[dim]));
        let bias = (affine && kind == NormKind::Layer).then(|| scope.parameter("bias", Role::Vector, &[dim]));
        Self { kind, epsilon, zero_centered: zero_centered && affine, dim, weight, bias }
    }

    /// Makes a norm with no bias, of a weight that is declared already.
    pub(crate) fn with_weight(spec: NormSpec, weight: ParamRef) -> Self {
        let NormSpec { kind, epsilon, zero_centered, .. } = spec;
        Self { kind, epsilon, zero_centered, dim: weight.cols, weight: Some(weight), bias: None }
    }

    pub(crate) fn forward(&self, cx: Context, x: &Tensor, dtype: Dtype) -> Result<(Tensor, Saved)> {
        let y = cx.device().allocate_like(x, dtype)?;
        self.forward_into(cx, x, Destination::replacing(&y)).map(|saved| (y, saved))
    }

    /// With no bias, this saves the result in place of `x`, so nothing may change the result. The next layer saves it
    /// anyway, and `x` is freed.
    pub(crate) fn forward_saving_output(
        &self,
        cx: Context,
        x: &Tensor,
        dtype: Dtype,
    ) -> Result<(Tensor, Saved)> {
        let (y, saved) = self.forward(cx, x, dtype)?;
        let saved =
            if self.bias.is_none() { Saved { x: y.clone(), is_output: true, ..saved } } else { saved };
        Ok((y, saved))
    }

    pub(crate) fn forward_into(&self, cx: Context, x: &Tensor, y: Destination) -> Result<Saved> {
        let stats = cx.device().allocate(x.len() / self.dim, 2, Dtype::F32)?;
        let weight = cx.optional_weight(self.weight)?;
        let bias = cx.optional_weight(self.bias)?;
        cx.device().run(kernels::Norm {
            kind: self.kind,
            epsilon: self.epsilon,
            x,
            weight: weight.as_ref(),
            zero_centered: self.zero_centered,
            bias: bias.as_ref(),
            addend: y.addend,
            out: y.tensor,
            stats: &stats,
        })?;
        Ok(Saved { x: x.clone(), is_output: false, stats })
    }

    /// `d_x` may be `d_y`.
    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor, d_x: Destination) -> Result<()> {
        self.backward_with_copy(cx, saved, d_y, d_x, None)
    }

    /// This also writes the result to `d_x_copy`, which may be `d_y`.
    pub(crate) fn backward_with_copy(
        &self,
        cx: Context,
        saved: Saved,
        d_y: &Tensor,
        d_x: Destination,
        d_x_copy: Option<&Tensor>,
    ) -> Result<()> {
        let weight = cx.optional_weight(self.weight)?;
        let d_weight = self.weight.and_then(|weight| cx.gradient(weight));
        let d_bias = self.bias.and_then(|bias| cx.gradient(bias));
        cx.device().run(NormBackward {
            kind: self.kind,
            x: &saved.x,
            from_output: saved.is_output,
            weight: weight.as_ref(),
            zero_centered: self.zero_centered,
            stats: &saved.stats,
            d_out: d_y,
            addend: d_x.addend,
            d_x: d_x.tensor,
            d_x_copy,
            d_weight: d_weight.as_ref(),
            d_bias: d_bias.as_ref(),
        })
    }
}
