//! A rank among its peers: its device, its process groups, and how the ranks reach one decision.

pub(crate) mod cluster;
pub(crate) mod consensus;
pub(crate) mod devices;
pub(crate) mod gpus;
pub(crate) mod stop;
