//! Arithmetic on small fp32 matrices, on the calling thread.

use std::ops::Deref;

use anyhow::Result;

use crate::cpu::elementwise::copy_rows;
use crate::cpu::matmul::{Gemm, Operand, Output};
use crate::cpu::simd::{Isa, MAX_LANES, Vector, vectorised};
use crate::cpu::threads::scratch;
use crate::host::RawMatrix;
use crate::{Dtype, Tensor};

/// An fp32 matrix in the thread's scratch memory.
pub(super) struct Scratch {
    matrix: RawMatrix,
    _memory: Tensor,
}

impl Scratch {
    /// Its contents are unspecified.
    pub(super) fn new(rows: usize, cols: usize) -> Result<Self> {
        // A row takes an odd number of cache lines, so that rows do not compete for the same cache sets.
        let memory = scratch(rows, (cols.div_ceil(MAX_LANES) | 1) * MAX_LANES, Dtype::F32)?;
        Ok(Self { matrix: RawMatrix::of(&memory).with_cols(0..cols), _memory: memory })
    }

    pub(super) fn zeros(rows: usize, cols: usize) -> Result<Self> {
        let zeros = Self::new(rows, cols)?;
        zeros.fill_zero();
        Ok(zeros)
    }
}

impl Deref for Scratch {
    type Target = RawMatrix;

    fn deref(&self) -> &RawMatrix {
        &self.matrix
    }
}

/// A factor of a product: a matrix, or its transpose.
#[derive(Clone, Copy)]
pub(super) struct Factor {
    matrix: RawMatrix,
    is_transposed: bool,
}

pub(super) fn transposed(matrix: RawMatrix) -> Factor {
    Factor { matrix, is_transposed: true }
}

impl From<RawMatrix> for Factor {
    fn from(matrix: RawMatrix) -> Self {
        Self { matrix, is_transposed: false }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    pub(super) isa: Isa,
    gemm: Gemm,
}

impl Arithmetic {
    pub(super) fn new(isa: Isa) -> Self {
        Self { isa, gemm: Gemm::new(isa, Dtype::F32) }
    }

    /// Returns a b.
    pub(super) fn product(self, a: impl Into<Factor>, b: impl Into<Factor>) -> Result<Scratch> {
        let (a, b) = (a.into(), b.into());
        let rows = if a.is_transposed { a.matrix.cols } else { a.matrix.rows };
        let cols = if b.is_transposed { b.matrix.rows } else { b.matrix.cols };
        let out = Scratch::new(rows, cols)?;
        self.multiply(a, b, None, *out).map(|()| out)
    }

    /// out += a b
    pub(super) fn add_product(
        self,
        a: impl Into<Factor>,
        b: impl Into<Factor>,
        out: RawMatrix,
    ) -> Result<()> {
        self.multiply(a.into(), b.into(), Some(out), out)
    }

    fn multiply(self, a: Factor, b: Factor, addend: Option<RawMatrix>, out: RawMatrix) -> Result<()> {
        let left = self.gemm.pack_left(Operand { matrix: a.matrix, depth_along_rows: !a.is_transposed })?;
        let right = self.gemm.pack_right(Operand { matrix: b.matrix, depth_along_rows: b.is_transposed })?;
        self.gemm.multiply(left.matrix, right.view(), addend, Output::unscaled(out));
        Ok(())
    }

    /// Either matrix may be bf16.
    pub(super) fn copy(self, x: RawMatrix, out: RawMatrix) {
        copy_rows(self.isa, x, out);
    }

    /// out[i] = factors[i] · x[i], where a single factor serves all rows. Either matrix may be bf16.
    pub(super) fn scale_rows(self, x: RawMatrix, factors: &[f32], out: RawMatrix) {
        vectorised!(self.isa, V => for (row, &factor) in (0..out.rows).zip(factors.iter().cycle()) {
            let (x, out) = (x.raw_row(row), out.raw_row(row));
            for col in out.columns::<V>() {
                out.store(col, x.load::<V>(col) * V::splat(factor));
            }
        });
    }

    /// out[i] += factors[i] · x[i], where a single factor serves all rows.
    pub(super) fn add_scaled_rows(self, x: RawMatrix, factors: &[f32], out: RawMatrix) {
        vectorised!(self.isa, V => for (row, &factor) in (0..out.rows).zip(factors.iter().cycle()) {
            let (x, out) = (x.raw_row(row), out.raw_row(row).typed(false));
            for col in out.columns::<V>() {
                out.store(col, x.load::<V>(col).mul_add(V::splat(factor), out.load(col)));
            }
        });
    }

    /// Returns the dot product of each row of `a` with the same row of `b`.
    pub(super) fn row_dots(self, a: RawMatrix, b: RawMatrix) -> Vec<f32> {
        let mut dots = Vec::with_capacity(a.rows);
        vectorised!(self.isa, V => for row in 0..a.rows {
            let (a, b, mut sum) = (a.raw_row(row).typed(false), b.raw_row(row).typed(false), V::zero());
            for col in a.columns::<V>() {
                sum = a.load::<V>(col).mul_add(b.load(col), sum);
            }
            dots.push(sum.sum());
        });
        dots
    }
}
