//! The order of rows, drawn from the same generators as the Python libraries' so that a step holds the
//! rows that TRL's holds.

use rand_mt::Mt;
use serde::{Deserialize, Serialize};

/// How an epoch walks the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sampling {
    /// `seed` is `--data_seed`, or else `--seed`.
    Random { seed: u64 },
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
