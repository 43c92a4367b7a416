//! LayerNorm and RMSNorm, over rows or over each head of a row.

use anyhow::Result;
use kernels::{Dtype, NormKind, Tensor};

use super::linear::Destination;
use crate::Context;
use crate::params::{ParamRef, Scope};
use crate::spec::Norms;

pub(crate) struct Norm {
    kind: NormKind,
    epsilon: f32,
    /// Each run of this many elements is normalised by itself.
    width: usize,
    weight: Option<ParamRef>,
    bias: Option<ParamRef>,
}

pub(crate) struct Saved {
    x: Tensor,
    stats: Tensor,
}

impl Norm {
    pub(crate) fn declare(
        mut scope: Scope,
        Norms { kind, epsilon, affine, .. }: Norms,
        width: usize,
    ) -> Self {
        let weight = affine.then(|| scope.vector("weight", width));
        let bias = (affine && kind == NormKind::Layer).then(|| scope.vector("bias", width));
        Self { kind, epsilon, width, weight, bias }
    }

    fn by_width(&self, tensor: &Tensor) -> Tensor {
        tensor.reshape(tensor.len() / self.width, self.width)
    }

    pub(crate) fn forward(&self, cx: Context, x: &Tensor, dtype: Dtype) -> Result<(Tensor, Saved)> {
        let (y, x) = (cx.device().allocate_like(x, dtype)?, self.by_width(x));
        let stats = cx.device().allocate(x.rows(), 2, Dtype::F32)?;
        let [weight, bias] = [self.weight, self.bias].map(|handle| handle.map(|handle| cx.weight(handle)));
        cx.device().run(kernels::Norm {
            kind: self.kind,
            epsilon: self.epsilon,
            x: &x,
            weight: weight.as_ref(),
            bias: bias.as_ref(),
            out: &self.by_width(&y),
            stats: &stats,
        })?;
        Ok((y, Saved { x, stats }))
    }

    /// `d_x` may be `d_y`.
    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor, d_x: Destination) -> Result<()> {
        let [d_weight, d_bias] = [self.weight, self.bias].map(|handle| cx.gradient(handle?));
        let addend = d_x.addend.map(|addend| self.by_width(addend));
        let weight = self.weight.map(|handle| cx.weight(handle));
        cx.device().run(kernels::NormBackward {
            kind: self.kind,
            x: &saved.x,
            weight: weight.as_ref(),
            stats: &saved.stats,
            d_out: &self.by_width(d_y),
            d_x: &self.by_width(d_x.tensor),
            addend: addend.as_ref(),
            d_weight: d_weight.as_ref(),
            d_bias: d_bias.as_ref(),
        })
    }
}
