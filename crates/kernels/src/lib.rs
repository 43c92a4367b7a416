//! The operations that training needs from a device, and their CPU implementation.
//!
//! [`Backend`] is the contract, and `ops/` declares each operation once: its operands, their checks, its definition
//! in f64 and its test case. [`Cpu`] is the fast implementation, [`Reference`] runs the definitions, [`Dry`] only
//! allocates, and [`conformance`] compares any back end with the reference. This crate knows nothing of models or
//! ranks.

mod arena;
mod backend;
pub mod conformance;
mod cpu;
mod dropout;
mod dry;
mod host;
mod ops;
pub mod profile;
mod reference;
mod sequences;
mod state_slots;
mod storage;
mod tensor;

pub use arena::Arena;
pub use backend::Backend;
pub use cpu::{Cpu, Isa};
pub use dropout::{Dropout, fold_in, fold_in_name};
pub use dry::Dry;
pub use host::HostMemory;
pub use ops::*;
pub use reference::Reference;
pub use sequences::{KeyRanges, Sequences};
pub use state_slots::{Depth, NO_SLOT, Slots, StateSlots};
pub use storage::Storage;
pub use tensor::{ALIGNMENT, Dtype, Gradient, Memory, Tensor};
