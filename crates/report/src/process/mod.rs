//! The processes and threads in which sinks run.

mod observers;
mod reporter;
mod stall;
mod supervisor;
pub(crate) mod sync;
mod tracker;

pub use observers::Observers;
pub use reporter::reporter_main;
pub use sync::sync;
