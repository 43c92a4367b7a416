//! The sinks that follow the journal.

mod config;
pub(crate) mod context;
pub(crate) mod tensorboard;
pub(crate) mod terminal;
pub(crate) mod trackio;
pub(crate) mod wandb;

pub use config::{SinkConfig, Watch};
