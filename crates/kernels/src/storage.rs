//! The formats in which weights and optimizer states are held.

use std::ops::Range;

use quant::Format;

use crate::{Dtype, Tensor};

/// Lengths and ranges count a vector's elements, whatever each takes in its stored form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Storage {
    /// Each element is one float of the compute dtype.
    Dense,
    /// Each element is fp32, whatever the compute dtype.
    Fp32,
    /// Super-blocks, in a U32 vector.
    Quantized(Format),
}

impl Storage {
    pub fn format(self) -> Option<Format> {
        if let Self::Quantized(format) = self { Some(format) } else { None }
    }

    /// A stored vector can be cut only at multiples of this power of two.
    pub fn granularity(self) -> usize {
        self.format().map_or(1, Format::super_block_len)
    }

    /// Returns the length of the tensor that stores `len` elements.
    pub fn stored_len(self, len: usize) -> usize {
        self.format().map_or(len, |format| format.bytes(len) / Dtype::U32.bytes())
    }

    /// Returns the dtype of that tensor, in a run whose compute dtype is `compute`.
    pub fn dtype(self, compute: Dtype) -> Dtype {
        match self {
            Self::Dense => compute,
            Self::Fp32 => Dtype::F32,
            Self::Quantized(_) => Dtype::U32,
        }
    }

    pub fn bytes(self, len: usize, compute: Dtype) -> usize {
        self.stored_len(len) * self.dtype(compute).bytes()
    }

    /// Returns the part of `stored` that holds these `elements`.
    pub fn view(self, stored: &Tensor, elements: Range<usize>) -> Tensor {
        assert!(elements.start.is_multiple_of(self.granularity()), "{self:?} is cut at {}", elements.start);
        stored.col_range(self.stored_len(elements.start)..self.stored_len(elements.end))
    }
}
