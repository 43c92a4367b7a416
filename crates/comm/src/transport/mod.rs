//! The implementations of [`Collectives`](crate::Collectives), except NCCL's, which is in the `cuda` crate.

mod all_reduce;
pub(crate) mod dry;
#[cfg_attr(not(feature = "mpi"), path = "without_mpi.rs")]
pub(crate) mod mpi;
pub(crate) mod shm;
pub(crate) mod single_rank;
