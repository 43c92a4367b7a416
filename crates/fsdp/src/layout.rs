//! Where each parameter lies, and which rank holds which of its elements.

use std::ops::Range;

/// Every parameter and every shard starts at a multiple of this many elements, so that it is aligned in bf16 too.
const ALIGNED_ELEMENTS: usize = kernels::ALIGNMENT / 2;

/// One parameter. Its index in the list given to [`Layout::new`] names it everywhere else.
#[derive(Clone, Copy, Debug)]
pub struct ParamInfo {
    pub unit: usize,
    pub len: usize,
    pub trainable: bool,
    pub decays: bool,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub(crate) flats: Vec<FlatParam>,
    pub(crate) parameters: usize,
    pub(crate) units: usize,
    pub shards: usize,
    /// Whether the last unit also uses the first one's parameters.
    pub(crate) tied: bool,
}

/// A unit's trainable parameters, or its frozen ones.
#[derive(Clone, Debug)]
pub(crate) struct FlatParam {
    pub(crate) unit: usize,
    pub(crate) trainable: bool,
    pub(crate) slots: Vec<Slot>,
    pub(crate) shard_len: usize,
}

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
    /// The first of them, counted within the parameter.
    pub(crate) first: usize,
    pub(crate) in_shard: Range<usize>,
    pub(crate) decays: bool,
}

impl Layout {
    pub fn new(specs: &[ParamInfo], units: usize, tied: bool, shards: usize) -> Self {
        let mut order: Vec<usize> = (0..specs.len()).collect();
        // Those that decay lie together, so that the optimizer sees few runs.
        order.sort_by_key(|&i| (specs[i].unit, specs[i].trainable, !specs[i].decays));
        let same_flat = |&a: &usize, &b: &usize| {
            (specs[a].unit, specs[a].trainable) == (specs[b].unit, specs[b].trainable)
        };
        let flat = |members: &[usize]| {
            let mut end = 0_usize;
            let slot = |&parameter: &usize| {
                let (ParamInfo { len, decays, .. }, start) =
                    (specs[parameter], end.next_multiple_of(ALIGNED_ELEMENTS));
                end = start + len;
                Slot { parameter, range: start..end, decays }
            };
            let (slots, ParamInfo { unit, trainable, .. }) =
                (members.iter().map(slot).collect(), specs[members[0]]);
            FlatParam {
                unit,
                trainable,
                slots,
                shard_len: end.div_ceil(shards).next_multiple_of(ALIGNED_ELEMENTS),
            }
        };
        Self {
            flats: order.chunk_by(same_flat).map(flat).collect(),
            parameters: specs.len(),
            units,
            shards,
            tied,
        }
    }

    /// Elements that each rank holds, padding included, of the trainable or the frozen parameters.
    pub fn shard_len(&self, trainable: bool) -> usize {
        self.flats.iter().filter(|flat| flat.trainable == trainable).map(|flat| flat.shard_len).sum()
    }

    /// Elements of one unit's trainable or frozen parameters, once gathered.
    pub fn unit_len(&self, unit: usize, trainable: bool) -> usize {
        let flat = self.flats.iter().find(|flat| (flat.unit, flat.trainable) == (unit, trainable));
        flat.map_or(0, |flat| flat.shard_len * self.shards)
    }
}

impl FlatParam {
    pub(crate) fn slices(&self, shard: usize) -> impl Iterator<Item = Slice> + '_ {
        let (start, end) = (shard * self.shard_len, (shard + 1) * self.shard_len);
        self.slots.iter().filter_map(move |Slot { parameter, range, decays }| {
            let (from, to) = (range.start.max(start), range.end.min(end));
            (from < to).then(|| Slice {
                parameter: *parameter,
                first: from - range.start,
                in_shard: from - start..to - start,
                decays: *decays,
            })
        })
    }

    /// The shard's longest ranges that hold no padding, each with whether it decays. Padding is never
    /// initialised, so nothing may read it.
    pub(crate) fn runs(&self, shard: usize) -> Vec<(Range<usize>, bool)> {
        let mut runs: Vec<(Range<usize>, bool)> = Vec::new();
        for Slice { in_shard, decays, .. } in self.slices(shard) {
            match runs.last_mut() {
                Some((run, same)) if run.end == in_shard.start && *same == decays => run.end = in_shard.end,
                _ => runs.push((in_shard, decays)),
            }
        }
        runs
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
            specs in prop::collection::vec((0..3usize, 1..700usize, any::<bool>(), any::<bool>()), 1..12),
            shards in 1..10usize,
        ) {
            let specs: Vec<_> = specs.into_iter().map(|(unit, len, trainable, decays)| ParamInfo { unit, len, trainable, decays }).collect();
            let mut covered = vec![0; specs.len()];
            for flat in &Layout::new(&specs, 3, false, shards).flats {
                for shard in 0..shards {
                    let runs = flat.runs(shard);
                    for slice in flat.slices(shard) {
                        prop_assert_eq!(slice.first, covered[slice.parameter]);
                        prop_assert_eq!(slice.in_shard.start % ALIGNED_ELEMENTS, 0);
                        let run = runs.iter().find(|(run, _)| run.contains(&slice.in_shard.start));
                        prop_assert_eq!(run.map(|run| run.1), Some(specs[slice.parameter].decays));
                        covered[slice.parameter] += slice.in_shard.len();
                    }
                    let held: usize = flat.slices(shard).map(|slice| slice.in_shard.len()).sum();
                    prop_assert_eq!(runs.iter().map(|(run, _)| run.len()).sum::<usize>(), held);
                }
            }
            prop_assert_eq!(covered, specs.iter().map(|spec| spec.len).collect::<Vec<_>>());
        }
    }
}
