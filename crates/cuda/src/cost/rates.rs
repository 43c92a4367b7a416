//! How much of a card's data sheet each kind of work reaches. `docs/gpu-speed.md` gives each rate's source.

use kernels::Dtype;

use super::card::{Card, Link};
use crate::launch::Work;

/// The share of peak that GEMMs sustain in a training step, where the card's power limit sets its clock.
const GEMM_SHARE: f64 = 0.667;
/// The share of the memory's bandwidth that a copy reaches.
const BANDWIDTH_SHARE: f64 = 0.895;
/// The share of peak that our own GEMMs within a block reach. Shared memory's bandwidth allows twice that.
const TILE_SHARE: f64 = 0.12;
/// Such a block waits this long for its tiles.
const TILE_WAIT_SECONDS: f64 = 1e-6;
/// The share of peak that our grouped GEMMs reach. They use `mma`, which cannot fill Hopper's tensor cores.
const GROUPED_SHARE: f64 = 0.4;
/// Attention runs at the GEMMs' rate, as if each query saw this many more keys than it does.
pub(super) const EXTRA_KEYS: usize = 700;
/// The GPU idles this long around each launch.
pub(super) const LAUNCH_SECONDS: f64 = 2e-6;
/// The GPU idles this long once the host has waited for it.
pub(super) const HOST_WAIT_SECONDS: f64 = 100e-6;
/// Offloaded state crosses the bus at this rate, in both directions at once.
pub(super) const HOST_BYTES_PER_SECOND: f64 = 20e9;

impl Card {
    /// A GEMM takes as long as its arithmetic or its operands' traffic, whichever is longer.
    pub(super) fn gemm_seconds(&self, flops: f64, bytes: usize, dtype: Dtype, tf32: bool) -> f64 {
        let arithmetic = flops / (GEMM_SHARE * self.peak_flops(dtype, tf32));
        arithmetic.max(self.memory_seconds(bytes))
    }

    pub(super) fn kernel_seconds(&self, bytes: usize, work: Work) -> f64 {
        let moving = self.memory_seconds(bytes);
        match work {
            Work::None => moving,
            Work::Tiles { flops, dtype, waits } => {
                flops / (TILE_SHARE * self.peak_flops(dtype, false))
                    + moving.max(waits as f64 * TILE_WAIT_SECONDS)
            }
            Work::Grouped { flops, dtype } => {
                moving.max(flops / (GROUPED_SHARE * self.peak_flops(dtype, false)))
            }
        }
    }

    fn memory_seconds(&self, bytes: usize) -> f64 {
        bytes as f64 / (BANDWIDTH_SHARE * self.peak_bytes_per_second())
    }
}

impl Link {
    /// Returns the time of a collective in which each rank sends `bytes`.
    pub(super) fn seconds(self, bytes: usize) -> f64 {
        let (latency, gigabytes_per_second) = match self {
            Self::Nvlink(peak) => (30e-6, 0.8 * peak),
            Self::Pcie(peak) => (50e-6, 0.5 * peak),
            Self::Network => (100e-6, 25.0),
        };
        latency + bytes as f64 / (1e9 * gigabytes_per_second)
    }

    /// Returns the share of its speed that the compute stream loses while a collective runs. NCCL takes a sixth of
    /// the multiprocessors to fill NVLink, and a few for anything slower.
    pub(super) fn slowdown(self) -> f64 {
        if matches!(self, Self::Nvlink(_)) { 0.18 } else { 0.03 }
    }
}
