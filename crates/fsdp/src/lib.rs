//! Fully sharded parameters and their optimizer. Nothing here knows what the parameters are for.
//!
//! A model is a chain of units. Each unit's parameters lie in a flat buffer that is cut evenly among the ranks
//! ([`Layout`]). A rank keeps its part of the fp32 weights, gradients and moments ([`ShardedParams`]), and a [`Pass`]
//! gathers one unit ahead of the computation and reduces one unit behind it.

mod layout;
mod optimizer;
mod pass;
mod sharded;

pub use layout::{Layout, ParamInfo};
pub use optimizer::Update;
pub use pass::{Gathered, Pass, Purpose};
pub use sharded::{Mesh, ShardedParams, State};
