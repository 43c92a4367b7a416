//! Opaque views of device memory.

use std::fmt;
use std::ops::Range;
use std::rc::Rc;

/// Every allocation is aligned to this many bytes, as cuBLASLt assumes of its operands.
pub const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    F32,
    Bf16,
    /// Token ids, positions and other indices, or the words of quantised elements.
    U32,
}

impl Dtype {
    pub const fn bytes(self) -> usize {
        match self {
            Dtype::F32 | Dtype::U32 => 4,
            Dtype::Bf16 => 2,
        }
    }
}

/// A span of memory that stays valid until the value is dropped.
///
/// # Safety
/// If `on_host` is true, `bytes` bytes at `address` must be readable and writable by this process, and
/// aligned to [`ALIGNMENT`]: the CPU kernels dereference the address.
#[expect(unsafe_code)]
pub unsafe trait Memory {
    fn address(&self) -> usize;
    fn bytes(&self) -> usize;
    fn on_host(&self) -> bool;
}

/// A row-major matrix in some device's memory. Clones and views share that memory and keep it alive.
///
/// Only a [`Backend`](crate::Backend) reads or writes the elements. A shape that does not fit is a bug in
/// the caller and panics.
#[derive(Clone)]
pub struct Tensor {
    memory: Rc<dyn Memory>,
    /// The offset of the first element in `memory`, in bytes.
    offset: usize,
    rows: usize,
    cols: usize,
    /// The number of elements from one row to the next.
    stride: usize,
    dtype: Dtype,
}

impl Tensor {
    /// Views the start of `memory` as a contiguous matrix.
    pub fn new(memory: Rc<dyn Memory>, rows: usize, cols: usize, dtype: Dtype) -> Self {
        assert!(rows * cols * dtype.bytes() <= memory.bytes(), "{rows} x {cols} exceeds its memory");
        Self { memory, offset: 0, rows, cols, stride: cols, dtype }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.cols)
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn len(&self) -> usize {
        self.rows * self.cols
    }

    /// Returns the bytes of the elements, without those between the rows of a range of columns.
    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.bytes()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn is_contiguous(&self) -> bool {
        self.rows <= 1 || self.stride == self.cols
    }

    /// Returns the first element's address on its device.
    pub fn address(&self) -> usize {
        self.memory.address() + self.offset
    }

    pub fn on_host(&self) -> bool {
        self.memory.on_host()
    }

    pub fn row_range(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows, "rows {range:?} of {self:?}");
        let offset = self.offset + range.start * self.stride * self.dtype.bytes();
        Self { offset, rows: range.len(), ..self.clone() }
    }

    /// Views a range of columns. This also slices a vector, which is a matrix of one row.
    pub fn col_range(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.cols, "columns {range:?} of {self:?}");
        Self { offset: self.offset + range.start * self.dtype.bytes(), cols: range.len(), ..self.clone() }
    }

    /// Views two vectors as one, if `next` starts where this one ends.
    pub fn joined(&self, next: &Self) -> Option<Self> {
        let is_adjacent = Rc::ptr_eq(&self.memory, &next.memory)
            && (self.rows, next.rows, self.dtype) == (1, 1, next.dtype)
            && self.offset + self.cols * self.dtype.bytes() == next.offset;
        let cols = self.cols + next.cols;
        is_adjacent.then(|| Self { cols, stride: cols, ..self.clone() })
    }

    pub fn reshape(&self, rows: usize, cols: usize) -> Self {
        assert!(self.is_contiguous() && rows * cols == self.len(), "{self:?} as {rows} x {cols}");
        Self { rows, cols, stride: cols, ..self.clone() }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}[{} x {}]", self.dtype, self.rows, self.cols)
    }
}

/// The destination of a parameter's gradient: fp32, or the compute dtype if ranks then reduce it in that.
#[derive(Clone, Debug)]
pub struct Gradient {
    pub tensor: Tensor,
    /// Whether to add to the tensor. Otherwise its old contents are never read, which saves a pass to zero them.
    pub accumulate: bool,
}

impl Gradient {
    /// Returns the tensor if a new gradient is to be added to it.
    pub fn addend(&self) -> Option<&Tensor> {
        self.accumulate.then_some(&self.tensor)
    }
}
