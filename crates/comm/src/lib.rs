//! How the ranks of a job find each other and exchange data. Nothing here knows about models.
//!
//! [`Collectives`] is the contract. `transport/` implements it, `bootstrap/` connects the ranks, and [`Peers`] joins
//! the two into process groups.

mod bootstrap;
mod collectives;
mod peers;
mod rank_groups;
mod transport;

pub use bootstrap::identity::{Identity, LauncherKind};
pub use bootstrap::local::{LocalRendezvous, PeerLost};
pub use bootstrap::tcp::{
    Fingerprint, MasterAddress, RemoteFailure, Secret, Verifier, remove_stale_secrets, wire,
};
pub use collectives::{Collectives, Pending};
pub use peers::{Peers, RendezvousConfig};
pub use rank_groups::RankGroups;
pub use transport::dry::{DryCollectives, Transport};
pub use transport::shm::SharedMemory;
pub use transport::single_rank::SingleRank;
