//! What one chunk of one value head knows without the state.

use std::ops::Range;

use anyhow::Result;

use super::matrices::{Scratch, transposed};
use super::{CHUNK, DeltaKernel};
use crate::cpu::simd::{Vector, vectorised};
use crate::host::RawMatrix;

/// A decay whose logarithm is below this counts as zero. Its products would be subnormal numbers, which are slow.
const MIN_LOG_DECAY: f32 = -40.0;

pub(super) struct Chunk<'a> {
    kernel: &'a DeltaKernel,
    pub(super) len: usize,
    values: RawMatrix,
    /// K above Q, so that they share their GEMMs.
    pub(super) keys_and_queries: Scratch,
    /// K Kᵀ above Q Kᵀ.
    pub(super) products: Scratch,
    pub(super) beta: Vec<f32>,
    /// exp(γ): how far the state before the chunk has decayed at each token.
    pub(super) from_start: Vec<f32>,
    /// D. Its rows have room for a whole chunk, and are zero past the diagonal.
    pub(super) decays: Scratch,
    /// T
    pub(super) inverse: Scratch,
    /// P
    pub(super) scores: Scratch,
}

impl<'a> Chunk<'a> {
    pub(super) fn new(kernel: &'a DeltaKernel, tokens: Range<usize>, head: usize) -> Result<Self> {
        let DeltaKernel { math, heads, qkv: [q, k, v], .. } = *kernel;
        let (len, key_columns) = (tokens.len(), kernel.key_columns(head / heads.group()));
        let keys_and_queries = Scratch::new(2 * len, heads.key_dim)?;
        let keys = keys_and_queries.with_rows(0..len);
        math.copy(k.part(tokens.clone(), key_columns.clone()), keys);
        math.copy(q.part(tokens.clone(), key_columns), keys_and_queries.with_rows(len..2 * len));
        let column = |gates: RawMatrix| tokens.clone().map(move |token| gates.row::<f32>(token)[head]);
        let log_decays: Vec<f32> = column(kernel.log_decay).collect();
        let running_sums = log_decays.iter().scan(0.0, |sum, log| {
            *sum += log;
            Some(*sum)
        });
        let chunk = Self {
            kernel,
            len,
            values: v.part(tokens.clone(), kernel.value_columns(head)),
            products: math.product(*keys_and_queries, transposed(keys))?,
            keys_and_queries,
            beta: column(kernel.log_beta).map(f32::exp).collect(),
            from_start: running_sums.map(|sum| if sum < MIN_LOG_DECAY { 0.0 } else { sum.exp() }).collect(),
            decays: Scratch::new(len, CHUNK)?,
            inverse: Scratch::new(len, len)?,
            scores: Scratch::new(len, len)?,
        };
        let undecayed = Scratch::new(len, CHUNK)?;
        vectorised!(math.isa, V => {
            chunk.fill_decays::<V>(&log_decays);
            chunk.invert::<V>(*undecayed);
            chunk.apply_decays::<V>(*undecayed);
        });
        Ok(chunk)
    }

    /// Each column sums its own tokens' logarithms. A difference of running sums would lose their low bits.
    #[inline(always)]
    fn fill_decays<V: Vector>(&self, log_decays: &[f32]) {
        for col in (0..CHUNK).step_by(V::LANES) {
            let (columns, mut sums) = (V::iota(col), V::zero());
            for (row, &log_decay) in log_decays.iter().enumerate() {
                let (here, floor) = (V::splat(row as f32), V::splat(MIN_LOG_DECAY));
                sums = here.select_gt(columns, sums + V::splat(log_decay), V::zero());
                let decay = floor.select_gt(sums, V::zero(), floor.max(sums).exp());
                self.decays.raw_row(row).typed(false).store(col, columns.select_gt(here, V::zero(), decay));
            }
        }
    }

    /// Writes (I + β · K Kᵀ below the diagonal)⁻¹, by forward substitution.
    #[inline(always)]
    fn invert<V: Vector>(&self, inverse: RawMatrix) {
        for row in 0..self.len {
            let (products, out) = (self.products.row::<f32>(row), inverse.raw_row(row).typed(false));
            for col in out.columns::<V>() {
                // The rows above `col` are zero in these columns.
                let mut sum = V::zero();
                for (earlier, &product) in products[..row].iter().enumerate().skip(col) {
                    sum = V::splat(product).mul_add(inverse.raw_row(earlier).typed(false).load(col), sum);
                }
                out.store(col, sum * V::splat(-self.beta[row]));
            }
            inverse.row_mut(row)[row] = 1.0_f32;
        }
    }

    #[inline(always)]
    fn apply_decays<V: Vector>(&self, undecayed_inverse: RawMatrix) {
        for row in 0..self.len {
            let (inverse, scores) = (self.inverse.raw_row(row), self.scores.raw_row(row));
            for col in inverse.columns::<V>() {
                let decay = self.decays.raw_row(row).load::<V>(col);
                inverse.store(col, decay * undecayed_inverse.raw_row(row).load(col));
                scores.store(
                    col,
                    decay * V::splat(self.kernel.scale) * self.products.raw_row(self.len + row).load(col),
                );
            }
        }
    }

    /// Splits a matrix with a row for each key and then one for each query.
    pub(super) fn halves(&self, stacked: RawMatrix) -> (RawMatrix, RawMatrix) {
        (stacked.with_rows(0..self.len), stacked.with_rows(self.len..2 * self.len))
    }

    pub(super) fn keys(&self) -> RawMatrix {
        self.halves(*self.keys_and_queries).0
    }

    /// Returns w: how far each token's write has decayed at the chunk's end.
    pub(super) fn to_end(&self) -> &[f32] {
        &self.decays.row(self.len - 1)[..self.len]
    }

    /// Returns exp(γ[last]), as the one factor of all rows.
    pub(super) fn whole_decay(&self) -> &[f32] {
        &self.from_start[self.len - 1..]
    }

    /// Returns scale · exp(γ).
    pub(super) fn query_decays(&self) -> Vec<f32> {
        self.from_start.iter().map(|decay| self.kernel.scale * decay).collect()
    }

    /// Returns -β · exp(γ).
    pub(super) fn key_decays(&self) -> Vec<f32> {
        self.from_start.iter().zip(&self.beta).map(|(decay, beta)| -beta * decay).collect()
    }

    /// Returns U. It overwrites `key_reads`, which is K S.
    pub(super) fn writes(&self, key_reads: RawMatrix) -> Result<Scratch> {
        let math = self.kernel.math;
        math.scale_rows(key_reads, &self.key_decays(), key_reads);
        math.add_scaled_rows(self.values, &self.beta, key_reads);
        math.product(*self.inverse, key_reads)
    }

    /// Writes the state after the chunk to `next`, which may be `state` itself. It overwrites `u`.
    pub(super) fn advance(&self, state: RawMatrix, u: RawMatrix, next: RawMatrix) -> Result<()> {
        let math = self.kernel.math;
        math.scale_rows(u, self.to_end(), u);
        math.scale_rows(state, self.whole_decay(), next);
        math.add_product(transposed(self.keys()), u, next)
    }
}
