//! Seeded operands for the conformance cases.

use std::cell::Cell;

use anyhow::Result;

use crate::{Backend, Dtype, ExpertGroup, Gradient, Tensor, fold_in};

/// A conformance case. Its sizes should leave a remainder in every tile, block and chunk.
pub(crate) struct Case {
    /// The name under which `shardtune doctor` reports it.
    pub(crate) name: &'static str,
    /// Runs operations on the fixture's device, and returns the tensors to compare.
    pub(crate) run: fn(&Fixture) -> Result<Vec<Tensor>>,
}

/// Makes a case's operands, with the same values on every device.
pub(crate) struct Fixture<'a> {
    pub(crate) device: &'a dyn Backend,
    /// The compute dtype under test.
    pub(crate) dtype: Dtype,
    draws: Cell<u64>,
}

impl<'a> Fixture<'a> {
    pub(crate) fn new(device: &'a dyn Backend, dtype: Dtype) -> Self {
        Self { device, dtype, draws: Cell::new(0) }
    }

    fn draw(&self) -> u64 {
        fold_in(7, self.draws.replace(self.draws.get() + 1))
    }

    /// Draws a number between -1 and 1.
    pub(crate) fn uniform(&self) -> f32 {
        (self.draw() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    /// Draws `count` whole numbers below `bound`.
    pub(crate) fn integers(&self, count: usize, bound: usize) -> Vec<u32> {
        (0..count).map(|_| (self.draw() % bound as u64) as u32).collect()
    }

    pub(crate) fn filled(
        &self,
        rows: usize,
        cols: usize,
        dtype: Dtype,
        value: impl Fn() -> f32,
    ) -> Result<Tensor> {
        let tensor = self.device.allocate(rows, cols, dtype)?;
        self.device.write(&(0..rows * cols).map(|_| value()).collect::<Vec<_>>(), &tensor)?;
        Ok(tensor)
    }

    pub(crate) fn random(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.filled(rows, cols, dtype, || 2.0 * self.uniform())
    }

    /// Returns a tensor of NaN, which exposes an element that is not written or an old value that is read.
    pub(crate) fn output(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.filled(rows, cols, dtype, || f32::NAN)
    }

    pub(crate) fn gradient(&self, len: usize, dtype: Dtype, accumulate: bool) -> Result<Gradient> {
        let tensor = if accumulate { self.random(1, len, dtype)? } else { self.output(1, len, dtype)? };
        Ok(Gradient { tensor, accumulate })
    }

    /// Uploads the super-blocks of a quantised vector.
    pub(crate) fn words(&self, stored: &[u8]) -> Result<Tensor> {
        self.device.indices(&bytemuck::pod_collect_to_vec(stored))
    }

    /// Returns a group with these `starts`, and a number of rows that has some to spare.
    pub(crate) fn expert_group(&self, starts: &[u32]) -> Result<(ExpertGroup, usize)> {
        let (first, end) = (starts[0] as usize, starts[starts.len() - 1] as usize);
        Ok((ExpertGroup { starts: self.device.indices(starts)?, even_rows: end - first }, end + 3))
    }

    /// Returns random dropout keys for `tokens`.
    pub(crate) fn token_keys(&self, tokens: usize) -> Result<Tensor> {
        Ok(self.device.indices(&self.integers(2 * tokens, 1 << 32))?.reshape(tokens, 2))
    }
}
