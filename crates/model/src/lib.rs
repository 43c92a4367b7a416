//! One decoder for every family, written for one device. Nothing here knows about ranks or collectives.
//!
//! A family's file turns `config.json` into a [`ModelSpec`], from which [`Decoder`] declares its parameters and
//! layers. Each layer's `forward` returns what its `backward` needs. The caller runs the units in order and
//! lends each its parameters through a [`Context`].
//!
//! Shapes: a batch is [tokens, width], sequences end to end. The residual stream and its gradient are fp32;
//! what enters a product is of the compute type. `d_x` is the gradient of `x`.

mod batch;
mod context;
mod decode;
mod decoder;
mod dry_run;
mod families;
mod kv_cache;
mod layers;
mod lora;
mod mixers;
mod params;
mod rope;
mod spec;
#[cfg(test)]
mod tests;

pub use batch::{Batch, Sequence};
pub use context::{Context, Runtime};
pub use decode::DecodeSession;
pub use decoder::Decoder;
pub use dry_run::Footprint;
pub use lora::{Adapter, LoraSource, PEFT_PREFIX, TokenRows};
pub use params::Parameter;
pub use spec::ModelSpec;

/// The name of the head's weight in every family. Where it is tied, no parameter has this name.
pub const HEAD_WEIGHT: &str = "lm_head.weight";
