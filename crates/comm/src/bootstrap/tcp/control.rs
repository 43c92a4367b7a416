//! The connection that a rank keeps once it has been admitted, for small gathers and for news of a failure.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::wire::{Connection, Message, frame, printable};
use super::{AdmissionConfig, MasterAddress, RemoteFailure, client};
use crate::Identity;

/// How long a failing rank waits to hear which failure came first, and how long one that has heard may take to end.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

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
        thread::Builder::new().name("control".into()).spawn(move || {
            let Err(failure) = read_replies(connection, &sender, &host) else { return };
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
        let start = Instant::now();
        while self.check().is_ok() && start.elapsed() < SHUTDOWN_GRACE {
            thread::sleep(Duration::from_millis(5));
        }
        self.check().err()
    }

    fn request(&self, message: &Message, timeout: Duration) -> Result<Message> {
        let replies = self.replies.lock().unwrap_or_else(PoisonError::into_inner);
        // If this fails, so does the reading thread, which knows more.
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

fn read_replies(
    mut connection: Connection,
    replies: &Sender<Message>,
    host: &str,
) -> Result<(), RemoteFailure> {
    let lost = |error| RemoteFailure::loss(0, host, &error);
    loop {
        match connection.take().map_err(lost)? {
            None => connection.fill().map_err(lost)?,
            Some(Message::Ended(failure)) => return Err(failure),
            Some(Message::Done) => {
                _ = replies.send(Message::Done);
                return Ok(());
            }
            Some(answer) => _ = replies.send(answer),
        }
    }
}
