//! What an operation becomes on a GPU: launches of our kernels, and calls of cuBLASLt and cuDNN.
//!
//! Each operation is written once against [`Queue`]. A [`Gpu`](crate::Gpu) runs the result and a
//! [`DryGpu`](crate::DryGpu) counts it, so the cost model and the memory plan follow the code that trains.

use anyhow::Result;
use kernels::{Backend, Tensor};

use crate::attention::{AttentionShape, CudnnCall, ExpectedSequences};
use crate::cublas::Gemm;
use crate::launch::{Argument, Grid, Kernel};

/// What the shape of a launch depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Architecture {
    /// The compute capability, with 9.0 written as 90.
    pub capability: usize,
    pub multiprocessors: usize,
}

impl Architecture {
    /// Returns the most shared memory that one block may ask for, from the CUDA programming guide's table.
    pub(crate) fn shared_bytes(self) -> usize {
        match self.capability {
            80 | 87 => 163 << 10,
            90..120 => 227 << 10,
            _ => 99 << 10,
        }
    }
}

/// The compute stream of a GPU.
pub(crate) trait Queue: Backend {
    fn architecture(&self) -> Architecture;

    /// The grid has at least one block.
    fn launch(&self, kernel: Kernel, grid: Grid, arguments: &mut [Argument]) -> Result<()>;

    fn memset(&self, out: &Tensor) -> Result<()>;

    /// Returns false, and queues nothing, if cuBLASLt refuses the GEMM.
    fn gemm(&self, gemm: Gemm) -> Result<bool>;

    /// Returns `None` if attention is not to run on cuDNN.
    fn cudnn_version(&self) -> Option<usize>;

    fn expected_sequences(&self) -> Option<ExpectedSequences>;

    /// Compiles both passes, unless that is done already. An error is cuDNN's reason for refusing them.
    fn plan_attention(&self, shape: AttentionShape) -> Result<()>;

    /// The call's shape has been planned.
    fn run_attention(&self, call: CudnnCall) -> Result<()>;

    /// Calls `work` with each number below `count`. A dry GPU may take a sample, with the last, to stand for them all.
    fn for_each(&self, count: usize, work: &dyn Fn(usize) -> Result<()>) -> Result<()> {
        (0..count).try_for_each(work)
    }

    /// Tells the user of a slow path, once for each text.
    fn warn(&self, text: String);
}
