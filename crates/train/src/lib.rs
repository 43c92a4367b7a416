//! The plan, the training loop, evaluation and checkpoints. Nothing here knows where its reports go.
//!
//! Each module imports only from those after it:
//!
//! ```text
//! setup, eval_job ─► trainer ─► evaluation ─► checkpoint ─► export ─► plan ─► engine, inputs ─► output
//!   ─► records ─► metrics ─► reference ─► objective ─► weights ─► distributed
//! ```

mod checkpoint;
mod distributed;
mod engine;
pub mod eval_job;
mod evaluation;
pub mod export;
mod inputs;
mod metrics;
mod objective;
pub mod output;
mod plan;
pub mod records;
mod reference;
mod setup;
mod trainer;
pub mod weights;

pub use distributed::capacity::size;
pub use distributed::devices::on_abort;
pub use distributed::gpus::{Gpus, kernel_cache};
pub use distributed::host_memory::total_bytes;
pub use distributed::stop::{Stopped, stop_signals};
pub use output::exported_files;
pub use setup::preview::{Elsewhere, Preview, preview};
pub use setup::{Outcome, run};
pub use trainer::phase::REFERENCE_PHASE;
