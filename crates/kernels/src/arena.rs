//! A caching allocator. It hands out pieces of a few large segments, so a step asks the system for nothing.
//!
//! Allocation is first fit, which keeps the touched part of a segment small and lets temporaries land on lines that are
//! still cached. A piece is reusable as soon as its last view is dropped. That is safe because a back end runs its work
//! in the order given.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;

use crate::tensor::{ALIGNMENT, Dtype, Memory, Tensor};

type SegmentAllocator = Box<dyn Fn(usize) -> Result<Rc<dyn Memory>>>;

pub struct Arena {
    segments: RefCell<Vec<Rc<Segment>>>,
    /// Makes a segment of at least the given size in bytes.
    allocate_segment: SegmentAllocator,
}

struct Segment {
    memory: Rc<dyn Memory>,
    /// Each free range's length, by offset. No two ranges touch.
    free: RefCell<BTreeMap<usize, usize>>,
    peak_bytes: Cell<usize>,
}

struct Piece {
    segment: Rc<Segment>,
    offset: usize,
    bytes: usize,
}

impl Arena {
    pub fn new(allocate_segment: impl Fn(usize) -> Result<Rc<dyn Memory>> + 'static) -> Self {
        Self { segments: RefCell::default(), allocate_segment: Box::new(allocate_segment) }
    }

    /// Adds a segment of at least `bytes`.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let memory = (self.allocate_segment)(bytes.next_multiple_of(ALIGNMENT))?;
        let free = RefCell::new(BTreeMap::from([(0, memory.bytes())]));
        self.segments.borrow_mut().push(Rc::new(Segment { memory, free, peak_bytes: Cell::new(0) }));
        Ok(())
    }

    /// Returns a tensor with unspecified contents. It adds a segment if none has room.
    pub fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        let bytes = (rows * cols * dtype.bytes()).max(1).next_multiple_of(ALIGNMENT);
        loop {
            if let Some(piece) = self.segments.borrow().iter().find_map(|segment| segment.take(bytes)) {
                return Ok(Tensor::new(Rc::new(piece), rows, cols, dtype));
            }
            self.reserve(bytes)?;
        }
    }

    pub(crate) fn bytes_in_use(&self) -> usize {
        let of_segment =
            |segment: &Rc<Segment>| segment.memory.bytes() - segment.free.borrow().values().sum::<usize>();
        self.segments.borrow().iter().map(of_segment).sum()
    }

    /// Returns the high-water mark in bytes, gaps included.
    pub fn peak_bytes(&self) -> usize {
        self.segments.borrow().iter().map(|segment| segment.peak_bytes.get()).sum()
    }
}

impl Segment {
    fn take(self: &Rc<Self>, bytes: usize) -> Option<Piece> {
        let mut free = self.free.borrow_mut();
        let (&offset, &room) = free.iter().find(|&(_, &room)| room >= bytes)?;
        free.remove(&offset);
        if room > bytes {
            free.insert(offset + bytes, room - bytes);
        }
        self.peak_bytes.set(self.peak_bytes.get().max(offset + bytes));
        Some(Piece { segment: Rc::clone(self), offset, bytes })
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        let mut free = self.segment.free.borrow_mut();
        let bytes = self.bytes + free.remove(&(self.offset + self.bytes)).unwrap_or(0);
        match free.range_mut(..self.offset).next_back() {
            Some((&before, room)) if before + *room == self.offset => *room += bytes,
            _ => _ = free.insert(self.offset, bytes),
        }
    }
}

// SAFETY: a piece lies inside its segment, at a multiple of the alignment, and keeps the segment alive.
#[expect(unsafe_code)]
unsafe impl Memory for Piece {
    fn address(&self) -> usize {
        self.segment.memory.address() + self.offset
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn on_host(&self) -> bool {
        self.segment.memory.on_host()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::HostMemory;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn live_pieces_never_overlap_and_freed_ones_merge(
            moves in prop::collection::vec((0..3000usize, any::<prop::sample::Index>(), any::<bool>()), 1..60),
        ) {
            const SEGMENT: usize = 1 << 20;
            let arena = Arena::new(|_| HostMemory::private(SEGMENT));
            let start = arena.allocate(1, 1, Dtype::F32).unwrap().address();
            let mut live: Vec<Tensor> = Vec::new();
            for (len, victim, free_one) in moves {
                let new = arena.allocate(1, len, Dtype::F32).unwrap();
                let end = |t: &Tensor| t.address() + 4 * t.len();
                prop_assert!(live.iter().all(|old| end(old) <= new.address() || end(&new) <= old.address()));
                live.push(new);
                if free_one {
                    live.swap_remove(victim.index(live.len()));
                }
            }
            live.clear();
            prop_assert_eq!(arena.allocate(1, SEGMENT / 4, Dtype::F32).unwrap().address(), start);
        }
    }
}
