//! Fits any micro-batch to four shapes, since cuDNN takes a second or two to compile each.
//!
//! A shape has slots of one length. The shapes with many slots have short ones, and the shape with one slot takes the
//! longest sequence. A micro-batch has its longest sequences first, so a few calls cover it.
//!
//! Key ranges need a graph with another mask, and so have four shapes of their own. There a sequence takes a slot that
//! is as long as its keys.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::{Result, ensure};
use kernels::AttentionParams;

use super::AttentionShape;

/// A slot's length is a multiple of this.
const TILE: usize = 128;
/// cuDNN starts a block for every tile of every slot, if only to end it. That bounds slots · length.
const MAX_POSITIONS: usize = 1 << 16;
/// Where scratch is padded, it has a row for each of these positions too.
pub(crate) const MAX_PADDED_POSITIONS: usize = 1 << 14;

/// What a run's micro-batches will be like. It decides the shapes, and never a result.
#[derive(Clone, Copy, Debug)]
pub struct ExpectedSequences {
    /// The sequences in an average micro-batch.
    pub count: usize,
    /// The tokens of the longest sequence of the run.
    pub longest: usize,
}

pub(crate) struct Shapes {
    shapes: [AttentionShape; 4],
    slots_may_be_empty: bool,
}

impl AttentionShape {
    /// This is the rule of cuDNN's front end. The kernels of sm_8x and sm_12x, and heads that 16 does not divide, go
    /// wrong with a packed log-sum-exp, though cuDNN plans them without complaint.
    pub fn needs_padding(capability: usize, head_dim: usize) -> bool {
        !(90..120).contains(&capability) || !head_dim.is_multiple_of(16)
    }
}

impl Shapes {
    /// With nothing `expected`, the shapes suit this micro-batch. It fails on the limits that cuDNN's front end
    /// enforces and its planner may not.
    pub(crate) fn new(
        params: AttentionParams,
        expected: Option<ExpectedSequences>,
        capability: usize,
        version: usize,
    ) -> Result<Self> {
        let AttentionParams { sequences, keys, heads, kv_heads, head_dim, scale, softcap, window, dropout } =
            params;
        let max_head_dim = if capability / 10 == 9 { 256 } else { 128 };
        ensure!(
            head_dim.is_multiple_of(8) && head_dim <= max_head_dim,
            "it takes no heads of size {head_dim}"
        );
        ensure!(softcap.is_none(), "our graphs for it have no soft cap");
        let packs_rows = (90..120).contains(&capability) || version >= 91801;
        ensure!(packs_rows, "packed rows on sm_{capability} need cuDNN 9.18.1 or later");
        // NVIDIA lists faults with empty slots before these versions.
        let slots_may_be_empty = version >= if capability >= 120 { 92600 } else { 92500 };

        let padded = AttentionShape::needs_padding(capability, head_dim);
        let max_positions = if padded { MAX_PADDED_POSITIONS } else { MAX_POSITIONS };
        let count = expected.map_or(sequences.count(), |expected| expected.count);
        let most_keys = params.ranges().map(|(_, keys)| keys.len()).max().unwrap_or(0);
        let bottom_right = keys.is_some();
        let longest = match expected {
            Some(expected) => expected.longest.max(most_keys),
            // A KV cache grows from call to call.
            None if bottom_right => most_keys.next_power_of_two(),
            None => most_keys,
        };
        let slots = if slots_may_be_empty {
            [2 * count, count, count / 4, 1]
        } else {
            [count, count / 2, count / 8, 1]
        };
        let shapes = slots.map(|slots| {
            let slots = slots.clamp(1, max_positions / TILE);
            let room = if slots == 1 { usize::MAX } else { max_positions / slots / TILE * TILE };
            let length = longest.next_multiple_of(TILE).min(room);
            let window = window.filter(|&window| window < length);
            let dropout = dropout.map(|dropout| dropout.rate);
            AttentionShape {
                slots,
                length,
                heads,
                kv_heads,
                head_dim,
                scale,
                bottom_right,
                window,
                dropout,
                padded,
            }
        });
        Ok(Self { shapes, slots_may_be_empty })
    }

    /// Takes each sequence's keys, and returns the sequences and the shape of each call. No call spans a gap between
    /// keys: cuDNN does not promise that a NaN there stays out of the result.
    pub(crate) fn calls(&self, keys: &[Range<usize>]) -> Vec<(Range<usize>, AttentionShape)> {
        let (mut calls, mut first) = (Vec::new(), 0);
        for adjacent in keys.chunk_by(|earlier, later| earlier.end == later.start) {
            let lengths = Vec::from_iter(adjacent.iter().map(Range::len));
            for (sequences, shape) in self.cover(&lengths) {
                calls.push((first + sequences.start..first + sequences.end, shape));
            }
            first += adjacent.len();
        }
        calls
    }

