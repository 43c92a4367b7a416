//! Maps the flags of other tools to shardtune's options.

pub(crate) mod accelerate;
pub(crate) mod deepspeed;
pub mod peft;
pub mod script;
