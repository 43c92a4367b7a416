//! The cost model: what a step launches, moves and communicates, and how long that should take on a given card.
//!
//! A [`DryGpu`] is given the operations of a real step. It counts what each becomes, and computes nothing. The
//! simulator's counter checks these counts against what the kernels really do.

mod card;
mod dry_gpu;
mod dry_group;
mod rates;

use std::collections::BTreeMap;

pub use card::Card;
pub use dry_gpu::DryGpu;
pub use dry_group::DryGroup;
use serde::Serialize;

/// The work of one rank.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Cost {
    /// Launches of our kernels, memsets, and calls of cuBLASLt and cuDNN. One such call may start several kernels.
    pub launches: usize,
    /// The bytes that our kernels read and write, outside the gradient norm and the optimizer.
    pub kernel_bytes: usize,
    pub optimizer_bytes: usize,
    /// The number of GEMMs of each shape, by `m x n x k`, with the size of a batch before that.
    pub gemms: BTreeMap<String, usize>,
    pub collectives: usize,
    /// The bytes that the rank sends in those.
    pub collective_bytes: usize,
    /// How often the host waits for the GPU.
    pub host_waits: usize,
    pub seconds: Seconds,
}

/// Where the compute stream's time goes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Seconds {
    pub gemms: f64,
    /// Our kernels, outside the gradient norm and the optimizer.
    pub kernels: f64,
    /// cuDNN's attention.
    pub attention: f64,
    pub optimizer: f64,
    /// Waits for collectives, and what GEMMs lose while they share the GPU with one.
    pub communication: f64,
    /// The gaps between launches, and those after the host has waited.
    pub gaps: f64,
}

impl Seconds {
    pub fn total(&self) -> f64 {
        self.gemms + self.kernels + self.attention + self.optimizer + self.communication + self.gaps
    }
}
