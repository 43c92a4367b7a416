//! How the ranks of a job find each other and exchange data. Nothing here knows about models.

mod identity;
mod meeting;

pub use identity::Identity;
pub use meeting::{Meeting, PeerLost};
