//! The plan, the training loop and evaluation. Nothing here knows where its reports go.
//!
//! ```text
//! options ─► inputs ─► plan ─► trainer: steps ─► deal ─► engine ─► metrics ─► journal
//!                                     └─► evaluate, export
//! ```

mod deal;
mod devices;
mod engine;
mod evaluate;
mod export;
mod inputs;
mod memory;
mod metrics;
pub mod options;
mod plan;
mod preview;
mod schedule;
mod setup;
mod starting_weights;
mod steps;
mod trainer;
mod watch;

pub use options::Options;
pub use preview::{Preview, preview};
pub use schedule::Schedule;
pub use setup::run;
