//! The plan, the training loop, evaluation and checkpoints. Nothing here knows where its reports go.

mod checkpoint;
mod distributed;
mod engine;
pub mod export;
mod metrics;
mod objective;
pub mod output;
mod plan;
mod setup;
mod trainer;
pub mod weights;

pub use distributed::devices::on_abort;
pub use distributed::gpus::{Gpus, kernel_cache};
pub use distributed::stop::{Stopped, stop_signals};
pub use output::exported_files;
pub use plan::memory::{size, total_bytes};
pub use setup::preview::{Preview, preview};
pub use setup::{Outcome, run};
