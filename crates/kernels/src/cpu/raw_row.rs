//! One row of a matrix, read and written a vector at a time whatever its dtype and length.
#![expect(unsafe_code)]

use std::iter::StepBy;
use std::ops::Range;
use std::ptr::copy_nonoverlapping;

use super::simd::{MAX_LANES, Vector};
use crate::Dtype;
use crate::dropout::Mask;
use crate::host::RawMatrix;

/// A raw row borrows nothing, so an output may be an input. [`RawMatrix`] says what kernels must ensure.
#[derive(Clone, Copy)]
pub(super) struct RawRow {
    start: *mut u8,
    len: usize,
    bf16: bool,
}

impl RawMatrix {
    #[inline(always)]
    pub(super) fn raw_row(self, row: usize) -> RawRow {
        assert!(row < self.rows);
        RawRow { start: self.pointer(row, 0), len: self.cols, bf16: self.dtype == Dtype::Bf16 }
    }

    pub(super) fn fill_zero(self) {
        (0..self.rows).for_each(|row| self.raw_row(row).fill_zero());
    }
}

impl RawRow {
    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.len
    }

    /// Returns the first column of each vector.
    #[inline(always)]
    pub(super) fn columns<V: Vector>(self) -> StepBy<Range<usize>> {
        (0..self.len).step_by(V::LANES)
    }

    #[inline(always)]
    pub(super) fn part(self, cols: Range<usize>) -> Self {
        assert!(cols.start <= cols.end && cols.end <= self.len);
        Self { start: self.at(cols.start), len: cols.len(), ..self }
    }

    #[inline(always)]
    fn element_bytes(self) -> usize {
        if self.bf16 { 2 } else { 4 }
    }

    #[inline(always)]
    fn at(self, col: usize) -> *mut u8 {
        self.start.wrapping_add(col * self.element_bytes())
    }

    /// Returns the elements from `col` on, up to a vector's bytes, followed by zeros.
    #[cold]
    fn tail(self, col: usize) -> [f32; MAX_LANES] {
        let mut padded = [0.0; MAX_LANES];
        let bytes = (self.len.saturating_sub(col) * self.element_bytes()).min(size_of_val(&padded));
        // SAFETY: the count stops at the end of the row and of the array.
        unsafe { copy_nonoverlapping(self.at(col), padded.as_mut_ptr().cast(), bytes) };
        padded
    }

    #[cold]
    fn set_tail(self, col: usize, padded: &[f32; MAX_LANES]) {
        let bytes = (self.len.saturating_sub(col) * self.element_bytes()).min(size_of_val(padded));
        // SAFETY: the count stops at the end of the row and of the array.
        unsafe { copy_nonoverlapping(padded.as_ptr().cast(), self.at(col), bytes) };
    }

    /// Lanes past the end are 0.
    #[inline(always)]
    pub(super) fn load<V: Vector>(self, col: usize) -> V {
        let padded;
        let from = if col + V::LANES <= self.len {
            self.at(col).cast_const()
        } else {
            padded = self.tail(col);
            padded.as_ptr().cast()
        };
        // SAFETY: a whole vector lies in the row, or else in the array.
        unsafe { if self.bf16 { V::load_bf16(from.cast()) } else { V::load(from.cast()) } }
    }

    /// Lanes past the end are `fill`.
    #[inline(always)]
    pub(super) fn load_or<V: Vector>(self, col: usize, fill: V) -> V {
        if col + V::LANES <= self.len {
            return self.load(col);
        }
        V::splat((self.len - col) as f32).select_gt(V::iota(0), self.load(col), fill)
    }

    /// Loads two bf16 elements into each lane, without converting them.
    #[inline(always)]
    pub(super) fn load_pairs<V: Vector>(self, col: usize) -> V {
        if self.bf16 && col + 2 * V::LANES <= self.len {
            // SAFETY: these elements lie in the row and fill one vector.
            unsafe { V::load(self.at(col).cast()) }
        } else {
            V::from_lanes(&self.tail(col))
        }
    }

    /// Lanes past the end are left out.
    #[inline(always)]
    pub(super) fn store<V: Vector>(self, col: usize, value: V) {
        if col + V::LANES <= self.len {
            // SAFETY: a whole vector lies in the row.
            unsafe { self.store_at(self.at(col), value) }
        } else {
            let mut padded = [0.0; MAX_LANES];
            // SAFETY: no vector is longer than the array.
            unsafe { self.store_at(padded.as_mut_ptr().cast(), value) };
            self.set_tail(col, &padded);
        }
    }

    /// # Safety
    /// A vector of this row's dtype fits at `to`.
    #[inline(always)]
    unsafe fn store_at<V: Vector>(self, to: *mut u8, value: V) {
        // SAFETY: the caller promises that a vector fits there.
        unsafe { if self.bf16 { value.store_bf16(to.cast()) } else { value.store(to.cast()) } }
    }

    #[inline(always)]
    pub(super) fn get<V: Vector>(self, col: usize) -> f32 {
        self.part(col..col + 1).load::<V>(0).sum()
    }

    #[inline(always)]
    pub(super) fn fill_zero(self) {
        // SAFETY: this writes exactly the row's bytes.
        unsafe { self.start.write_bytes(0, self.len * self.element_bytes()) }
    }

    /// Returns the same row with its dtype as a constant, so that loops over it do not branch on it.
    #[inline(always)]
    pub(super) fn typed(self, bf16: bool) -> Self {
        assert!(self.bf16 == bf16);
        Self { bf16, ..self }
    }

    /// Returns the largest element, or negative infinity if the row is empty.
    #[inline(always)]
    pub(super) fn largest<V: Vector>(self) -> f32 {
        let lowest = V::splat(f32::NEG_INFINITY);
        let mut largest = lowest;
        for col in self.columns::<V>() {
            largest = largest.max(self.load_or(col, lowest));
        }
        largest.largest()
    }
}

/// Does what `Option::map` over [`RawMatrix::raw_row`] would, without a closure that might escape inlining.
#[inline(always)]
pub(super) fn optional_row(matrix: Option<RawMatrix>, row: usize) -> Option<RawRow> {
    Some(matrix?.raw_row(row))
}

/// Adds `other`'s vector at `col` to `value`, if `other` is given.
#[inline(always)]
pub(super) fn plus<V: Vector>(value: V, other: Option<RawRow>, col: usize) -> V {
    if let Some(other) = other { value + other.load(col) } else { value }
}

/// Multiplies `value` by `other`'s vector at `col`, if `other` is given.
#[inline(always)]
pub(super) fn times<V: Vector>(value: V, other: Option<RawRow>, col: usize) -> V {
    if let Some(other) = other { value * other.load(col) } else { value }
}

/// Returns the dropout factors of the elements from `first` on.
#[inline(always)]
pub(super) fn mask_factors<V: Vector>(mask: Mask, first: usize) -> V {
    let mut factors = [0.0; MAX_LANES];
    for (lane, factor) in factors[..V::LANES].iter_mut().enumerate() {
        *factor = mask.factor((first as u32).wrapping_add(lane as u32));
    }
    V::from_lanes(&factors)
}