    /// Where no slot may be empty, the last call may reach back to sequences that are done, and compute them again.
    fn cover(&self, lengths: &[usize]) -> Vec<(Range<usize>, AttentionShape)> {
        let (mut calls, mut done) = (Vec::new(), 0);
        while done < lengths.len() {
            let call = |shape: AttentionShape| {
                let fits = |length: &usize| *length <= shape.length;
                let end =
                    done + lengths[done..].iter().take(shape.slots).take_while(|length| fits(length)).count();
                let first = if self.slots_may_be_empty { done } else { end.checked_sub(shape.slots)? };
                lengths[first..done].iter().all(fits).then_some((first..end, shape))
            };
            let possible = self.shapes.into_iter().filter_map(call);
            let best = possible.min_by_key(|(sequences, shape)| (Reverse(sequences.end), shape.slots));
            calls.push(best.expect("the shape of one slot takes any sequence"));
            done = calls[calls.len() - 1].0.end;
        }
        calls
    }
}

#[cfg(test)]
mod tests {
    use kernels::{Dry, KeyRanges, Sequences, fold_in};

    use super::*;

    fn params<'a>(sequences: &'a Sequences, keys: Option<&'a KeyRanges>) -> AttentionParams<'a> {
        let (heads, kv_heads, head_dim) = (4, 2, 64);
        AttentionParams {
            sequences,
            keys,
            heads,
            kv_heads,
            head_dim,
            scale: 1.0,
            softcap: None,
            window: None,
            dropout: None,
        }
    }

    fn calls(
        lengths: &[usize],
        expected: ExpectedSequences,
        capability: usize,
        version: usize,
    ) -> Vec<(Range<usize>, AttentionShape)> {
        let sequences = &Sequences::new(&Dry::default(), lengths.iter().copied()).unwrap();
        let shapes = Shapes::new(params(sequences, None), Some(expected), capability, version).unwrap();
        shapes.calls(&Vec::from_iter(sequences.ranges()))
    }

    fn calls_with_keys(
        queries: usize,
        keys: &[Range<usize>],
        expected: Option<ExpectedSequences>,
    ) -> Vec<(Range<usize>, AttentionShape)> {
        let sequences = &Sequences::new(&Dry::default(), vec![queries; keys.len()]).unwrap();
        let ranges = &KeyRanges::new(&Dry::default(), keys.to_vec()).unwrap();
        Shapes::new(params(sequences, Some(ranges)), expected, 90, 92800).unwrap().calls(keys)
    }

    #[test]
    fn branches_take_one_call_whose_slots_hold_their_keys() {
        let keys = Vec::from_iter((0..8).map(|index| 1150 * index..1150 * (index + 1)));
        let calls = calls_with_keys(150, &keys, Some(ExpectedSequences { count: 8, longest: 1200 }));
        let [(sequences, shape)] = &calls[..] else { panic!("there are several calls") };
        assert_eq!((sequences, shape.slots, shape.length, shape.bottom_right), (&(0..8), 8, 1280, true));
    }

    #[test]
    fn a_growing_cache_takes_a_shape_for_each_doubling_and_no_call_spans_a_gap() {
        let mut shapes = Vec::new();
        for length in 2..4096 {
            let calls = calls_with_keys(2, &[0..length, 4096..4098, 8192..8192 + length], None);
            let (sequences, used): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
            assert_eq!(sequences, [0..1, 1..2, 2..3]);
            shapes.extend(used.iter().map(|shape| (shape.slots, shape.length)));
        }
        shapes.dedup();
        assert_eq!(shapes, [128, 256, 512, 1024, 2048, 4096].map(|length| (1, length)));
    }

    #[test]
    fn a_thousand_ragged_steps_take_four_shapes_and_a_few_calls_each() {
        for (capability, version) in [(90, 91900), (90, 92800), (80, 91900), (120, 92500), (120, 92600)] {
            let may_be_empty = version > 92500;
            let (mut shapes, mut call_count) = (Vec::new(), 0);
            for step in 0..1000 {
                // Lengths are spread evenly over their logarithm, and a few steps are short of rows.
                let count = if step % 100 == 0 { 1 + step / 100 } else { 30 + fold_in(step, 0) % 20 };
                let length = |i| 2048_f64.powf((fold_in(step, i) % 1000) as f64 / 999.0) as usize;
                let mut lengths: Vec<_> = (1..=count).map(length).collect();
                lengths.sort_by_key(|&length| Reverse(length));
                let mut done = 0;
                for (sequences, shape) in
                    calls(&lengths, ExpectedSequences { count: 40, longest: 2048 }, capability, version)
                {
                    assert!(sequences.start <= done && done < sequences.end);
                    assert!(
                        sequences.len() == shape.slots || (may_be_empty && sequences.len() < shape.slots)
                    );
                    assert!(lengths[sequences.clone()].iter().all(|&length| length <= shape.length));
                    assert!(!shape.padded || shape.slots * shape.length <= MAX_PADDED_POSITIONS);
                    (done, call_count) = (sequences.end, call_count + 1);
                    shapes.extend((!shapes.contains(&shape)).then_some(shape));
                }
                assert_eq!(done, lengths.len());
            }
            assert!(
                shapes.len() <= 4 && call_count < 4000,
                "sm_{capability}, {version}: {call_count} calls of {shapes:?}"
            );
        }
    }

    #[test]
    fn rows_of_one_length_take_one_call_that_they_fill() {
        for version in [91900, 92800] {
            let [(sequences, shape)] =
                &calls(&[1365; 12], ExpectedSequences { count: 12, longest: 1365 }, 90, version)[..]
            else {
                panic!("there are several calls");
            };
            assert_eq!((sequences, shape.slots, shape.length), (&(0..12), 12, 1408));
        }
    }
}
