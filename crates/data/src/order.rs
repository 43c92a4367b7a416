//! The order of rows, drawn from the same generators as the Python libraries' so that a step holds the
//! rows that TRL's holds.

use rand_mt::Mt;
use serde::{Deserialize, Serialize};

/// The order in which an epoch takes the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sampling {
    /// `seed` is `--data_seed`, or else `--seed`.
    Random {
        seed: u64,
    },
    Sequential,
}

/// The row numbers of one epoch, counted from 0: `torch.randperm(rows)` under the seed `seed + epoch`.
pub fn epoch_order(rows: usize, sampling: Sampling, epoch: u64) -> Vec<u32> {
    let mut order: Vec<u32> = (0..rows as u32).collect();
    if let Sampling::Random { seed } = sampling {
        // PyTorch's CPU generator keeps the low 32 bits of its seed.
        let mut generator = Mt::new(seed.wrapping_add(epoch) as u32);
        for i in 0..rows.saturating_sub(1) {
            order.swap(i, i + generator.next_u32() as usize % (rows - i));
        }
    }
    order
}

/// `numpy.random.default_rng(seed).permutation(rows)`, by which `datasets` shuffles and splits.
pub(crate) fn numpy_permutation(rows: usize, seed: u64) -> Vec<u32> {
    let mut generator = Pcg64::new(seed);
    let mut order: Vec<u32> = (0..rows as u32).collect();
    for i in (1..rows as u32).rev() {
        let mask = u32::MAX >> i.leading_zeros();
        let j = loop {
            let draw = generator.next_u32() & mask;
            if draw <= i {
                break draw;
            }
        };
        order.swap(i as usize, j as usize);
    }
    order
}

/// Shuffles `items` as `datasets` shuffles rows.
pub(crate) fn permuted<T: Copy>(items: &[T], seed: u64) -> Vec<T> {
    numpy_permutation(items.len(), seed).into_iter().map(|index| items[index as usize]).collect()
}

/// NumPy's default generator: PCG XSL RR 128/64, which hands out each output as two halves.
struct Pcg64 {
    state: u128,
    increment: u128,
    high_half: Option<u32>,
}

impl Pcg64 {
    fn new(seed: u64) -> Self {
        let words = seed_sequence(seed).map(u128::from);
        let wide = |w: &[u128]| w[1] << 96 | w[0] << 64 | w[3] << 32 | w[2];
        let increment = wide(&words[4..]) << 1 | 1;
        let mut generator =
            Self { state: increment.wrapping_add(wide(&words[..4])), increment, high_half: None };
        generator.step();
        generator
    }

    fn step(&mut self) {
        self.state =
            self.state.wrapping_mul(0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645).wrapping_add(self.increment);
    }

    fn next_u32(&mut self) -> u32 {
        self.high_half.take().unwrap_or_else(|| {
            self.step();
            let output =
                ((self.state >> 64) as u64 ^ self.state as u64).rotate_right((self.state >> 122) as u32);
            self.high_half = Some((output >> 32) as u32);
            output as u32
        })
    }
}

/// `numpy.random.SeedSequence(seed).generate_state(8)`.
fn seed_sequence(seed: u64) -> [u32; 8] {
    let hasher = |mut constant: u32, multiplier: u32| {
        move |value: u32| {
            let value = value ^ constant;
            constant = constant.wrapping_mul(multiplier);
            let value = value.wrapping_mul(constant);
            value ^ value >> 16
        }
    };
    let mut absorb = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed as u32, (seed >> 32) as u32, 0, 0].map(&mut absorb);
    for from in 0..4 {
        for to in (0..4).filter(|&to| to != from) {
            let mixed =
                pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(absorb(pool[from]).wrapping_mul(0x4973_f715));
            pool[to] = mixed ^ mixed >> 16;
        }
    }
    let mut emit = hasher(0x8b51_f9dd, 0x58f3_8ded);
    std::array::from_fn(|i| emit(pool[i % 4]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_is_torch_randperm_of_seed_plus_epoch() {
        let order = |seed, epoch| epoch_order(10, Sampling::Random { seed }, epoch);
        assert_eq!(order(42, 0), [2, 6, 1, 8, 4, 5, 0, 9, 3, 7]);
        assert_eq!(order(42, 1), [8, 4, 9, 0, 5, 1, 6, 7, 2, 3]);
        assert_eq!(order((1 << 32) + 7, 0), [5, 0, 3, 4, 1, 7, 9, 6, 8, 2]);
        assert_eq!(epoch_order(3, Sampling::Sequential, 5), [0, 1, 2]);
    }

    #[test]
    fn shuffling_is_numpy_permutation() {
        assert_eq!(numpy_permutation(10, 42), [5, 6, 0, 7, 3, 2, 4, 9, 1, 8]);
        assert_eq!(numpy_permutation(10, 0), [4, 6, 2, 7, 3, 5, 9, 0, 8, 1]);
        assert_eq!(numpy_permutation(10, (1 << 40) + 5), [8, 1, 2, 5, 3, 0, 9, 7, 4, 6]);
    }

    #[test]
    fn every_order_holds_each_row_once() {
        for (rows, seed) in
            (0..300).zip((0..).map(|step: u64| u64::MAX - step.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
        {
            for mut order in [epoch_order(rows, Sampling::Random { seed }, 3), numpy_permutation(rows, seed)]
            {
                order.sort_unstable();
                assert!(order.into_iter().eq(0..rows as u32));
            }
        }
    }
}
