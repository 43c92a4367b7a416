//! Where each parameter lies, and which rank holds which of its elements.

use std::ops::Range;

use kernels::Storage;

/// Every shard, and every parameter that is not fused, starts at a multiple of this many elements. It is then aligned
/// in bf16 too.
const ALIGNED_ELEMENTS: usize = kernels::ALIGNMENT / 2;

/// One parameter. Its index in the list given to [`Layout::new`] names it everywhere else.
#[derive(Clone, Copy, Debug)]
pub struct ParamInfo {
    pub unit: usize,
    pub len: usize,
    pub trainable: bool,
    pub decays: bool,
    /// Whether it starts where the parameter before it ends, so that one GEMM can take both.
    pub is_fused: bool,
    /// A trainable parameter is dense.
    pub storage: Storage,
}

#[derive(Clone, Debug)]
pub struct Layout {
    /// The flat parameters, in the order of their units.
    pub(crate) flats: Vec<FlatParam>,
    pub(crate) parameters: usize,
    pub(crate) units: usize,
    pub shards: usize,
    pub(crate) first_unit: FirstUnit,
}

/// What uses the first unit's weights after its own forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstUnit {
    /// Nothing does: the backward pass of a plain lookup only writes gradients.
    Lookup,
    /// Its backward pass does, as in any other unit.
    ReadInBackward,
    /// The last unit uses them too.
    Tied,
}

/// A unit's trainable parameters, or its frozen ones of one storage format, end to end. Ranges count elements.
#[derive(Clone, Debug)]
pub(crate) struct FlatParam {
    pub(crate) unit: usize,
    pub(crate) trainable: bool,
    pub(crate) storage: Storage,
    pub(crate) slots: Vec<Slot>,
    pub(crate) shard_len: usize,
}

/// Where one parameter lies in its flat parameter.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    pub(crate) parameter: usize,
    pub(crate) range: Range<usize>,
    decays: bool,
}

/// The elements of one parameter that one rank holds.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    pub(crate) parameter: usize,
    /// The index of the first of them within the parameter.
    pub(crate) first: usize,
    pub(crate) in_shard: Range<usize>,
    pub(crate) decays: bool,
}

impl Layout {
    pub fn new(params: &[ParamInfo], units: usize, first_unit: FirstUnit, shards: usize) -> Self {
        let flat_key = |index: usize| (params[index].unit, params[index].trainable, params[index].storage);
        let mut order: Vec<usize> = (0..params.len()).collect();
        // The parameters that decay lie together, so that the optimizer sees few segments.
        order.sort_by_key(|&index| (flat_key(index), !params[index].decays));
        let groups = order.chunk_by(|&a, &b| flat_key(a) == flat_key(b));
        let flats = groups.map(|members| FlatParam::new(params, members, shards)).collect();
        Self { flats, parameters: params.len(), units, shards, first_unit }
    }
}

impl FlatParam {
    /// `members` are indices into `params`.
    fn new(params: &[ParamInfo], members: &[usize], shards: usize) -> Self {
        let mut slots = Vec::new();
        let mut end = 0_usize;
        for &parameter in members {
            let ParamInfo { len, decays, is_fused, .. } = params[parameter];
            let start = if is_fused { end } else { end.next_multiple_of(ALIGNED_ELEMENTS) };
            end = start + len;
            slots.push(Slot { parameter, range: start..end, decays });
        }
        let ParamInfo { unit, trainable, storage, .. } = params[members[0]];
        let shard_len = end.div_ceil(shards).next_multiple_of(ALIGNED_ELEMENTS);
        Self { unit, trainable, storage, slots, shard_len }
    }

    pub(crate) fn slices(&self, shard: usize) -> impl Iterator<Item = Slice> + '_ {
        let held = shard * self.shard_len..(shard + 1) * self.shard_len;
        self.slots.iter().filter_map(move |Slot { parameter, range, decays }| {
            let start = range.start.max(held.start);
            let end = range.end.min(held.end);
            (start < end).then(|| Slice {
                parameter: *parameter,
                first: start - range.start,
                in_shard: start - held.start..end - held.start,
                decays: *decays,
            })
        })
    }

    /// Returns the shard's longest ranges that hold no padding, each with whether it decays. Padding is never
    /// initialised, so nothing may read it.
    pub(crate) fn segments(&self, shard: usize) -> Vec<(Range<usize>, bool)> {
        let mut segments: Vec<(Range<usize>, bool)> = Vec::new();
        for Slice { in_shard, decays, .. } in self.slices(shard) {
            match segments.last_mut() {
                Some((last, same)) if last.end == in_shard.start && *same == decays => {
                    last.end = in_shard.end
                }
                _ => segments.push((in_shard, decays)),
            }
        }
        segments
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_shards_hold_every_element_once(
            params in prop::collection::vec((0..3usize, 1..700usize, any::<bool>(), any::<bool>(), any::<bool>()), 1..12),
            shards in 1..10usize,
        ) {
            let params: Vec<_> = params.into_iter().map(|(unit, len, trainable, decays, is_fused)| ParamInfo { unit, len, trainable, decays, is_fused, storage: Storage::Dense }).collect();
            let mut covered = vec![0; params.len()];
            for flat in &Layout::new(&params, 3, FirstUnit::Lookup, shards).flats {
                for shard in 0..shards {
                    let segments = flat.segments(shard);
                    for slice in flat.slices(shard) {
                        prop_assert_eq!(slice.first, covered[slice.parameter]);
                        prop_assert!(params[slice.parameter].is_fused || slice.in_shard.start % ALIGNED_ELEMENTS == 0);
                        let segment = segments.iter().find(|(segment, _)| segment.contains(&slice.in_shard.start));
                        prop_assert_eq!(segment.map(|segment| segment.1), Some(params[slice.parameter].decays));
                        covered[slice.parameter] += slice.in_shard.len();
                    }
                    let held: usize = flat.slices(shard).map(|slice| slice.in_shard.len()).sum();
                    prop_assert_eq!(segments.iter().map(|(segment, _)| segment.len()).sum::<usize>(), held);
                }
            }
            prop_assert_eq!(covered, params.iter().map(|param| param.len).collect::<Vec<_>>());
        }
    }
}
