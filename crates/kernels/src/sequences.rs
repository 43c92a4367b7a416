//! Where a micro-batch's sequences lie, and the keys that they attend to.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use crate::{Backend, Tensor};

/// The bounds of sequences that lie end to end with no padding: FlashAttention's `cu_seqlens`.
pub struct Sequences {
    starts: Vec<u32>,
    on_device: Tensor,
    derived: RefCell<HashMap<Vec<usize>, Tensor>>,
}

impl Sequences {
    /// Every length must be positive.
    pub fn new(device: &dyn Backend, lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut starts = vec![0];
        for length in lengths {
            assert!(length > 0, "a sequence is empty");
            starts.push(starts[starts.len() - 1] + length as u32);
        }
        Ok(Self { on_device: device.indices(&starts)?, starts, derived: RefCell::default() })
    }

    /// Returns each sequence's first token, and then the token count.
    pub fn starts(&self) -> &[u32] {
        &self.starts
    }

    /// Returns [`Self::starts`] as U32 [1, sequences + 1].
    pub fn starts_on_device(&self) -> &Tensor {
        &self.on_device
    }

    /// Returns a table that a back end derives from these bounds. All layers share the one for each `key`.
    pub fn derived(&self, key: &[usize], make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        if let Some(table) = self.derived.borrow().get(key) {
            return Ok(table.clone());
        }
        let table = make()?;
        self.derived.borrow_mut().insert(key.to_vec(), table.clone());
        Ok(table)
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.starts.windows(2).map(|pair| pair[0] as usize..pair[1] as usize)
    }

    /// Returns the tokens of some consecutive sequences.
    pub fn rows(&self, sequences: Range<usize>) -> Range<usize> {
        self.starts[sequences.start] as usize..self.starts[sequences.end] as usize
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn tokens(&self) -> usize {
        self.starts[self.count()] as usize
    }
}

/// For each sequence, the rows that hold its keys and values. They ascend and do not overlap, but may leave gaps, as
/// the texts in a KV cache do.
pub struct KeyRanges {
    ranges: Vec<Range<usize>>,
    on_device: Tensor,
}

impl KeyRanges {
    pub fn new(device: &dyn Backend, ranges: Vec<Range<usize>>) -> Result<Self> {
        assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start), "key ranges overlap: {ranges:?}");
        let bounds = ranges.iter().flat_map(|range| [range.start as u32, range.end as u32]);
        let on_device = device.indices(&Vec::from_iter(bounds))?.reshape(ranges.len(), 2);
        Ok(Self { ranges, on_device })
    }

    /// Lays ranges of these lengths end to end.
    pub fn packed(device: &dyn Backend, lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut end = 0;
        let next = |length: usize| {
            end += length;
            end - length..end
        };
        Self::new(device, lengths.into_iter().map(next).collect())
    }

    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }

    /// Returns each range's start and end, as U32 [sequences, 2].
    pub fn on_device(&self) -> &Tensor {
        &self.on_device
    }
}
