//! Cuts the fallback's scores into tiles. A tile is a run of queries with all keys that any of them sees.

use std::ops::Range;

use anyhow::Result;
use kernels::AttentionParams;

use crate::queue::Queue;

/// A longer run of queries would compute more scores that the causal mask then hides.
const MAX_QUERIES: usize = 512;
/// A shorter one would leave tensor cores idle.
const MIN_QUERIES: usize = 64;
/// Within those bounds a tile has about this many scores, each of which takes up to 16 bytes of scratch.
const MAX_SCORES: usize = 1 << 25;
/// A tile's rows are padded to a multiple of this many keys, so that tensor cores can take them.
pub(crate) const KEY_ALIGNMENT: usize = 8;

/// The rows of some queries, and those of their keys.
type TileRows = (Range<usize>, Range<usize>);

pub(crate) fn for_each_tile(
    queue: &dyn Queue,
    params: AttentionParams,
    work: impl Fn(TileRows) -> Result<()>,
) -> Result<()> {
    let AttentionParams { sequences, keys, heads, window, .. } = params;
    let longest = params.ranges().map(|(_, keys)| keys.len()).max().unwrap_or(0);
    let reach = longest.min(window.unwrap_or(usize::MAX));
    let fitting = MAX_SCORES / (heads * (reach + MAX_QUERIES));
    let step = 1 << fitting.clamp(MIN_QUERIES, MAX_QUERIES).ilog2();
    if keys.is_some() {
        let tiles = by_sequence(params.ranges(), step, reach);
        return queue.for_each(tiles.len(), &|index| work(tiles[index].clone()));
    }
    let tokens = sequences.tokens();
    queue.for_each(tokens.div_ceil(step), &|index| {
        let first = index * step;
        work(across_sequences(sequences.starts(), first..tokens.min(first + step), reach))
    })
}

/// The tile ignores the bounds of sequences, which the softmax masks, so many short ones take no more launches than one
/// long one. A query sees at most `reach` keys.
fn across_sequences(starts: &[u32], queries: Range<usize>, reach: usize) -> TileRows {
    let sequence_start = starts[starts.partition_point(|&start| start as usize <= queries.start) - 1];
    let first_key = (queries.start + 1).saturating_sub(reach).max(sequence_start as usize);
    let keys = first_key - first_key % KEY_ALIGNMENT..queries.end;
    (queries, keys)
}

/// A sequence may bring many more keys than queries, so sequences share a tile only while it has few keys. No tile has a
/// row from a gap between key ranges: a probability of 0 would not hide a NaN there.
fn by_sequence(sequences: impl Iterator<Item = TileRows>, step: usize, reach: usize) -> Vec<TileRows> {
    let mut tiles: Vec<TileRows> = Vec::new();
    for (queries, keys) in sequences {
        let own_key = |query: usize| keys.end - (queries.end - query);
        for first in queries.clone().step_by(step) {
            let end = queries.end.min(first + step);
            let first_key = (own_key(first) + 1).saturating_sub(reach).max(keys.start);
            let key_end = own_key(end - 1) + 1;
            let has_room = |(earlier_queries, earlier_keys): &TileRows| {
                let is_small =
                    end - earlier_queries.start <= step && key_end - earlier_keys.start <= MAX_QUERIES;
                earlier_keys.end == keys.start && is_small
            };
            match tiles.last_mut() {
                Some(tile) if has_room(tile) => (tile.0.end, tile.1.end) = (end, key_end),
                _ => tiles.push((first..end, first_key..key_end)),
            }
        }
    }
    tiles
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_share_a_tile_only_if_their_keys_are_few_and_adjacent() {
        let long = [(0..150, 0..1150), (150..300, 1150..2300)];
        let short = [(300..305, 2300..2400), (305..312, 2400..2500), (312..315, 2501..2510)];
        let tiles = by_sequence(long.iter().cloned().chain(short), 512, 1150);
        assert_eq!(tiles[..2], long);
        assert_eq!(tiles[2..], [(300..312, 2300..2500), (312..315, 2501..2510)]);
    }

    #[test]
    fn a_tile_has_only_the_keys_in_its_queries_windows() {
        let tiles = by_sequence([(0..600, 0..2000), (600..610, 2000..2030)].into_iter(), 512, 100);
        assert_eq!(tiles, [(0..512, 1301..1912), (512..610, 1813..2030)]);
    }
}
