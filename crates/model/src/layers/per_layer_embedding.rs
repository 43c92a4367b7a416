//! Gemma 4's per-layer embeddings, which give each layer an input of its own for each token:
//!
//! ```text
//! inputs = (norm(projection(embedding) / √hidden_size) + √size · table[token]) / √2
//! ```

use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::Result;
use kernels::{GatherRows, Scale, Tensor};

use super::Destination;
use super::linear::{self, Linear, LinearSpec};
use super::norm::{self, Norm, NormSpec};
use crate::context::Context;
use crate::params::{ParamRef, Role, Scope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PerLayerSpec {
    pub(crate) vocab_size: usize,
    pub(crate) layers: usize,
    /// The elements that each layer gets.
    pub(crate) size: usize,
    pub(crate) norm: NormSpec,
}

pub(super) struct PerLayerEmbedding {
    table: ParamRef,
    table_scale: f32,
    projection: Linear,
    norm: Norm,
}

pub(super) struct Saved {
    projection: linear::Saved,
    norm: norm::Saved,
}

impl PerLayerEmbedding {
    pub(super) fn declare(scope: &mut Scope, spec: PerLayerSpec, hidden_size: usize) -> Self {
        let PerLayerSpec { vocab_size, layers, size, norm } = spec;
        // A factor on a norm's input has the effect of its inverse square on epsilon.
        let norm = NormSpec { epsilon: norm.epsilon * hidden_size as f32, ..norm };
        let projection = LinearSpec::new("per_layer_model_projection", false);
        Self {
            table: scope.within("embed_tokens_per_layer").parameter(
                "weight",
                Role::Embedding,
                &[vocab_size, layers * size],
            ),
            table_scale: (size as f32).sqrt(),
            projection: Linear::declare(scope, projection, hidden_size, layers * size),
            norm: Norm::declare(scope, norm, size),
        }
    }

    /// Returns [tokens, layers · size] in the compute dtype.
    pub(super) fn forward(&self, cx: Context, embedded: &Tensor) -> Result<(Tensor, Saved)> {
        let device = cx.device();
        let (projected, projection) = self.projection.forward(cx, &device.cast(embedded, cx.compute())?)?;
        let inputs = device.allocate_like(&projected, cx.compute())?;
        let table = &cx.weight(self.table)?;
        device.run(GatherRows { table, indices: &cx.batch.tokens.rows, addend: None, out: &inputs })?;
        device.run(Scale::in_place(&inputs, cx.rounded(self.table_scale)))?;
        let norm = self.norm.forward_into(cx, &projected, Destination::adding_to(&inputs))?;
        device.run(Scale::in_place(&inputs, FRAC_1_SQRT_2))?;
        Ok((inputs, Saved { projection, norm }))
    }

    /// It overwrites `d_inputs`, and adds to `d_embedded`.
    pub(super) fn backward(
        &self,
        cx: Context,
        saved: Saved,
        d_inputs: &Tensor,
        d_embedded: &Tensor,
    ) -> Result<()> {
        let device = cx.device();
        device.run(Scale::in_place(d_inputs, FRAC_1_SQRT_2))?;
        let d_projected = device.allocate_like(d_inputs, cx.compute())?;
        self.norm.backward(cx, saved.norm, d_inputs, Destination::replacing(&d_projected))?;
        self.projection.backward_into(
            cx,
            saved.projection,
            &d_projected,
            Destination::adding_to(d_embedded),
        )?;
        device.run(Scale::in_place(d_inputs, cx.rounded(self.table_scale)))?;
        super::table::lookup_backward(cx, self.table, &cx.batch.tokens.groups, d_inputs, false)
    }
}
