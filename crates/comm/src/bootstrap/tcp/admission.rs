//! Admits the ranks to the job. Until a client has proved the secret, nothing that it does ends the wait.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::poll::{Client, readable, watch};
use super::secret::SecretFile;
use super::wire::{Connection, MAX_RANK_MESSAGE, Message, frame, printable};
use super::{AdmissionConfig, Fingerprint, VERSION, Verifier, WARN_AFTER, listen};

/// This many clients beyond the world size may be in the handshake at once. A rank that is dropped connects again.
const MAX_EXTRA_PENDING: usize = 64;
/// Each different refusal is also a warning on rank 0's machine, up to this many.
const MAX_REFUSAL_WARNINGS: usize = 8;

/// The server's listeners and secret. Dropping it closes the port and removes the secret.
pub(super) struct Endpoint {
    pub(super) listeners: Vec<TcpListener>,
    pub(super) secret_file: SecretFile,
    /// The port, if it was published in torchrun's store.
    pub(super) published_port: Option<u16>,
}

struct PendingClient {
    client: Client,
    verifier: Verifier,
}

pub(super) struct Admission<'a> {
    config: &'a AdmissionConfig,
    /// The admitted clients, by rank.
    members: Vec<Option<Client>>,
    /// The clients that have not said who they are, oldest first.
    pending_clients: VecDeque<PendingClient>,
    refusals: Vec<String>,
    /// The last client to say that it cannot read the secret. Anyone can say so.
    without_secret: Option<IpAddr>,
}

impl<'a> Admission<'a> {
    pub(super) fn new(config: &'a AdmissionConfig) -> Self {
        let members = (0..config.world_size).map(|_| None).collect();
        Self { config, members, pending_clients: VecDeque::new(), refusals: Vec::new(), without_secret: None }
    }

    pub(super) fn admit_all(&mut self, endpoint: Endpoint) -> Result<()> {
        endpoint.listeners.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
        let place = listen::describe(&endpoint.listeners)?;
        let (start, timeout, mut warned) = (Instant::now(), self.config.timeout, false);
        while let Some(absent) = self.absent() {
            if start.elapsed() >= timeout {
                let causes = self.refusals.last().cloned().into_iter().chain(self.unshared_folder());
                let causes: String = causes.map(|cause| format!("; {cause}")).collect();
                bail!(
                    "{absent} did not come to the rendezvous within {timeout:?} (--ddp_timeout){causes}. {place}"
                );
            }
            if start.elapsed() > WARN_AFTER && !std::mem::replace(&mut warned, true) {
                (self.config.warn)(&format!("still waiting for {absent}. {place}"));
            }
            self.poll_once(&endpoint)?;
        }
        Ok(())
    }

