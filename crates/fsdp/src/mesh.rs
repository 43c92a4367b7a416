//! The two-dimensional device mesh of HSDP. Plain FSDP has one replica, and DDP one shard.

use std::rc::Rc;

use comm::Collectives;

/// The model is sharded among the ranks of `shards`, and the ranks of `replicas` hold the same shard.
pub struct Mesh {
    pub shards: Rc<dyn Collectives>,
    pub replicas: Rc<dyn Collectives>,
    /// Whether a unit is freed after its forward pass and all-gathered again for its backward pass.
    pub reshard_after_forward: bool,
    /// This many units, from the last, stay gathered for good. They are all-gathered only after their weights change:
    /// once a step, and if they are frozen once a run.
    pub resident_units: usize,
    /// This many units, from the first, have their frozen shards in host memory beside a GPU, unless they stay gathered.
    /// An all-gather reads them there. With one shard there is none, so only tables that are looked up go there.
    pub offloaded_units: usize,
}
