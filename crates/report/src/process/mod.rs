//! The processes and threads in which sinks run.

mod delivery_status;
mod observers;
mod reporter;
mod stall;
mod supervisor;
pub(crate) mod sync;

pub use observers::Observers;
pub use reporter::reporter_main;
pub use sync::sync;
