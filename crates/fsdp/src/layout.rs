//! Where each parameter lies, and which rank holds which of its elements.

use std::cmp::Reverse;
use std::ops::Range;

use kernels::Storage;
use quant::moments;

/// Every shard, and every parameter that is not fused, starts at a multiple of this many elements. It is then aligned
/// in bf16 too.
const ALIGNED_ELEMENTS: usize = kernels::ALIGNMENT / 2;

/// A shard has a multiple of this many super-blocks, and so of the 16 bytes that a collective moves at once.
const SHARD_SUPER_BLOCKS: usize = 4;

/// One parameter. Its index in the list given to [`Layout::new`] names it everywhere else.
#[derive(Clone, Copy, Debug)]
pub struct ParamInfo {
    pub unit: usize,
    pub len: usize,
    pub trainable: bool,
    pub decays: bool,
    /// Whether it starts where the parameter before it ends, so that one GEMM can take both.
    pub is_fused: bool,
    /// A trainable parameter is not quantised.
    pub storage: Storage,
    /// Whether its optimizer states are. Their blocks count from its first element, and no shard cuts one.
    pub has_quantized_states: bool,
    pub table: Option<Table>,
    /// The number of experts whose matrices it stacks, if it does. All such parameters of a unit have as many.
    pub experts: Option<usize>,
}

impl ParamInfo {
    /// It starts, and is cut, only at multiples of this power of two.
    fn granularity(&self) -> usize {
        if self.has_quantized_states { moments::BLOCK } else { self.storage.granularity() }
    }
}

/// A matrix with a row for each token or position. It is a flat parameter of its own, whose shards are whole rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table {
    pub cols: usize,
    /// Whether the head multiplies by it. Otherwise it is only looked up, and the backward pass does not read it.
    pub is_head: bool,
}

impl Table {
    /// Returns the fewest rows after which a row is aligned again.
    pub(crate) fn aligned_rows(self) -> usize {
        ALIGNED_ELEMENTS >> self.cols.trailing_zeros().min(ALIGNED_ELEMENTS.ilog2())
    }
}

#[derive(Clone, Debug)]
pub struct Layout {
    /// The flat parameters, in the order of their units.
    pub(crate) flats: Vec<FlatParam>,
    pub(crate) parameters: usize,
    pub(crate) units: usize,
    /// The experts of each group, by unit. With one shard nothing is gathered, so there are no groups.
    pub(crate) expert_groups: Vec<Vec<Range<usize>>>,
    pub shards: usize,
    /// Whether the last unit uses the first one's parameters too, apart from tables that are only looked up.
    is_tied: bool,
}

/// A table, or the parameters of a unit or of a group of its experts end to end: the trainable ones, or the frozen ones
/// of one storage format. Ranges count elements.
#[derive(Clone, Debug)]
pub(crate) struct FlatParam {
    pub(crate) unit: usize,
    /// The index of its group among the unit's `expert_groups`.
    pub(crate) group: Option<usize>,
    pub(crate) trainable: bool,
    pub(crate) storage: Storage,
    pub(crate) table: Option<Table>,
    pub(crate) slots: Vec<Slot>,
    pub(crate) shard_len: usize,
}

/// Where one parameter, or a group's part of one, lies in its flat parameter.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    pub(crate) parameter: usize,
    /// The index of its first element within the parameter.
    first: usize,
    pub(crate) range: Range<usize>,
    update: Update,
}

/// How the optimizer treats an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Update {
    pub(crate) decays: bool,
    pub(crate) has_quantized_states: bool,
}

impl Update {
    fn of(&ParamInfo { decays, has_quantized_states, .. }: &ParamInfo) -> Self {
        Self { decays, has_quantized_states }
    }
}

/// The elements of one parameter that one rank holds.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    pub(crate) parameter: usize,
    /// The index of the first of them within the parameter.
    pub(crate) first: usize,
    pub(crate) in_shard: Range<usize>,
    pub(crate) update: Update,
}

/// What a slot is to hold: a parameter, or the part of one that a group of experts has.
struct Member {
    parameter: usize,
    group: Option<usize>,
    elements: Range<usize>,
}

