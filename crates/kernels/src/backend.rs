//! The one trait between the model and a device.

use anyhow::Result;

use crate::{
    Activation, AdamW, Attention, Dropout, Dtype, Gradient, Matmul, Norm, NormGradients, Qkv, RowGroups,
    Tensor,
};

/// A device, and the operations that training runs on it.
///
/// Work is queued and runs in the order given; only [`download`](Self::download) waits for it. Arithmetic is
/// fp32 whatever the storage, and each float operand may be fp32 or bf16 unless its description says which.
/// Operands are contiguous and outputs overlap no input, again unless it says otherwise. An operand may have
/// no rows only where that is stated.
pub trait Backend {
    /// For people: the device and the instructions in use.
    fn describe(&self) -> String;

    /// The contents are unspecified.
    fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor>;

    /// The most memory that allocations have covered so far, in bytes.
    fn peak_bytes(&self) -> usize;

    /// `bytes` may be reused as soon as this returns. It may be empty.
    fn upload(&self, bytes: &[u8], to: &Tensor) -> Result<()>;

    fn download(&self, from: &Tensor, bytes: &mut [u8]) -> Result<()>;

    fn zero(&self, out: &Tensor) -> Result<()>;

    fn matmul(&self, product: Matmul, out: &Tensor) -> Result<()>;

    /// `out = dropout(x) + addend`: also the copy, the cast and the sum. `out` may be either input.
    fn combine(
        &self,
        x: &Tensor,
        dropout: Option<Dropout>,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()>;

    /// Sums the rows of `x` into [1, cols].
    fn sum_rows(&self, x: &Tensor, out: &Gradient) -> Result<()>;

    /// `out[i] = table[rows[i]] + addend[i]`. `out` may be `addend`.
    fn gather_rows(&self, table: &Tensor, rows: &Tensor, addend: Option<&Tensor>, out: &Tensor)
    -> Result<()>;

    /// Adds each group of rows of `x` to its row of `table`. There may be no groups.
    fn scatter_rows(&self, x: &Tensor, groups: &RowGroups, table: &Tensor) -> Result<()>;

    /// `stats` is fp32 [rows, 2]: the mean that was subtracted and the factor that was applied.
    fn norm(&self, norm: Norm, x: &Tensor, out: &Tensor, stats: &Tensor) -> Result<()>;

    fn norm_backward(
        &self,
        norm: Norm,
        x: &Tensor,
        stats: &Tensor,
        d_out: &Tensor,
        to: NormGradients,
    ) -> Result<()>;

    /// `out = f(x) · up`, all of one dtype.
    fn activate(&self, f: Activation, x: &Tensor, up: Option<&Tensor>, out: &Tensor) -> Result<()>;

    /// In place: `x` and `up` become their gradients, and `d_out` becomes the forward output again, which
    /// therefore need not be kept.
    fn activate_backward(&self, f: Activation, x: &Tensor, up: Option<&Tensor>, d_out: &Tensor)
    -> Result<()>;

    /// Rotary positions, in place. In each head of `x`, elements i and i + d/2 turn by the angle whose cosine
    /// and sine are columns i and i + d/2 of the token's row of `table`, fp32 [positions, d].
    /// `backward` turns the other way.
    fn rotate(&self, x: &Tensor, table: &Tensor, positions: &Tensor, backward: bool) -> Result<()>;

    /// Queries, keys, values, `out` and their gradients have one dtype. `out` is like the queries.
    /// `stats`, fp32 [tokens, heads], holds each softmax's log-sum-exp.
    fn attention(&self, attention: Attention, qkv: &Qkv, out: &Tensor, stats: &Tensor) -> Result<()>;

    fn attention_backward(
        &self,
        attention: Attention,
        qkv: &Qkv,
        out: &Tensor,
        stats: &Tensor,
        d_out: &Tensor,
        d_qkv: &Qkv,
    ) -> Result<()>;

    /// Cross-entropy of each row of `logits` with its entry of `targets`, into `stats`, fp32
    /// [rows, [`TARGET_STATS`](crate::TARGET_STATS)]. With a `gradient_scale`, `logits` becomes that multiple
    /// of the summed loss's gradient.
    fn cross_entropy(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        gradient_scale: Option<f32>,
        stats: &Tensor,
    ) -> Result<()>;

    /// Writes the sum of squares of the fp32 vector `x` to `out`, fp32 [1, 1].
    fn sum_squares(&self, x: &Tensor, out: &Tensor) -> Result<()>;

    /// Updates the fp32 vectors `weights` and `moments`, and writes the new weights to the bf16 `copy` too.
    fn adamw(
        &self,
        update: AdamW,
        gradient: &Tensor,
        weights: &Tensor,
        moments: [&Tensor; 2],
        copy: Option<&Tensor>,
    ) -> Result<()>;

    /// An fp32 vector that a step touches only in [`adamw`](Self::adamw), so a device may keep it in slower memory.
    fn allocate_optimizer_state(&self, len: usize) -> Result<Tensor> {
        self.allocate(1, len, Dtype::F32)
    }

    /// A tensor with the shape of `other`.
    fn allocate_like(&self, other: &Tensor, dtype: Dtype) -> Result<Tensor> {
        self.allocate(other.rows(), other.cols(), dtype)
    }

    /// `values` as a U32 vector.
    fn indices(&self, values: &[u32]) -> Result<Tensor> {
        let tensor = self.allocate(1, values.len(), Dtype::U32)?;
        self.upload(bytemuck::cast_slice(values), &tensor)?;
        Ok(tensor)
    }

    /// `x` itself if it already has `dtype`.
    fn cast(&self, x: &Tensor, dtype: Dtype) -> Result<Tensor> {
        if x.dtype() == dtype {
            return Ok(x.clone());
        }
        let out = self.allocate_like(x, dtype)?;
        self.combine(x, None, None, &out)?;
        Ok(out)
    }

    /// Uploads `values`, rounding them if `to` is bf16.
    fn write(&self, values: &[f32], to: &Tensor) -> Result<()> {
        if to.dtype() == Dtype::F32 {
            return self.upload(bytemuck::cast_slice(values), to);
        }
        let wide = self.allocate_like(to, Dtype::F32)?;
        self.upload(bytemuck::cast_slice(values), &wide)?;
        self.combine(&wide, None, None, to)
    }

    /// Downloads a float tensor.
    fn read(&self, from: &Tensor) -> Result<Vec<f32>> {
        let mut values = vec![0.0; from.len()];
        self.download(&self.cast(from, Dtype::F32)?, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}