    /// Waits a moment, and serves each socket that is ready.
    fn poll_once(&mut self, endpoint: &Endpoint) -> Result<()> {
        let pending_clients = self.pending_clients.iter().map(|pending| &pending.client);
        let clients = self.members.iter().flatten().chain(pending_clients).map(watch);
        let listeners = endpoint.listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN));
        let mut ready = readable(clients.chain(listeners), Some(Duration::from_millis(100)))?.into_iter();
        // A member has nothing to say yet, so it has left. Its place is free for a second try.
        for member in &mut self.members {
            member.take_if(|_| ready.next() == Some(true));
        }
        for pending in std::mem::take(&mut self.pending_clients) {
            if ready.next() == Some(true) {
                self.handle(pending)
            } else {
                self.pending_clients.push_back(pending)
            }
        }
        for listener in &endpoint.listeners {
            if ready.next() == Some(true) {
                self.accept(listener, endpoint)?;
            }
        }
        Ok(())
    }

    fn accept(&mut self, listener: &TcpListener, endpoint: &Endpoint) -> Result<()> {
        match listener.accept() {
            Ok((stream, from)) => {
                if let Ok(connection) =
                    Connection::new(stream, MAX_RANK_MESSAGE, self.config.keepalive_timeout())
                {
                    let client = Client { connection, host: from.ip().to_canonical() };
                    let verifier = Verifier::new(&endpoint.secret_file.secret, endpoint.published_port);
                    self.pending_clients.push_back(PendingClient { client, verifier });
                }
            }
            Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                if self.pending_clients.is_empty() {
                    bail!(
                        "rank 0 needs a socket for each of {} ranks; raise `ulimit -n`",
                        self.members.len()
                    );
                }
                self.make_room();
            }
            // The client gave up first.
            Err(_) => {}
        }
        if self.pending_clients.len() > self.members.len() + MAX_EXTRA_PENDING {
            self.make_room();
        }
        Ok(())
    }

    /// Drops the oldest connection of the host that has the most, so that a flood from one host displaces no other.
    fn make_room(&mut self) {
        let mut by_host = HashMap::<IpAddr, usize>::new();
        for pending in &self.pending_clients {
            *by_host.entry(pending.client.host).or_default() += 1;
        }
        let most = by_host.values().max();
        if let Some(oldest) =
            self.pending_clients.iter().position(|pending| by_host.get(&pending.client.host) == most)
        {
            self.pending_clients.remove(oldest);
        }
    }

    /// A client that does not follow the protocol is dropped with no reply.
    fn handle(&mut self, PendingClient { mut client, mut verifier }: PendingClient) {
        if client.connection.fill().is_err() {
            return;
        }
        while let Ok(message) = client.connection.take() {
            match message {
                None => return self.pending_clients.push_back(PendingClient { client, verifier }),
                Some(Message::Hello { version, world_size, rank, fingerprints })
                    if verifier.is_authenticated() =>
                {
                    return match self.refusal_reason(&version, world_size, rank, &fingerprints) {
                        None => self.members[rank] = Some(client),
                        Some(reason) => self.refuse(&client, reason),
                    };
                }
                Some(Message::Hello { .. }) => {
                    let reason = "it proved no secret; run the same version of shardtune on all machines";
                    _ = client.connection.send(&frame(&Message::Refused(reason.into())));
                    return;
                }
                Some(Message::NoSecret) => return self.note_missing_secret(client.host),
                Some(message) => match verifier.handle(&message) {
                    Ok(Some(reply)) => _ = client.connection.send(&frame(&reply)),
                    Ok(None) => {}
                    Err(_) => return,
                },
            }
        }
    }

    /// It warns only once, so that an unknown client cannot fill the log.
    fn note_missing_secret(&mut self, host: IpAddr) {
        let is_first = self.without_secret.replace(host).is_none();
        if let Some(warning) = self.unshared_folder().filter(|_| is_first) {
            (self.config.warn)(&warning);
        }
    }

    fn unshared_folder(&self) -> Option<String> {
        Some(format!(
            "{} cannot read the job's secret. If that is one of the job's machines, --output_dir {} is not shared: \
             choose a folder that all machines mount",
            self.without_secret?,
            self.config.shared_dir.display()
        ))
    }

    fn refusal_reason(
        &self,
        version: &str,
        world_size: usize,
        rank: usize,
        fingerprints: &[Fingerprint],
    ) -> Option<String> {
        if version != VERSION {
            return Some(format!(
                "it runs version {} of shardtune, and rank 0 runs {VERSION}",
                printable(version)
            ));
        }
        if world_size != self.members.len() {
            return Some(format!("it counts {world_size} ranks, and rank 0 counts {}", self.members.len()));
        }
        if let Some(names) = Fingerprint::differences(&self.config.fingerprints, fingerprints) {
            return Some(format!("it differs from rank 0 in {names}"));
        }
        match self.members.get(rank) {
            Some(None) => None,
            Some(Some(holder)) => Some(format!(
                "rank {rank} has come already, from {}; each machine needs its own --machine_rank",
                holder.host
            )),
            None => Some(format!("the job has no rank {rank}")),
        }
    }

    fn refuse(&mut self, client: &Client, reason: String) {
        let refusal = format!("{} was refused: {reason}", client.host);
        if self.refusals.len() < MAX_REFUSAL_WARNINGS && !self.refusals.contains(&refusal) {
            (self.config.warn)(&refusal);
            self.refusals.push(refusal);
        }
        _ = client.connection.send(&frame(&Message::Refused(reason)));
    }

    /// Names the ranks that have not arrived, as in "rank 2 and 5 more".
    fn absent(&self) -> Option<String> {
        let mut absent = (0..self.members.len()).filter(|&rank| self.members[rank].is_none());
        Some(match (absent.next()?, absent.count()) {
            (first, 0) => format!("rank {first}"),
            (first, more) => format!("rank {first} and {more} more"),
        })
    }

    pub(super) fn into_members(self) -> impl Iterator<Item = Client> {
        self.members.into_iter().flatten()
    }
}
