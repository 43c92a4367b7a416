//! How attention is cut into calls: the shapes of cuDNN's graphs, how each is built and run, and the fallback's tiles.

mod descriptor;
mod fused;
mod graph;
mod plans;
mod shapes;
mod tiles;

pub(crate) use descriptor::Target;
pub use fused::AttentionShape;
pub(crate) use fused::Plans;
pub(crate) use graph::{Role, ScratchRows, TENSOR_ALIGNMENT};
pub(crate) use plans::{CudnnAttention, CudnnCall};
pub use shapes::ExpectedSequences;
pub(crate) use shapes::{MAX_PADDED_POSITIONS, Shapes};
pub(crate) use tiles::{KEY_ALIGNMENT, for_each_tile};
