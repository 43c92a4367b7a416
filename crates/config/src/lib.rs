//! What the user asked for, typed and checked.

mod lr_schedule;
pub mod options;

pub use lr_schedule::LrSchedule;
pub use options::Options;
