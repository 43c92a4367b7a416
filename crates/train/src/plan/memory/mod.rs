//! The memory plan: what a job needs on each rank, and how the job shrinks until it fits.

mod dry_run;
mod fit;
#[cfg(test)]
mod tests;
mod usage;
mod workload;

pub(crate) use fit::MemoryPlan;
pub(crate) use usage::Usage;
pub(crate) use workload::{TokenBounds, Workload};
