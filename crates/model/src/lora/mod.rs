//! LoRA: the base is frozen, and chosen linear layers learn y = W x + scale · B A dropout(x).
//!
//! An adapter is described by PEFT's `adapter_config.json`, whether it comes from a file or from flags. This folder
//! turns that config into a decoder; the mathematics is in `layers/`, and for the experts in
//! `mixers/moe/expert_linear.rs`.

mod config;
mod init;
mod names;
mod parameters;
mod selection;
mod tie;
mod wrapper;

pub use config::LoraSource;
pub use names::PEFT_PREFIX;
