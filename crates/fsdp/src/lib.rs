//! Fully sharded parameters and their optimizer. Nothing here knows what the parameters are for.
//!
//! A model is a chain of units. Each unit's parameters lie in a flat buffer that is sharded evenly among the ranks
//! ([`Layout`]). A rank keeps its shard of the fp32 weights, the gradients and the [`Optimizer`]'s states
//! ([`ShardedParams`]). A [`Pass`] all-gathers one unit ahead of the computation, and reduce-scatters one unit behind
//! it. A unit's experts go the same way, a group at a time.

mod chunks;
mod in_flight;
mod layout;
mod mesh;
mod optim;
mod pass;
mod sharded;
mod step;
mod tables;
#[cfg(test)]
mod tests;

pub use chunks::State;
pub use layout::{Layout, ParamInfo, Table};
pub use mesh::Mesh;
pub use optim::{AdamW, Optimizer, OptimizerState, Segment, StepSettings};
pub use pass::{Gathered, GatheredGroups, Pass, Purpose};
pub use sharded::{ShardedParams, StateBytes};
pub use tables::TableGradients;
