//! A rank among its peers: its device and memory, its process groups, and how the ranks reach one decision.

pub(crate) mod capacity;
pub(crate) mod cluster;
pub(crate) mod consensus;
pub(crate) mod devices;
pub(crate) mod gpus;
pub(crate) mod host_memory;
pub(crate) mod stop;
