//! A micro-batch's targets. Documents that predict the same token from a shared row have one target between them.

use anyhow::Result;
use kernels::{Backend, Dtype, ScatterAddRows, Tensor};

use super::{RowIndices, upload_keys};
use crate::stream::Stream;

pub(crate) struct Targets {
    /// Each target's row. Only these go through the head, and one at a fork may go several times.
    rows: RowIndices,
    batch_rows: usize,
    /// Whether `rows` are all of the micro-batch's, in order.
    are_all_rows: bool,
    pub(crate) tokens: Tensor,
    /// The dropout keys of `rows`, unless dropout is off.
    pub(crate) dropout_keys: Option<Tensor>,
    /// The target that stands for each of the documents' own, on the host and on the device, unless those are the same.
    slots: Option<(Vec<u32>, Tensor)>,
}

impl Targets {
    /// Takes the row and the token of every document's targets, the number of rows, and their dropout keys if any.
    pub(crate) fn new(
        device: &dyn Backend,
        wanted: &[(u32, u32)],
        rows: usize,
        keys: &[u64],
    ) -> Result<Self> {
        let mut distinct = wanted.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let slots = || {
            let slot = |target| distinct.partition_point(|other| other < target) as u32;
            let slots: Vec<u32> = wanted.iter().map(slot).collect();
            device.indices(&slots).map(|on_device| (slots, on_device))
        };
        let (target_rows, tokens): (Vec<u32>, Vec<u32>) = distinct.iter().copied().unzip();
        let keys: Vec<u64> = target_rows.iter().filter_map(|&row| keys.get(row as usize).copied()).collect();
        Ok(Self {
            rows: RowIndices::new(device, &target_rows, None)?,
            batch_rows: rows,
            are_all_rows: target_rows.iter().copied().eq(0..rows as u32),
            tokens: device.indices(&tokens)?,
            dropout_keys: upload_keys(device, &keys)?,
            slots: (distinct != wanted).then(slots).transpose()?,
        })
    }

    /// Returns the targets' rows of the residual stream.
    pub(crate) fn select(&self, device: &dyn Backend, x: &Tensor) -> Result<Tensor> {
        if self.are_all_rows {
            return Ok(x.clone());
        }
        device.gather_rows(x, &self.rows.rows)
    }

    /// Turns the gradient of what [`Self::select`] returns into that of all rows.
    pub(crate) fn select_backward(&self, device: &dyn Backend, d_stream: &mut Stream) -> Result<()> {
        if self.are_all_rows {
            return Ok(());
        }
        d_stream.compute_copy = None;
        let table = device.zeros(self.batch_rows, d_stream.hidden.cols(), Dtype::F32)?;
        device.run(ScatterAddRows { x: &d_stream.hidden, groups: &self.rows.groups, table: &table })?;
        d_stream.hidden = table;
        Ok(())
    }

    /// Sums the weights of the documents' targets.
    pub(crate) fn sum_weights(&self, weights: &[f32]) -> Vec<f32> {
        let Some((slots, _)) = &self.slots else { return weights.to_vec() };
        let mut sums = vec![0.0; self.tokens.len()];
        slots.iter().zip(weights).for_each(|(&slot, &weight)| sums[slot as usize] += f64::from(weight));
        sums.into_iter().map(|sum| sum as f32).collect()
    }

    /// Turns a row for each target into one for each of the documents' own.
    pub(crate) fn by_document(&self, device: &dyn Backend, table: Tensor) -> Result<Tensor> {
        let Some((_, indices)) = &self.slots else { return Ok(table) };
        device.gather_rows(&table, indices)
    }
}
