//! DoRA's magnitudes. Each output z of an adapted weight is multiplied by magnitude / ‖its row of W + scale · B A‖.
//!
//! As in PEFT, that norm counts as a constant in the backward pass (arXiv 2402.09353, section 4.3).

use anyhow::Result;
use kernels::{DoraFactors, Dtype, Matmul, ScaleColumns, Storage, SumRows, Tensor};

use super::weight::Weight;
use crate::context::Context;
use crate::params::adapters::{Dora, MAGNITUDE};
use crate::params::{ParamRef, Role, Scope};

#[derive(Clone, Copy)]
pub(super) struct Magnitude {
    magnitudes: ParamRef,
    base_norms: ParamRef,
}

/// Both are fp32 [1, outputs].
pub(super) struct Factors {
    pub(super) factors: Tensor,
    inverse_norms: Tensor,
}

impl Magnitude {
    /// Both vectors stay in fp32, since in bf16 their ratio would differ from 1 before anything is learnt.
    pub(super) fn declare(scope: &mut Scope, outputs: usize) -> Self {
        let magnitudes = scope.parameter(MAGNITUDE, Role::Adapter, &[outputs]);
        let base_norms = scope.parameter("weight_norm", Role::Derived, &[outputs]);
        for param in [magnitudes, base_norms] {
            scope.registry.parameters[param.index].storage = Storage::Fp32;
        }
        Self { magnitudes, base_norms }
    }

    pub(super) fn indices(self) -> Dora {
        Dora { magnitudes: self.magnitudes.index, base_norms: self.base_norms.index }
    }

    /// This costs as much as `rank` tokens do, since B A is never formed.
    pub(super) fn factors(
        self,
        cx: Context,
        weight: &Weight,
        [a, b]: [ParamRef; 2],
        scale: f32,
    ) -> Result<Factors> {
        let (device, a, b) = (cx.device(), &cx.weight(a)?, &cx.weight(b)?);
        let (outputs, rank) = b.shape();
        let out = &device.allocate(2, outputs, Dtype::F32)?;
        let (gram, products) =
            (&device.allocate(rank, rank, cx.compute())?, &device.allocate(rank, outputs, Dtype::F32)?);
        device.run(Matmul { transpose_b: true, ..Matmul::new(a, a, gram) })?;
        device.run(Matmul { transpose_b: true, scale: scale * scale, ..Matmul::new(gram, b, products) })?;
        device.run(Matmul { scale: 2.0 * scale, addend: Some(products), ..weight.forward(a, products) })?;
        let (base_norms, magnitudes) = (cx.stored(self.base_norms), cx.stored(self.magnitudes));
        device.run(DoraFactors { base_norms, b, products, magnitudes, out })?;
        Ok(Factors { factors: out.row_range(0..1), inverse_norms: out.row_range(1..2) })
    }

    /// d_magnitudes = Σ d_y ⊙ z / norm, which overwrites `z`. `accumulate` says that this micro-batch has already
    /// written it once.
    pub(super) fn backward(
        self,
        cx: Context,
        factors: &Factors,
        z: Tensor,
        d_y: &Tensor,
        accumulate: bool,
    ) -> Result<()> {
        cx.device()
            .run(ScaleColumns { times: Some(&z), ..ScaleColumns::new(d_y, &factors.inverse_norms, &z) })?;
        cx.device().run(SumRows { x: &z, out: &cx.adapter_gradient(self.magnitudes, accumulate) })
    }
}

impl Factors {
    /// Returns d_z = factors ⊙ d_y, in the compute dtype.
    pub(super) fn backward(&self, cx: Context, d_y: &Tensor) -> Result<Tensor> {
        let d_z = cx.device().allocate_like(d_y, cx.compute())?;
        cx.device().run(ScaleColumns::new(d_y, &self.factors, &d_z)).map(|()| d_z)
    }
}
