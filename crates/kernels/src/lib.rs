//! The operations that training needs from a device, and their CPU implementation.
//!
//! [`Backend`] is the contract. [`Reference`] defines each operation in a few readable loops, [`Cpu`] is the
//! fast version, and [`conformance`] compares any back end with the definition.
//! This crate knows nothing of models or ranks.

mod arena;
mod backend;
pub mod conformance;
mod cpu;
mod dropout;
mod dry;
mod host;
mod operands;
pub mod profile;
mod reference;
mod tensor;

pub use arena::Arena;
pub use backend::Backend;
pub use cpu::{Cpu, Isa};
pub use dropout::{Dropout, fold_in};
pub use dry::Dry;
pub use host::HostMemory;
pub use operands::{
    Activation, AdamW, Attention, Gradient, Matmul, Norm, NormGradients, NormKind, Qkv, RowGroups, Sequences,
    TARGET_STATS,
};
pub use reference::Reference;
pub use tensor::{ALIGNMENT, Dtype, Memory, Tensor};
