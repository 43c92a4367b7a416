//! Lets a convolution see the tokens before a sequence, by laying their rows in front of the sequence's own.

use std::ops::Range;

use anyhow::Result;
use kernels::{Backend, Tensor};

/// The rows that a convolution runs over, which are more than its batch's. All three tensors are U32 vectors.
pub(crate) struct ConvInputs {
    /// Where each row is gathered from.
    pub(crate) sources: Tensor,
    /// Each row's position, counted from the first row in front of its sequence.
    pub(crate) positions: Tensor,
    /// Where each of the batch's tokens lies among the rows.
    pub(crate) own: Tensor,
}

/// The same tables on the host, as they are built.
#[derive(Default)]
pub(crate) struct ConvRows {
    pub(crate) sources: Vec<u32>,
    positions: Vec<u32>,
    pub(crate) own: Vec<u32>,
}

impl ConvRows {
    /// Adds a sequence, whose own rows follow those of the tokens before it.
    pub(crate) fn push(&mut self, earlier: impl IntoIterator<Item = usize>, own: Range<usize>) {
        let first = self.sources.len();
        self.sources.extend(earlier.into_iter().chain(own.clone()).map(|row| row as u32));
        let end = self.sources.len();
        self.positions.extend(0..(end - first) as u32);
        self.own.extend((end - own.len()) as u32..end as u32);
    }

    pub(crate) fn upload(&self, device: &dyn Backend) -> Result<ConvInputs> {
        Ok(ConvInputs {
            sources: device.indices(&self.sources)?,
            positions: device.indices(&self.positions)?,
            own: device.indices(&self.own)?,
        })
    }
}
