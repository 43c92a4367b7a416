//! How a process learns its rank and finds the job's other ranks. No tensor passes through here.

pub(crate) mod identity;
pub(crate) mod local;
pub(crate) mod tcp;
mod unix_messages;
