//! Fits a job to its hardware: the memory and the time that a step needs, and the choices that trade one for the other.
//!
//! Both come from running the real engine on a device that only allocates and counts. So they follow the layers, the
//! objective, the optimizer and FSDP as those change.

mod dry_rank;
mod estimate;
mod memory;
mod refusal;
mod samples;
mod search;
#[cfg(test)]
mod tests;
mod usage;
mod workload;

pub(crate) use estimate::Estimate;
pub(crate) use samples::SampleBatches;
pub(crate) use search::Fit;
pub(crate) use usage::Usage;
use workload::TypicalStep;
pub(crate) use workload::{Choices, TokenBounds, Workload};
