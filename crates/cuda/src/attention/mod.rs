//! Attention as cuDNN's graphs: which shapes a run uses, and how each is built, compiled and run.

mod descriptor;
mod fused;
mod graph;
mod plans;
mod shapes;

pub(crate) use descriptor::Target;
pub use fused::AttentionShape;
pub(crate) use fused::Plans;
pub(crate) use graph::Role;
pub(crate) use plans::{CudnnAttention, CudnnCall};
pub use shapes::ExpectedSequences;
pub(crate) use shapes::{MAX_PADDED_POSITIONS, Shapes};
