//! How the ranks of several machines find each other, and learn of the first fault. No tensor passes this way.
//!
//! Every rank keeps one TCP connection to the *chair*, a thread of rank 0.
//!
//! ```text
//! rank                       chair
//!  Knock ───────────────────► Challenge; see `handshake`
//!  Proof, Hello ────────────► Refused, or Welcome once all are there; the port is then closed
//!  Share(value) ────────────► Shared(all values), any number of times
//!  Done ────────────────────► Done, once all are
//!  Failed, or a lost socket ► Ended(fault), to all
//! ```

mod address;
mod admission;
mod client;
mod handshake;
mod listen;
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
const REMINDER: Duration = Duration::from_secs(30);
/// How long a rank waits before it calls again, or looks a name up again.
const BETWEEN_TRIES: Duration = Duration::from_millis(200);
/// How long a failing rank waits to hear whose fault came first, and how long one that has heard may take to end.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// Something that must be the same on all machines. Only a digest travels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    name: String,
    digest: u64,
}

impl Fingerprint {
    /// `name` reads on from "it differs in".
    pub fn new(name: impl Into<String>, value: &impl Serialize) -> Self {
        let value = serde_json::to_vec(value).expect("a fact is plain data");
        Self { name: name.into(), digest: twox_hash::XxHash3_64::oneshot(&value) }
    }

    /// The names of `ours` that `theirs` do not bear out, if there are any.
    pub fn differences(ours: &[Self], theirs: &[Self]) -> Option<String> {
        let names: Vec<_> = ours
            .iter()
            .filter(|fingerprint| !theirs.contains(fingerprint))
            .map(|fingerprint| &*fingerprint.name)
            .collect();
        (!names.is_empty()).then(|| printable(&names.join(", ")))
    }
}

/// What ended the job, somewhere else.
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

/// On what a rank is admitted.
#[derive(Clone)]
pub(crate) struct Terms {
    pub(crate) world_size: usize,
    pub(crate) fingerprints: Vec<Fingerprint>,
    /// Where the secret lies.
    pub(crate) shared_dir: PathBuf,
    pub(crate) patience: Duration,
    pub(crate) warn: fn(&str),
}

impl Terms {
    /// How long a machine may be unreachable. It is less than a collective may take, so that the cause is named.
    fn silence(&self) -> Duration {
        (self.patience / 2).clamp(Duration::from_secs(2), Duration::from_secs(60))
    }
}

/// A rank's tie to all others. To them, dropping it before [`Link::finish`] is the same as dying.
pub(crate) struct Link {
    stream: TcpStream,
    world_size: usize,
    /// Held for a whole round.
    answers: Mutex<Receiver<Message>>,
    news: Arc<News>,
}

#[derive(Default)]
struct News {
    failure: OnceLock<RemoteFailure>,
    is_leaving: AtomicBool,
}

impl Link {
    /// Returns once all ranks have called it. If the job ends elsewhere and this rank does not soon leave, being
    /// busy or stuck inside a library, another thread calls `abandon`.
    pub(crate) fn open(
        address: &MasterAddress,
        identity: &Identity,
        terms: &Terms,
        abandon: impl FnOnce(RemoteFailure) + Send + 'static,
    ) -> Result<Self> {
        let connection = client::join(address, identity, terms)?;
        let (stream, news, (sender, answers)) =
            (connection.stream.try_clone()?, Arc::<News>::default(), mpsc::channel());
        let (host, shared) = (address.host.clone(), news.clone());
        thread::Builder::new().name("link".into()).spawn(move || {
            let Err(failure) = listen(connection, &sender, &host) else { return };
            shared.failure.get_or_init(|| failure.clone());
            drop(sender);
            thread::sleep(LAST_WORDS);
            if !shared.is_leaving.load(Relaxed) {
                abandon(failure);
            }
        })?;
        Ok(Self { stream, world_size: terms.world_size, answers: Mutex::new(answers), news })
    }

    /// Fails if the job has ended elsewhere. It never waits.
    pub(crate) fn check(&self) -> Result<(), RemoteFailure> {
        self.news.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Every rank's `value`, by rank.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        patience: Duration,
    ) -> Result<Vec<T>> {
        match self.ask(&Message::Share(serde_json::to_value(value)?), patience)? {
            Message::Shared(values) if values.len() == self.world_size => {
                Ok(values.into_iter().map(serde_json::from_value).collect::<Result<_, _>>()?)
            }
            _ => bail!("rank 0 spoke out of turn"),
        }
    }

    /// Returns once all ranks have called it.
    pub(crate) fn finish(&self, patience: Duration) -> Result<()> {
        ensure!(self.ask(&Message::Done, patience)? == Message::Done, "rank 0 spoke out of turn");
        Ok(())
    }

    /// Tells the others `cause`, if this rank has one of its own, and returns the job's first fault.
    pub(crate) fn fail(&self, cause: Option<&str>) -> Option<RemoteFailure> {
        self.news.is_leaving.store(true, Relaxed);
        if let Some(cause) = cause {
            _ = (&self.stream).write_all(&frame(&Message::Failed(printable(cause))));
        }
        let start = std::time::Instant::now();
        while self.check().is_ok() && start.elapsed() < LAST_WORDS {
            thread::sleep(Duration::from_millis(5));
        }
        self.check().err()
    }

    fn ask(&self, message: &Message, patience: Duration) -> Result<Message> {
        let answers = self.answers.lock().unwrap_or_else(PoisonError::into_inner);
        // If this fails, so does the listening thread, which knows more.
        _ = (&self.stream).write_all(&frame(message));
        match answers.recv_timeout(patience) {
            Ok(answer) => Ok(answer),
            Err(RecvTimeoutError::Timeout) => {
                bail!("a rank did not answer within {patience:?}; if it is only slow, raise --ddp_timeout")
            }
            Err(RecvTimeoutError::Disconnected) => {
                self.check()?;
                bail!("the other ranks have left")
            }
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.news.is_leaving.store(true, Relaxed);
        _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn listen(mut connection: Connection, answers: &Sender<Message>, host: &str) -> Result<(), RemoteFailure> {
    let lost = |error| RemoteFailure::loss(0, host, &error);
    loop {
        match connection.take().map_err(lost)? {
            None => connection.fill().map_err(lost)?,
            Some(Message::Ended(failure)) => return Err(failure),
            Some(Message::Done) => return Ok(_ = answers.send(Message::Done)),
            Some(answer) => _ = answers.send(answer),
        }
    }
}
