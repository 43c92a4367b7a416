//! Starts a job's ranks and watches them.

mod control_file;
pub(crate) mod launcher;
pub(crate) mod rank;
mod signals;
pub(crate) mod upload;
