//! The two-dimensional device mesh of HSDP. Plain FSDP has one replica, and DDP one shard.

use std::rc::Rc;

use comm::Collectives;

/// The model is sharded among the ranks of `shards`, and the ranks of `replicas` hold the same shard.
pub struct Mesh {
    pub shards: Rc<dyn Collectives>,
    pub replicas: Rc<dyn Collectives>,
    /// Whether a unit is freed after its forward pass and all-gathered again for its backward pass.
    pub reshard_after_forward: bool,
}
