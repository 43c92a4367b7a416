//! NVIDIA GPUs: a [`Backend`](kernels::Backend) and [`Collectives`](comm::Collectives). Nothing here knows about
//! models.
//!
//! No CUDA is needed to build it, since the libraries are loaded when a GPU is first opened. GEMMs go to cuBLASLt,
//! attention to cuDNN, and the rest to the kernels in `kernels/`, which NVRTC compiles. A [`Gpu`] queues all of that on
//! one stream, and a [`NcclGroup`] queues collectives on a second. `simulator/` replaces the libraries in tests.
#![expect(unsafe_code, reason = "this crate is the device's edge")]

mod annotated;
mod api;
mod attention;
mod codebooks;
mod compile;
mod cost;
mod cublas;
mod gpu;
mod gpu_info;
mod launch;
mod memory;
mod modules;
mod nccl;
pub mod offline;
mod ops;
mod queue;
mod self_check;
mod stream;
mod timeline;
mod watchdog;

pub use api::LibraryInfo;
pub use attention::ExpectedSequences;
pub use cost::{Card, Cost, DryGpu, DryGroup, Seconds};
pub use gpu::{Gpu, GpuSettings};
pub use gpu_info::{GpuInfo, libraries, visible_gpus};
pub use nccl::{NcclGroup, NcclSettings, configure_nccl};
pub use queue::Architecture;
pub use self_check::SelfCheck;
