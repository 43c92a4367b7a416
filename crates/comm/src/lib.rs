//! How the ranks of a job find each other and exchange data. Nothing here knows about models.

mod alone;
mod collectives;
mod identity;
mod meeting;
mod shared;

pub use alone::Alone;
pub use collectives::{Collectives, Pending};
pub use identity::Identity;
pub use meeting::{Meeting, PeerLost};
pub use shared::SharedMemory;
