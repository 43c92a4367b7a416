//! Other tools' spellings of our options.

pub mod accelerate;
pub mod deepspeed;
pub mod peft;
pub mod script;
