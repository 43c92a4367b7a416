//! How the ranks of a job find each other and exchange data. Nothing here knows about models.

mod alone;
mod collectives;
mod identity;
mod meeting;
#[cfg_attr(not(feature = "mpi"), path = "without_mpi.rs")]
mod mpi;
mod partition;
mod peers;
mod rendezvous;
mod shared;

pub use alone::Alone;
pub use collectives::{Collectives, Pending};
pub use identity::{Identity, Starter};
pub use meeting::{Meeting, PeerLost};
pub use partition::Partition;
pub use peers::{Peers, Rendezvous};
pub use rendezvous::{Address, Fact, Fault, Secret, Verifier, remove_stale_secrets, wire};
pub use shared::SharedMemory;