/// Splits a unit's experts evenly into groups of about `group_len` elements at most. There are two or more, so that one
/// is gathered while another computes.
fn expert_groups(params: &[ParamInfo], unit: usize, group_len: usize) -> Vec<Range<usize>> {
    let stacked = params.iter().filter(|param| param.unit == unit && param.experts.is_some());
    let Some(experts) = stacked.clone().find_map(|param| param.experts) else { return Vec::new() };
    let expert_len: usize = stacked.map(|param| param.len / experts).sum();
    let groups = experts.div_ceil((group_len / expert_len).max(1)).max(2).min(experts);
    (0..groups).map(|group| group * experts / groups..(group + 1) * experts / groups).collect()
}

impl Layout {
    /// A group of experts has at most `group_len` elements, unless it is one expert.
    pub fn new(params: &[ParamInfo], units: usize, shards: usize, group_len: usize) -> Self {
        let groups_of = |unit| if shards > 1 { expert_groups(params, unit, group_len) } else { Vec::new() };
        let expert_groups: Vec<_> = (0..units).map(groups_of).collect();
        let mut members = Vec::new();
        for (parameter, &ParamInfo { unit, len, experts, .. }) in params.iter().enumerate() {
            let Some(expert_len) = experts.filter(|_| shards > 1).map(|experts| len / experts) else {
                members.push(Member { parameter, group: None, elements: 0..len });
                continue;
            };
            members.extend(expert_groups[unit].iter().enumerate().map(|(group, experts)| Member {
                parameter,
                group: Some(group),
                elements: experts.start * expert_len..experts.end * expert_len,
            }));
        }
        let flat_key = |&Member { parameter, group, .. }: &Member| {
            let ParamInfo { unit, trainable, storage, table, .. } = params[parameter];
            (unit, group, trainable, storage, table.map(|_| parameter))
        };
        // The parameters that are updated alike lie together, so that the optimizer sees few segments.
        members.sort_by_key(|member| (flat_key(member), Reverse(Update::of(&params[member.parameter]))));
        let by_flat = members.chunk_by(|a, b| flat_key(a) == flat_key(b));
        let flats = by_flat.map(|members| FlatParam::new(params, members, shards)).collect();
        let is_tied =
            params.iter().any(|param| param.unit == 0 && param.table.is_some_and(|table| table.is_head));
        Self { flats, parameters: params.len(), units, expert_groups, shards, is_tied }
    }

    /// Returns the indices of a unit's flat parameters that are `wanted`: those of one `group`, or those of none.
    pub(crate) fn flats_of(
        &self,
        unit: usize,
        group: Option<usize>,
        wanted: impl Fn(&FlatParam) -> bool,
    ) -> Vec<usize> {
        let first = self.flats.partition_point(|flat| (flat.unit, flat.group) < (unit, group));
        let end = self.flats.partition_point(|flat| (flat.unit, flat.group) <= (unit, group));
        (first..end).filter(|&index| wanted(&self.flats[index])).collect()
    }

    /// Whether the last unit uses this flat parameter of the first.
    pub(crate) fn is_shared_with_head(&self, flat: &FlatParam) -> bool {
        self.is_tied && flat.unit == 0 && flat.is_read_in_backward()
    }
}

impl FlatParam {
    fn new(params: &[ParamInfo], members: &[Member], shards: usize) -> Self {
        let mut slots = Vec::new();
        let mut end = 0_usize;
        for &Member { parameter, ref elements, .. } in members {
            let param = &params[parameter];
            let alignment = if param.is_fused { 1 } else { ALIGNED_ELEMENTS };
            let start = end.next_multiple_of(param.granularity().max(alignment));
            end = start + elements.len();
            slots.push(Slot {
                parameter,
                first: elements.start,
                range: start..end,
                update: Update::of(param),
            });
        }
        let ParamInfo { unit, trainable, storage, table, .. } = params[members[0].parameter];
        let alignment = table.map_or(ALIGNED_ELEMENTS, |table| table.aligned_rows() * table.cols);
        let granularities = members.iter().map(|member| params[member.parameter].granularity());
        let granularity = granularities.fold(SHARD_SUPER_BLOCKS * storage.granularity(), usize::max);
        // This is their least common multiple, since the granularity is a power of two.
        let alignment = alignment << granularity.ilog2().saturating_sub(alignment.trailing_zeros());
        let shard_len = end.div_ceil(shards).next_multiple_of(alignment);
        Self { unit, group: members[0].group, trainable, storage, table, slots, shard_len }
    }

