//! Maps the flags of other tools to shardtune's options.

pub(crate) mod accelerate;
pub(crate) mod deepspeed;
pub(crate) mod nested;
pub mod peft;
pub(crate) mod presets;
pub mod script;
