//! LoRA's part of the token embedding: scale · A[:, token]ᵀ Bᵀ. As in PEFT, it has no dropout.
//!
//! A is [rank, vocabulary], so a token's values are a column. They are looked up singly, as the rows of A viewed
//! as [rank · vocabulary, 1].

use anyhow::Result;
use kernels::{Matmul, RowGroups, Tensor};

use crate::params::{ParamRef, Scope};
use crate::{Context, lora};

/// Stands for an element of a token that gets no gradient. A has fewer elements than this.
const SKIPPED: u32 = u32::MAX;

pub(crate) struct LoraEmbedding {
    a: ParamRef,
    b: ParamRef,
    scale: f32,
}

impl LoraEmbedding {
    /// `None` if `table` is not to have one.
    pub(crate) fn declare(scope: &mut Scope, table: ParamRef) -> Option<Self> {
        let lora::AdapterShape { rank, scale, .. } = scope.adapter_for(table)?;
        let a = scope.adapter_matrix(lora::EMBEDDING_A, rank, table.rows);
        let b = scope.adapter_matrix(lora::EMBEDDING_B, table.cols, rank);
        let declared =
            lora::Adapter { weight: table.index, a: a.index, b: b.index, scale, input_major: true };
        scope.registry.adapters.push(declared);
        Some(Self { a, b, scale })
    }

    /// The places in A of each token's column.
    fn elements(&self, tokens: impl Iterator<Item = Option<u32>>) -> Vec<u32> {
        let (rank, vocabulary) = (self.a.rows as u32, self.a.cols as u32);
        let column =
            |token: Option<u32>| (0..rank).map(move |row| token.map_or(SKIPPED, |id| row * vocabulary + id));
        tokens.flat_map(column).collect()
    }

    /// Adds to `found`. Returns `lora_hidden` = A[:, token]ᵀ, [tokens, rank].
    pub(crate) fn forward(&self, cx: Context, found: &Tensor) -> Result<Tensor> {
        let (device, b) = (cx.device(), cx.weight(self.b));
        let lora_hidden = device.allocate(found.rows(), self.a.rows, cx.compute())?;
        let elements = device.indices(&self.elements(cx.batch.token_ids.iter().copied().map(Some)))?;
        device.run(kernels::GatherRows {
            table: &as_column(&cx.weight(self.a)),
            indices: &elements,
            addend: None,
            out: &as_column(&lora_hidden),
        })?;
        let widen = Matmul { transpose_b: true, scale: self.scale, ..Matmul::new(&lora_hidden, &b, found) };
        device.run(Matmul { addend: Some(found), ..widen })?;
        Ok(lora_hidden)
    }

    /// d_B = scale · d_foundᵀ narrow, and each token's column of d_A gains scale · d_found B.
    pub(crate) fn backward(&self, cx: Context, lora_hidden: &Tensor, d_found: &Tensor) -> Result<()> {
        let (device, scale, b) = (cx.device(), self.scale, cx.weight(self.b));
        let [d_a, d_b] =
            [self.a, self.b].map(|matrix| cx.gradient(matrix).expect("an adapter always trains"));
        let d_found = device.cast(d_found, cx.compute())?;
        let product = Matmul {
            transpose_a: true,
            scale,
            addend: d_b.addend(),
            ..Matmul::new(&d_found, lora_hidden, &d_b.tensor)
        };
        device.run(product)?;

        let d_lora_hidden = device.allocate_like(lora_hidden, cx.compute())?;
        device.run(Matmul { scale, ..Matmul::new(&d_found, &b, &d_lora_hidden) })?;
        let groups = RowGroups::new(device, &self.elements(cx.batch.tokens_with_gradient()), Some(SKIPPED))?;
        device.run(kernels::ScatterAddRows {
            x: &as_column(&d_lora_hidden),
            groups: &groups,
            table: &as_column(&cx.ready_to_add(d_a)?),
        })
    }
}

fn as_column(tensor: &Tensor) -> Tensor {
    tensor.reshape(tensor.len(), 1)
}
