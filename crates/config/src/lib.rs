//! What the user asked for, typed and checked.

pub mod compat;
pub mod flags;
pub mod layering;
pub mod options;
pub mod validate;

pub use options::{LrSchedule, Options};
