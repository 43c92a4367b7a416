//! An fp32 sum in the order that PyTorch takes on one thread of an x86-64 CPU. A nested offset is such a sum, and its
//! last bit can change codes.

use std::array::from_fn;

const VECTOR_LANES: usize = 8;
/// Consecutive vectors go to this many sums in turn.
const CHAINS: usize = 4;
const LEVELS: usize = 4;

pub(crate) fn torch_sum(values: &[f32]) -> f32 {
    if values.len() < VECTOR_LANES {
        return sum_lane(values.len(), |index| values[index]);
    }
    let (vectors, rest) = values.as_chunks::<VECTOR_LANES>();
    let lanes = (0..VECTOR_LANES).map(|lane| sum_lane(vectors.len(), |index| vectors[index][lane]));
    rest.iter().copied().chain(lanes).fold(0.0, |sum, term| sum + term)
}

fn sum_lane(count: usize, term: impl Fn(usize) -> f32) -> f32 {
    let rounds = count / CHAINS;
    let chains: [f32; CHAINS] = from_fn(|chain| cascade(rounds, |round| term(round * CHAINS + chain)));
    let rest = (rounds * CHAINS..count).map(term);
    rest.chain(chains[1..].iter().copied()).fold(chains[0], |sum, term| sum + term)
}

/// Each level is added to the next once it has 2^`power` terms.
fn cascade(count: usize, term: impl Fn(usize) -> f32) -> f32 {
    let power = (count.next_power_of_two().ilog2() as usize / LEVELS).max(4);
    let mut sums = [0.0; LEVELS];
    for index in 0..count {
        sums[0] += term(index);
        for level in (1..LEVELS).take_while(|level| (index + 1).is_multiple_of(1 << (level * power))) {
            sums[level] += std::mem::take(&mut sums[level - 1]);
        }
    }
    sums[0] + sums[1] + sums[2] + sums[3]
}
