//! One decoder for every family, written for one device. Nothing here knows about ranks or collectives.
//!
//! A family's file turns `config.json` into a [`ModelSpec`], from which [`Decoder`] declares its parameters and
//! layers. Training, evaluation, planning and generation all go through [`Decoder::forward`], which gets each unit's
//! weights from a [`WeightProvider`]. Each layer's `forward` returns what its `backward` needs.
//!
//! Each module imports only from those after it:
//!
//! ```text
//! families, lora, freezing, generation, flops, expert_load ─► decoder, naming ─► spec ─► block ─► sublayer
//!     ─► mixers ─► layers, rope ─► context ─► batch ─► provider, params, stream, hf_config
//! ```
//!
//! A micro-batch is [tokens, hidden_size], with its sequences end to end. The residual stream and its gradient are
//! fp32, and the inputs of a matmul have the compute dtype. `d_x` is the gradient of `x`.

mod batch;
mod block;
mod context;
mod decoder;
mod expert_load;
mod families;
mod flops;
mod freezing;
mod generation;
mod hf_config;
mod layers;
mod lora;
mod mixers;
mod naming;
mod params;
mod provider;
mod rope;
mod spec;
mod stream;
mod sublayer;
#[cfg(test)]
mod tests;

pub use batch::{Batch, Sequence};
pub use context::Runtime;
pub use decoder::{Activations, Decoder, Keep, Noise, Recomputation};
pub use expert_load::ExpertLoad;
pub use flops::Flops;
pub use generation::{Answer, Ending, Generation, LogitsNotFinite, Request, Sampler};
pub use layers::head::HEAD_WEIGHT;
pub use lora::{LoraSource, PEFT_PREFIX};
pub use naming::Naming;
pub use params::Parameter;
pub use params::adapters::{Adapter, Dora, TrainableTokens};
pub use provider::{
    Direction, ExpertGroups, Resident, ShardedTables, UnitWeights, VisitExperts, WeightProvider, WriteRows,
};
pub use spec::ModelSpec;
