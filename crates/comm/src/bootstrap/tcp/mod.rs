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
use std::io::{self, ErrorKind, Write};
use std::net::{Shutdown, TcpStream};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

pub use address::MasterAddress;
use anyhow::{Result, bail, ensure};
pub use handshake::Verifier;
pub use secret::{Secret, remove_stale_secrets};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use wire::{Connection, Message, frame, printable};

use crate::Identity;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// After this long at the rendezvous, a machine says what it is waiting for.
const WARN_AFTER: Duration = Duration::from_secs(30);
/// How long a rank waits before it connects again, or looks a name up again.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// How long a failing rank waits to hear which failure came first, and how long one that has heard may take to end.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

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
    #[serde(rename = "is_loss")]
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

/// A rank's connection to the server. To the other ranks, dropping it before [`ControlConnection::finish`] is the same
/// as dying.
pub(crate) struct ControlConnection {
    stream: TcpStream,
    world_size: usize,
    /// The lock is held from a request until its reply.
    replies: Mutex<Receiver<Message>>,
    state: Arc<SharedState>,
}

#[derive(Default)]
struct SharedState {
    failure: OnceLock<RemoteFailure>,
    is_leaving: AtomicBool,
}

impl ControlConnection {
    /// Returns once all ranks have called it. If the job ends elsewhere and this rank does not soon leave, being
    /// busy or stuck inside a library, another thread calls `abort`.
    pub(crate) fn open(
        address: &MasterAddress,
        identity: &Identity,
        config: &AdmissionConfig,
        abort: impl FnOnce(RemoteFailure) + Send + 'static,
    ) -> Result<Self> {
        let connection = client::join(address, identity, config)?;
        let stream = connection.stream.try_clone()?;
        let state = Arc::<SharedState>::default();
        let (sender, replies) = mpsc::channel();
        let (host, shared) = (address.host.clone(), state.clone());
        thread::Builder::new().name("link".into()).spawn(move || {
            let Err(failure) = listen(connection, &sender, &host) else { return };
            shared.failure.get_or_init(|| failure.clone());
            drop(sender);
            thread::sleep(SHUTDOWN_GRACE);
            if !shared.is_leaving.load(Relaxed) {
                abort(failure);
            }
        })?;
        Ok(Self { stream, world_size: config.world_size, replies: Mutex::new(replies), state })
    }

    /// Fails if the job has ended elsewhere. It never waits.
    pub(crate) fn check(&self) -> Result<(), RemoteFailure> {
        self.state.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Returns every rank's `value`, by rank.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        timeout: Duration,
    ) -> Result<Vec<T>> {
        match self.request(&Message::Gather(serde_json::to_value(value)?), timeout)? {
            Message::Gathered(values) if values.len() == self.world_size => {
                Ok(values.into_iter().map(serde_json::from_value).collect::<Result<_, _>>()?)
            }
            _ => bail!("rank 0 sent an unexpected message"),
        }
    }

    /// Returns once all ranks have called it.
    pub(crate) fn finish(&self, timeout: Duration) -> Result<()> {
        ensure!(self.request(&Message::Done, timeout)? == Message::Done, "rank 0 sent an unexpected message");
        Ok(())
    }

    /// Tells the others `cause`, if this rank has one of its own, and returns the job's first failure.
    pub(crate) fn fail(&self, cause: Option<&str>) -> Option<RemoteFailure> {
        self.state.is_leaving.store(true, Relaxed);
        if let Some(cause) = cause {
            _ = (&self.stream).write_all(&frame(&Message::Failed(printable(cause))));
        }
        let start = std::time::Instant::now();
        while self.check().is_ok() && start.elapsed() < SHUTDOWN_GRACE {
            thread::sleep(Duration::from_millis(5));
        }
        self.check().err()
    }

    fn request(&self, message: &Message, timeout: Duration) -> Result<Message> {
        let replies = self.replies.lock().unwrap_or_else(PoisonError::into_inner);
        // If this fails, so does the listening thread, which knows more.
        _ = (&self.stream).write_all(&frame(message));
        match replies.recv_timeout(timeout) {
            Ok(answer) => Ok(answer),
            Err(RecvTimeoutError::Timeout) => {
                bail!("a rank did not answer within {timeout:?}; if it is only slow, raise --ddp_timeout")
            }
            Err(RecvTimeoutError::Disconnected) => {
                self.check()?;
                bail!("the other ranks have left")
            }
        }
    }
}

impl Drop for ControlConnection {
    fn drop(&mut self) {
        self.state.is_leaving.store(true, Relaxed);
        _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn listen(mut connection: Connection, replies: &Sender<Message>, host: &str) -> Result<(), RemoteFailure> {
    let lost = |error| RemoteFailure::loss(0, host, &error);
    loop {
        match connection.take().map_err(lost)? {
            None => connection.fill().map_err(lost)?,
            Some(Message::Ended(failure)) => return Err(failure),
            Some(Message::Done) => return Ok(_ = replies.send(Message::Done)),
            Some(answer) => _ = replies.send(answer),
        }
    }
}
