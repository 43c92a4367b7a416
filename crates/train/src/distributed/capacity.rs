//! The memory that one rank may use, and the hardware that it lies on.

use anyhow::Result;
use comm::Collectives;
use config::Options;
use cuda::{Card, GpuInfo};

use super::host_memory;

/// The share of the memory that a plan may fill. The rest is for the system, and for the plan's own error.
pub(crate) const USABLE_FRACTION: f64 = 0.9;

/// What one rank has to work with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub(crate) bytes: usize,
    /// A micro-batch of more tokens than this runs no faster.
    pub(crate) max_useful_tokens: usize,
    pub(crate) hardware: Hardware,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Hardware {
    /// `local_ranks` share a machine's memory, and each has `threads`.
    Cpu { local_ranks: usize, threads: usize },
    /// A machine has `local_ranks` GPUs. There is no `card` if their speed is not known.
    Gpu { local_ranks: usize, card: Option<&'static Card> },
}

impl Hardware {
    pub(crate) fn is_gpu(self) -> bool {
        matches!(self, Self::Gpu { .. })
    }

    pub(crate) fn card(self) -> Option<&'static Card> {
        if let Self::Gpu { card, .. } = self { card } else { None }
    }
}

impl Capacity {
    /// Returns what a rank has on this machine: its GPU, or else its share of the host.
    pub(crate) fn here(options: &Options, local_ranks: usize, gpu_info: Option<&GpuInfo>) -> Result<Self> {
        match gpu_info {
            Some(gpu_info) => Ok(Self::gpu(options, local_ranks, gpu_info.total_bytes, gpu_info.card())),
            None => Self::cpu(options, local_ranks),
        }
    }

    /// Returns the capacity of each of this machine's `local_ranks`.
    pub(crate) fn cpu(options: &Options, local_ranks: usize) -> Result<Self> {
        Ok(Self::cpu_with(options, local_ranks, host_memory::total_bytes()?))
    }

    pub(crate) fn cpu_with(options: &Options, local_ranks: usize, machine_bytes: usize) -> Self {
        let threads = options.threads_per_rank(local_ranks);
        Self {
            bytes: capped(options, machine_bytes) / local_ranks,
            // Past some thousand tokens a thread, packing weights and reducing gradients are a percent or two.
            max_useful_tokens: 2048 * threads.min(4),
            hardware: Hardware::Cpu { local_ranks, threads },
        }
    }

    pub(crate) fn gpu(
        options: &Options,
        local_ranks: usize,
        device_bytes: usize,
        card: Option<&'static Card>,
    ) -> Self {
        let hardware = Hardware::Gpu { local_ranks, card };
        Self { bytes: capped(options, device_bytes), max_useful_tokens: 16384, hardware }
    }

    /// Every rank must make the same plan, so all take the capacity of the one with the least memory.
    pub(crate) fn agreed(self, world: &dyn Collectives) -> Result<Self> {
        let cards = Card::all();
        // The last number is a CPU's threads, or a card's place in the list.
        let (local_ranks, kind) = match self.hardware {
            Hardware::Cpu { local_ranks, threads } => (local_ranks, threads),
            Hardware::Gpu { local_ranks, card } => {
                (local_ranks, cards.iter().take_while(|&other| Some(other) != card).count())
            }
        };
        let own = [self.bytes, self.max_useful_tokens, local_ranks, kind];
        let all = world.all_gather_u64(&own.map(|number| number as u64))?;
        let least = all.iter().map(|theirs| std::array::from_fn(|i| theirs[i] as usize)).min();
        let [bytes, max_useful_tokens, local_ranks, kind] = least.unwrap_or(own);
        let hardware = match self.hardware {
            Hardware::Cpu { .. } => Hardware::Cpu { local_ranks, threads: kind },
            Hardware::Gpu { .. } => Hardware::Gpu { local_ranks, card: cards.get(kind) },
        };
        Ok(Self { bytes, max_useful_tokens, hardware })
    }

    /// Returns the number of ranks that share one memory.
    pub(crate) fn ranks_sharing(self) -> usize {
        if let Hardware::Cpu { local_ranks, .. } = self.hardware { local_ranks } else { 1 }
    }

    pub(crate) fn usable_bytes(self) -> usize {
        (self.bytes as f64 * USABLE_FRACTION) as usize
    }
}

fn capped(options: &Options, bytes: usize) -> usize {
    options.max_memory.map_or(bytes, |most| most.min(bytes))
}

/// Formats a size for people, in the decimal units in which hardware is sold.
pub fn size(bytes: usize) -> String {
    bytesize::ByteSize(bytes as u64).display().si().to_string()
}
