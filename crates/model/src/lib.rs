//! One decoder for every family, written for one device. Nothing here knows about ranks or collectives.
//!
//! A family's file turns `config.json` into a [`Description`], from which [`Decoder`] declares its parameters and
//! layers. Each layer's `forward` returns what its `backward` needs. The caller runs the units in order and
//! lends each its parameters through a [`Context`].
//!
//! Shapes: a batch is [tokens, width], sequences end to end. The residual stream and its gradient are fp32;
//! what enters a product is of the compute type. `d_x` is the gradient of `x`.

mod batch;
mod cache;
mod config;
mod context;
mod continuation;
mod decoder;
mod description;
mod families;
mod layers;
mod lora;
mod parameters;
mod rehearsal;
mod rotary;
#[cfg(test)]
mod tests;

pub use batch::{Batch, Sequence};
pub use context::{Context, Environment};
pub use continuation::Continuation;
pub use decoder::Decoder;
pub use description::Description;
pub use lora::{Adapter, Origin, PEFT_PREFIX, TokenRows};
pub use parameters::Parameter;
pub use rehearsal::Footprint;

/// The name of the head's weight in every family. Where it is tied, no parameter has this name.
pub const HEAD_WEIGHT: &str = "lm_head.weight";
