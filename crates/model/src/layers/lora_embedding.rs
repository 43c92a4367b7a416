//! LoRA's part of the token embedding: scale · A[:, token]ᵀ Bᵀ. As in PEFT, it has no dropout.
//!
//! A is [rank, vocab_size], so a token's values are a column. They are gathered singly, as the rows of A viewed as
//! [rank · vocab_size, 1].

use anyhow::Result;
use kernels::{GatherRows, Matmul, RowGroups, ScatterAddRows, Tensor};

use crate::context::Context;
use crate::params::adapters::{Adapter, AdapterShape, EMBEDDING_A, EMBEDDING_B};
use crate::params::{ParamRef, Role, Scope};

/// This index marks the elements of a token that gets no gradient. A has fewer elements than this.
const SKIPPED: u32 = u32::MAX;

pub(super) struct LoraEmbedding {
    a: ParamRef,
    b: ParamRef,
    scale: f32,
}

impl LoraEmbedding {
    /// Returns `None` if `table` is to have no adapter.
    pub(super) fn declare(scope: &mut Scope, table: ParamRef) -> Option<Self> {
        let AdapterShape { rank, scale, .. } = scope.adapter_for(table)?;
        let a = scope.parameter(EMBEDDING_A, Role::Adapter, &[rank, table.rows]);
        let b = scope.parameter(EMBEDDING_B, Role::Adapter, &[table.cols, rank]);
        let adapter = Adapter { weight: table.index, a: a.index, b: b.index, scale, fan_in_fan_out: true };
        scope.registry.adapters.push(adapter);
        Some(Self { a, b, scale })
    }

    /// Adds to `embedded`. Returns `lora_hidden` = A[:, token]ᵀ, [tokens, rank].
    pub(super) fn forward(&self, cx: Context, embedded: &Tensor) -> Result<Tensor> {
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
        Ok(lora_hidden)
    }

    /// d_B = scale · d_embeddedᵀ lora_hidden, and each token's column of d_A gains scale · d_embedded B.
    pub(super) fn backward(&self, cx: Context, lora_hidden: &Tensor, d_embedded: &Tensor) -> Result<()> {
        let (device, scale) = (cx.device(), self.scale);
        let [d_a, d_b] =
            [self.a, self.b].map(|matrix| cx.gradient(matrix).expect("an adapter always trains"));
        let d_embedded = device.cast(d_embedded, cx.compute())?;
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
