//! LoRA's part of the token embedding: scale · A[:, token]ᵀ Bᵀ. As in PEFT, it has no dropout.
//!
//! A is [rank, vocab_size], so a token's values are a column. They are gathered singly, as the rows of A viewed as
//! [rank · vocab_size, 1].

use anyhow::Result;
use kernels::{GatherRows, Matmul, RowGroups, ScaleColumns, ScatterAddRows, Tensor};

use super::magnitude::{Factors, Magnitude};
use super::weight::Weight;
use crate::context::Context;
use crate::params::adapters::{Adapter, AdapterShape, EMBEDDING_A, EMBEDDING_B};
use crate::params::{ParamRef, Role, Scope};

/// This index marks the elements of a token that gets no gradient. A has fewer elements than this.
const SKIPPED: u32 = u32::MAX;

pub(super) struct LoraEmbedding {
    table: ParamRef,
    a: ParamRef,
    b: ParamRef,
    scale: f32,
    /// As in PEFT, DoRA has a magnitude for each column of the table.
    magnitude: Option<Magnitude>,
}

pub(super) struct Saved {
    /// A[:, token]ᵀ, [tokens, rank].
    lora_hidden: Tensor,
    /// DoRA's factors, which need the table, and the embeddings before those.
    dora: Option<(Factors, Tensor)>,
}

impl LoraEmbedding {
    /// Returns `None` if `table` is to have no adapter.
    pub(super) fn declare(scope: &mut Scope, table: ParamRef) -> Option<Self> {
        let AdapterShape { rank, scale, is_dora, .. } = scope.adapter_for(table)?;
        let a = scope.parameter(EMBEDDING_A, Role::Adapter, &[rank, table.rows]);
        let b = scope.parameter(EMBEDDING_B, Role::Adapter, &[table.cols, rank]);
        let magnitude = is_dora.then(|| Magnitude::declare(scope, table.cols));
        let dora = magnitude.map(Magnitude::indices);
        let adapter =
            Adapter { weight: table.index, a: a.index, b: b.index, scale, fan_in_fan_out: true, dora };
        scope.registry.adapters.push(adapter);
        Some(Self { table, a, b, scale, magnitude })
    }

    /// Adds to `embedded`.
    pub(super) fn forward(&self, cx: Context, embedded: &Tensor) -> Result<Saved> {
        let device = cx.device();
        let lora_hidden = device.allocate(embedded.rows(), self.a.rows, cx.compute())?;
        let indices = device.indices(&self.indices_in_a(cx.batch.token_ids.iter().copied().map(Some)))?;
        let a = as_column(&cx.weight(self.a)?);
        device.run(GatherRows {
            table: &a,
            indices: &indices,
            addend: None,
            out: &as_column(&lora_hidden),
        })?;
        device.run(Matmul {
            transpose_b: true,
            scale: self.scale,
            addend: Some(embedded),
            ..Matmul::new(&lora_hidden, &cx.weight(self.b)?, embedded)
        })?;
        let Some(magnitude) = self.magnitude else { return Ok(Saved { lora_hidden, dora: None }) };
        let factors =
            magnitude.factors(cx, &Weight::of(cx, self.table, true)?, [self.a, self.b], self.scale)?;
        let z = device.allocate_like(embedded, embedded.dtype())?;
        device.copy(embedded, &z)?;
        device.run(ScaleColumns::new(&z, &factors.factors, embedded))?;
        Ok(Saved { lora_hidden, dora: Some((factors, z)) })
    }

    /// d_B = scale · d_embeddedᵀ lora_hidden, and each token's column of d_A gains scale · d_embedded B.
    pub(super) fn backward(&self, cx: Context, saved: Saved, d_embedded: &Tensor) -> Result<()> {
        let (device, scale) = (cx.device(), self.scale);
        let [d_a, d_b] = [self.a, self.b].map(|matrix| cx.adapter_gradient(matrix, false));
        let lora_hidden = &saved.lora_hidden;
        let d_embedded = match self.magnitude.zip(saved.dora) {
            Some((magnitude, (factors, z))) => {
                magnitude.backward(cx, &factors, z, d_embedded, false)?;
                factors.backward(cx, d_embedded)?
            }
            None => device.cast(d_embedded, cx.compute())?,
        };
        device.run(Matmul {
            transpose_a: true,
            scale,
            addend: d_b.addend(),
            ..Matmul::new(&d_embedded, lora_hidden, &d_b.tensor)
        })?;

        let d_lora_hidden = device.allocate_like(lora_hidden, cx.compute())?;
        device.run(Matmul { scale, ..Matmul::new(&d_embedded, &cx.weight(self.b)?, &d_lora_hidden) })?;
        let groups =
            RowGroups::new(device, &self.indices_in_a(cx.batch.tokens_with_gradient()), Some(SKIPPED))?;
        let d_a = as_column(&cx.zero_unless_accumulating(d_a)?);
        device.run(ScatterAddRows { x: &as_column(&d_lora_hidden), groups: &groups, table: &d_a })
    }

    /// Returns the flat indices in A of each token's column.
    fn indices_in_a(&self, tokens: impl Iterator<Item = Option<u32>>) -> Vec<u32> {
        let (rank, vocab_size) = (self.a.rows as u32, self.a.cols as u32);
        let column =
            |token: Option<u32>| (0..rank).map(move |row| token.map_or(SKIPPED, |id| row * vocab_size + id));
        tokens.flat_map(column).collect()
    }
}

fn as_column(tensor: &Tensor) -> Tensor {
    tensor.reshape(tensor.len(), 1)
}
