//! The formats in which weights and optimizer states are held.
//!
//! A quantised format is a variant here. Sharding, loading, checkpoints, the memory plan and the layers all go through
//! these methods, and none of them matches on the format.

use std::ops::Range;

use anyhow::Result;

use crate::{Backend, Dtype, Tensor};

/// Lengths and ranges count a vector's elements, whatever each takes in its stored form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Storage {
    /// Each element is one float.
    Dense,
}

impl Storage {
    /// Returns the length of the tensor that stores `len` elements.
    pub fn stored_len(self, len: usize) -> usize {
        match self {
            Self::Dense => len,
        }
    }

    /// Returns the dtype of that tensor, in a run whose compute dtype is `compute`.
    pub fn dtype(self, compute: Dtype) -> Dtype {
        match self {
            Self::Dense => compute,
        }
    }

    pub fn bytes(self, len: usize, compute: Dtype) -> usize {
        self.stored_len(len) * self.dtype(compute).bytes()
    }

    /// Returns the part of `stored` that holds these `elements`.
    pub fn view(self, stored: &Tensor, elements: Range<usize>) -> Tensor {
        stored.col_range(self.stored_len(elements.start)..self.stored_len(elements.end))
    }

    pub fn encode(self, device: &dyn Backend, values: &[f32], stored: &Tensor) -> Result<()> {
        match self {
            Self::Dense => device.write(values, stored),
        }
    }

    /// Returns the elements as floats of `dtype`. The result may be `stored` itself, so it is read-only.
    pub fn decode(self, device: &dyn Backend, stored: &Tensor, dtype: Dtype) -> Result<Tensor> {
        match self {
            Self::Dense => device.cast(stored, dtype),
        }
    }
}
