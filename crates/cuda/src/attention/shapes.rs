//! Fits any micro-batch to four shapes, since cuDNN takes a second or two to compile each.
//!
//! A shape has slots of one length. The shapes with many slots have short ones, and the shape with one slot takes the
//! longest sequence. A micro-batch has its longest sequences first, so a few calls cover it.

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
        let AttentionParams { sequences, heads, kv_heads, head_dim, scale, softcap, window, dropout, .. } =
            params;
        ensure!(softcap.is_none(), "our graphs for it have no soft cap");
        let max_head_dim = if capability / 10 == 9 { 256 } else { 128 };
        ensure!(
            head_dim.is_multiple_of(8) && head_dim <= max_head_dim,
            "it takes no heads of size {head_dim}"
        );
        let packs_rows = (90..120).contains(&capability) || version >= 91801;
        ensure!(packs_rows, "packed rows on sm_{capability} need cuDNN 9.18.1 or later");
        // NVIDIA lists faults with empty slots before these versions.
        let slots_may_be_empty = version >= if capability >= 120 { 92600 } else { 92500 };

        let padded = AttentionShape::needs_padding(capability, head_dim);
        let max_positions = if padded { MAX_PADDED_POSITIONS } else { MAX_POSITIONS };
        let count = expected.map_or(sequences.count(), |expected| expected.count);
        let longest = expected.map_or(0, |expected| expected.longest).max(sequences.longest());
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
            AttentionShape { slots, length, heads, kv_heads, head_dim, scale, window, dropout, padded }
        });
        Ok(Self { shapes, slots_may_be_empty })
    }

    /// Returns the sequences and the shape of each call. Where no slot may be empty, the last call may reach back to
    /// sequences that are done, and compute them again.
    pub(crate) fn calls(&self, lengths: &[usize]) -> Vec<(Range<usize>, AttentionShape)> {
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
    use kernels::{Dry, Sequences, fold_in};

    use super::*;

    fn calls(
        lengths: &[usize],
        expected: ExpectedSequences,
        capability: usize,
        version: usize,
    ) -> Vec<(Range<usize>, AttentionShape)> {
        let sequences = &Sequences::new(&Dry::default(), lengths.iter().copied()).unwrap();
        let params = AttentionParams {
            sequences,
            keys: None,
            heads: 4,
            kv_heads: 2,
            head_dim: 64,
            scale: 1.0,
            softcap: None,
            window: None,
            dropout: None,
        };
        Shapes::new(params, Some(expected), capability, version).unwrap().calls(lengths)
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
