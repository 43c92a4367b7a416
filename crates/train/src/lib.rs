//! The plan, the training loop, evaluation and checkpoints. Nothing here knows where its reports go.
//!
//! ```text
//! options ─► inputs ─► plan ─► trainer: steps ─► deal ─► engine ─► metrics ─► journal
//!                                     └─► evaluate, checkpoint, export
//! ```

mod adapter;
mod checkpoint;
mod cluster;
mod deal;
mod devices;
mod engine;
mod evaluate;
mod export;
mod generate;
mod gpus;
mod inputs;
mod memory;
mod merge;
mod metrics;
pub mod options;
mod plan;
mod preview;
mod sampler;
mod schedule;
mod setup;
mod starting_weights;
mod steps;
mod stop;
mod tensor_files;
mod together;
mod trainer;
mod watch;
mod whereabouts;

pub use devices::on_abort;
pub use generate::{Completion, Ending, Generate};
pub use gpus::{Gpus, kernel_cache};
pub use merge::Merge;
pub use options::Options;
pub use preview::{Preview, preview};
pub use sampler::Sampler;
pub use schedule::Schedule;
pub use setup::run;
pub use stop::{STOP_SIGNALS, Stopped};