    pub(crate) fn is_read_in_backward(&self) -> bool {
        self.table.is_none_or(|table| table.is_head)
    }

    pub(crate) fn slices(&self, shard: usize) -> impl Iterator<Item = Slice> + '_ {
        let held = shard * self.shard_len..(shard + 1) * self.shard_len;
        self.slots.iter().filter_map(move |Slot { parameter, first, range, update }| {
            let start = range.start.max(held.start);
            let end = range.end.min(held.end);
            (start < end).then(|| Slice {
                parameter: *parameter,
                first: first + start - range.start,
                in_shard: start - held.start..end - held.start,
                update: *update,
            })
        })
    }

    /// Returns the shard's longest ranges that hold no padding, each of one update. Padding is never
    /// initialised, so nothing may read it.
    pub(crate) fn segments(&self, shard: usize) -> Vec<(Range<usize>, Update)> {
        let mut segments: Vec<(Range<usize>, Update)> = Vec::new();
        for Slice { in_shard, update, .. } in self.slices(shard) {
            match segments.last_mut() {
                Some((last, same)) if last.end == in_shard.start && *same == update => {
                    last.end = in_shard.end
                }
                _ => segments.push((in_shard, update)),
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
            params in prop::collection::vec((0..3usize, 1..700usize, any::<bool>(), any::<bool>(), any::<bool>(), prop::option::weighted(0.2, 1..70usize), any::<bool>(), 0..8usize), 1..12),
            shards in 1..10usize,
            (experts, group_len) in (1..9usize, 1..4000usize),
        ) {
            let params: Vec<_> = params.into_iter().map(|(unit, rows, trainable, decays, is_fused, cols, is_stacked, scheme)| {
                let table = cols.map(|cols| Table { cols, is_head: false });
                let experts = (is_stacked && table.is_none()).then_some(experts);
                let format = quant::Scheme::ALL.get(scheme).filter(|_| !trainable && table.is_none());
                let storage = format.map(|scheme| scheme.format(64)).map_or(Storage::Dense, Storage::Quantized);
                let has_quantized_states = trainable && scheme < 4;
                let param = ParamInfo { unit, len: 0, trainable, decays, is_fused, storage, has_quantized_states, table, experts };
                let of_experts = experts.map(|experts| experts * rows.next_multiple_of(param.granularity()));
                ParamInfo { len: of_experts.unwrap_or(rows * cols.unwrap_or(1)), ..param }
            }).collect();
            let mut covered = vec![0; params.len()];
            let layout = Layout::new(&params, 3, shards, group_len);
            for flat in &layout.flats {
                let is_several = flat.group.is_some_and(|group| layout.expert_groups[flat.unit][group].len() > 1);
                prop_assert!(!is_several || flat.slots.iter().map(|slot| slot.range.len()).sum::<usize>() <= group_len);
                prop_assert!(flat.table.is_none_or(|table| flat.slots.len() == 1 && flat.shard_len % table.cols == 0));
                for shard in 0..shards {
                    let segments = flat.segments(shard);
                    for slice in flat.slices(shard) {
                        prop_assert_eq!(slice.first, covered[slice.parameter]);
                        prop_assert!(params[slice.parameter].is_fused || slice.in_shard.start % ALIGNED_ELEMENTS == 0);
                        let segment = segments.iter().find(|(segment, _)| segment.contains(&slice.in_shard.start));
                        prop_assert_eq!(segment.map(|segment| segment.1), Some(Update::of(&params[slice.parameter])));
                        let granularity = params[slice.parameter].granularity();
                        prop_assert!(slice.first % granularity == 0 && slice.in_shard.start % granularity == 0);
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
