//! What the mixers need of a micro-batch whose tree of prefixes forks. All layers share these tables.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, KeyRanges, RowGroups, Sequences, StateSlots};

use super::RowIndices;
use super::conv_inputs::{ConvInputs, ConvRows};
use super::memo::Memo;
use super::prefix_tree::{Segment, path_rows};

/// Attention holds at most this many copies of keys for each token of the micro-batch.
const MAX_COPIES_PER_TOKEN: usize = 4;

pub(crate) struct Forks {
    /// The segments that have no parent. They come first.
    pub(crate) roots: Sequences,
    /// The other segments, in as many runs as the limit on copies makes.
    pub(crate) branches: Vec<Branches>,
    /// No run copies more keys than this.
    pub(crate) copied_rows: usize,
    pub(super) segments: Vec<Segment>,
    /// Few models need these two, so the first layer that does makes them.
    state_slots: OnceCell<StateSlots>,
    /// The key is a convolution's width.
    conv_tables: Memo<usize, ConvTables>,
}

/// In front of each segment lie copies of the last `width - 1` rows on the path to it.
pub(crate) struct ConvTables {
    pub(crate) inputs: ConvInputs,
    /// The tokens, by their place among the inputs.
    pub(crate) own: RowGroups,
    /// The copies, by the token that they are of.
    pub(crate) copies: RowGroups,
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
            segments: segments.to_vec(),
            state_slots: OnceCell::new(),
            conv_tables: Memo::new(),
        })
    }

    pub(crate) fn state_slots(&self, device: &dyn Backend) -> Result<&StateSlots> {
        if let Some(slots) = self.state_slots.get() {
            return Ok(slots);
        }
        let parents = Vec::from_iter(self.segments.iter().map(|segment| segment.parent));
        let slots = StateSlots::of_tree(device, &parents)?;
        Ok(self.state_slots.get_or_init(|| slots))
    }

    pub(crate) fn conv_tables(&self, device: &dyn Backend, width: usize) -> Result<Rc<ConvTables>> {
        self.conv_tables.get_or_make(width, || ConvTables::new(device, &self.segments, width))
    }
}

impl ConvTables {
    fn new(device: &dyn Backend, segments: &[Segment], width: usize) -> Result<Self> {
        const NOT_A_COPY: u32 = u32::MAX;
        let mut rows = ConvRows::default();
        for segment in segments {
            let ancestors = std::iter::successors(segment.parent, |&index| segments[index].parent);
            let backwards = ancestors.flat_map(|index| segments[index].rows.clone().rev());
            let earlier = Vec::from_iter(backwards.take(width - 1));
            rows.push(earlier.into_iter().rev(), segment.rows.clone());
        }
        let mut copies = rows.sources.clone();
        rows.own.iter().for_each(|&row| copies[row as usize] = NOT_A_COPY);
        Ok(Self {
            inputs: rows.upload(device)?,
            own: RowGroups::new(device, &rows.own, None)?,
            copies: RowGroups::new(device, &copies, Some(NOT_A_COPY))?,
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

/// Counts the tokens from a segment's root to its end.
fn path_len(segment: &Segment) -> usize {
    segment.positions().end
}
