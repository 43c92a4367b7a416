//! What the mixers need of a micro-batch whose tree of prefixes forks. All layers share these tables.

use std::ops::Range;

use anyhow::Result;
use kernels::{Backend, KeyRanges, Sequences};

use crate::batch::RowIndices;
use crate::prefix_tree::{Segment, path_rows};

/// Attention holds at most this many copies of keys for each token of the micro-batch.
const MAX_COPIES_PER_TOKEN: usize = 4;

pub(crate) struct Forks {
    /// The segments that have no parent. They come first.
    pub(crate) roots: Sequences,
    /// The other segments, in as many runs as the limit on copies makes.
    pub(crate) branches: Vec<Branches>,
    /// No run copies more keys than this.
    pub(crate) copied_rows: usize,
}

/// Consecutive segments that have parents, and that attend in one call.
pub(crate) struct Branches {
    pub(crate) rows: Range<usize>,
    pub(crate) sequences: Sequences,
    /// The rows on each segment's path from its root, one path after another.
    pub(crate) paths: RowIndices,
    /// Where each segment's path lies among those.
    pub(crate) keys: KeyRanges,
}

impl Forks {
    pub(crate) fn new(device: &dyn Backend, segments: &[Segment]) -> Result<Self> {
        let roots = segments.partition_point(|segment| segment.parent.is_none());
        let limit = MAX_COPIES_PER_TOKEN * segments[segments.len() - 1].rows.end;
        let mut branches = Vec::new();
        let (mut first, mut copies) = (roots, 0);
        for (index, segment) in segments.iter().enumerate().skip(roots) {
            if copies + path_len(segment) > limit {
                branches.push(Branches::new(device, segments, first..index)?);
                (first, copies) = (index, 0);
            }
            copies += path_len(segment);
        }
        branches.push(Branches::new(device, segments, first..segments.len())?);
        Ok(Self {
            roots: Sequences::new(device, segments[..roots].iter().map(|segment| segment.rows.len()))?,
            branches,
            copied_rows: limit.min(segments[roots..].iter().map(path_len).sum()),
        })
    }
}

impl Branches {
    fn new(device: &dyn Backend, segments: &[Segment], chosen: Range<usize>) -> Result<Self> {
        let paths = chosen.clone().flat_map(|index| path_rows(segments, index)).map(|row| row as u32);
        let own = &segments[chosen];
        Ok(Self {
            rows: own[0].rows.start..own[own.len() - 1].rows.end,
            sequences: Sequences::new(device, own.iter().map(|segment| segment.rows.len()))?,
            paths: RowIndices::new(device, &Vec::from_iter(paths), None)?,
            keys: KeyRanges::packed(device, own.iter().map(path_len))?,
        })
    }
}

fn path_len(segment: &Segment) -> usize {
    segment.position + segment.rows.len()
}
