//! The TCP rendezvous, through which the ranks of several machines find each other and learn of the first failure. No
//! tensor passes this way.
//!
//! Every rank keeps one TCP connection to the server, a thread of rank 0.
//!
//! ```text
//! rank                       server
//!  ClientNonce ─────────────► Challenge; see `handshake`
//!  Proof, Hello ────────────► Refused, or Welcome once all are there; the port is then closed
//!  Gather(value) ───────────► Gathered(all values), any number of times
//!  Done ────────────────────► Done, once all are
//!  Failed, or a lost socket ► Ended(failure), to all
//! ```

mod address;
mod admission;
mod client;
mod control;
mod handshake;
mod listen;
mod poll;
mod secret;
mod server;
#[cfg(test)]
mod tests;
mod torch_store;
pub mod wire;

use std::fmt;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

pub use address::MasterAddress;
pub(crate) use control::ControlConnection;
pub use handshake::Verifier;
pub use secret::{Secret, remove_stale_secrets};
use serde::{Deserialize, Serialize};
use wire::printable;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// After this long at the rendezvous, a machine says what it is waiting for.
const WARN_AFTER: Duration = Duration::from_secs(30);
/// How long a rank waits before it connects again, or looks a name up again.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// Something that must be the same on all machines. Only a digest travels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    name: String,
    digest: u64,
}

impl Fingerprint {
    /// `name` completes the sentence "it differs in ...".
    pub fn new(name: impl Into<String>, value: &impl Serialize) -> Self {
        let value = serde_json::to_vec(value).expect("a fingerprinted value is plain data");
        Self { name: name.into(), digest: twox_hash::XxHash3_64::oneshot(&value) }
    }

    /// Returns the names of those of `ours` that `theirs` lack or contradict, if there are any.
    pub fn differences(ours: &[Self], theirs: &[Self]) -> Option<String> {
        let names: Vec<_> = ours
            .iter()
            .filter(|fingerprint| !theirs.contains(fingerprint))
            .map(|fingerprint| &*fingerprint.name)
            .collect();
        (!names.is_empty()).then(|| printable(&names.join(", ")))
    }
}

/// A failure on another rank that ended the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteFailure {
    pub(crate) rank: Option<usize>,
    /// Whether a rank vanished, rather than failed and said why.
    pub is_rank_lost: bool,
    text: String,
}

impl RemoteFailure {
    fn loss(rank: usize, host: &str, error: &io::Error) -> Self {
        let text = match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                format!(
                    "rank {rank}, on {host}, ended before the job was done; that machine's output may say why"
                )
            }
            _ => format!(
                "lost contact with rank {rank}, on {host}: {error}. That machine or the network is down"
            ),
        };
        Self { rank: Some(rank), is_rank_lost: true, text }
    }
}

impl fmt::Display for RemoteFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.text))
    }
}

impl std::error::Error for RemoteFailure {}

/// What the server checks before it admits a rank, and how long it waits.
#[derive(Clone)]
pub(crate) struct AdmissionConfig {
    pub(crate) world_size: usize,
    pub(crate) fingerprints: Vec<Fingerprint>,
    /// The folder that holds the secret.
    pub(crate) shared_dir: PathBuf,
    pub(crate) timeout: Duration,
    pub(crate) warn: fn(&str),
}

impl AdmissionConfig {
    /// Returns how long a machine may be unreachable. It is less than a collective may take, so that the cause is
    /// named.
    fn keepalive_timeout(&self) -> Duration {
        (self.timeout / 2).clamp(Duration::from_secs(2), Duration::from_secs(60))
    }
}
