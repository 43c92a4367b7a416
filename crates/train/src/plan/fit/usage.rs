//! The memory that one rank needs, by kind.

use std::fmt;

use serde::Serialize;

use crate::distributed::capacity::size;

/// CUDA's context, and what cuBLASLt, cuDNN and NCCL hold.
pub(super) const GPU_RUNTIME_BYTES: usize = 3 << 29;

/// Bytes on one rank. Pages that ranks share are divided among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct Usage {
    /// Master weights, and their copy in the compute dtype; frozen weights have only the copy.
    pub(crate) weights: usize,
    pub(crate) gradients: usize,
    /// The optimizer's states.
    pub(crate) moments: usize,
    /// Unsharded units in flight: all-gathered weights, and gradients that are not yet reduced.
    pub(crate) gathered_units: usize,
    pub(crate) activations: usize,
    /// Temporaries, and the program itself.
    pub(crate) workspace: usize,
    /// This lies in host memory beside a GPU, and so is no part of the total.
    pub(crate) offloaded: usize,
}

impl Usage {
    fn by_kind(&self) -> [(&'static str, usize); 6] {
        [
            ("weights", self.weights),
            ("gradients", self.gradients),
            ("moments", self.moments),
            ("gathered units", self.gathered_units),
            ("activations", self.activations),
            ("workspace", self.workspace),
        ]
    }

    /// Returns what a GPU's allocator must hold: all but what NVIDIA's libraries take for themselves.
    pub(crate) fn gpu_tensors(&self) -> usize {
        self.total().saturating_sub(GPU_RUNTIME_BYTES)
    }

    pub(crate) fn total(&self) -> usize {
        self.by_kind().iter().map(|(_, bytes)| bytes).sum()
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kinds = self.by_kind().into_iter().chain([("offloaded to the host", self.offloaded)]);
        let present =
            kinds.filter(|&(_, bytes)| bytes > 0).map(|(kind, bytes)| format!("{kind} {}", size(bytes)));
        let lines: Vec<_> = present.collect::<Vec<_>>().chunks(3).map(|kinds| kinds.join(", ")).collect();
        f.write_str(&lines.join("\n"))
    }
}
