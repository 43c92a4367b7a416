//! The plan, the training loop and evaluation. Nothing here knows where its reports go.

pub mod options;
mod schedule;

pub use options::Options;
pub use schedule::Schedule;
