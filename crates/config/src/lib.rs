//! Turns the command line and the configuration files into typed, validated [`Options`].
//!
//! ```text
//! flags (declarations) ─► layering (RawFlags) ─► values (FlagValues) ─► validate (JobConfig) ─► options
//! ```
//!
//! `compat` maps the flags of accelerate, DeepSpeed and PEFT to options. `recorded` compares the flags of a job
//! with those that a checkpoint or an export has stored.

pub mod compat;
pub mod flags;
pub mod layering;
mod method;
pub mod options;
pub mod recorded;
pub mod remedy;
pub mod validate;
pub mod values;

pub use method::Method;
pub use options::{LrSchedule, Options};
