//! The plan, the training loop, evaluation and checkpoints. Nothing here knows where its reports go.
//!
//! ```text
//! options ─► inputs ─► plan ─► trainer: steps ─► deal ─► engine ─► metrics ─► journal
//!                                     └─► evaluate, checkpoint, finish ─► export
//! ```

mod adapter;
mod checkpoint;
mod checksums;
mod cluster;
mod deal;
mod devices;
mod engine;
mod evaluate;
mod export;
mod finish;
mod generate;
mod gpus;
mod identity;
mod inputs;
mod job;
mod log_history;
mod memory;
mod merge;
mod metrics;
pub mod options;
mod output;
mod plan;
mod preview;
mod recipe;
mod sampler;
mod schedule;
mod setup;
mod starting_weights;
mod steps;
mod stop;
mod stored_adapter;
mod tensor_files;
mod together;
mod trainer;
mod untrained_tokens;
mod vocabulary;
mod watch;
mod whereabouts;

pub use devices::on_abort;
pub use generate::{Completion, Ending, Generate};
pub use gpus::{Gpus, kernel_cache};
pub use merge::{Merge, Merged};
pub use options::Options;
pub use output::exported_files;
pub use preview::{Preview, preview};
pub use sampler::Sampler;
pub use schedule::Schedule;
pub use setup::{Outcome, run};
pub use stop::{Stopped, stop_signals};
