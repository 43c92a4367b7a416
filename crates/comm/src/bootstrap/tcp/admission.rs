//! How the chair admits the ranks. Until a caller has proved the secret, nothing that it does ends the wait.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::secret::SecretFile;
use super::server::{Caller, readable, watch};
use super::wire::{Connection, FROM_RANK, Message, frame, printable};
use super::{Fingerprint, REMINDER, Terms, VERSION, Verifier, listen};

/// Callers that may be in the handshake at once, beyond the ranks. A rank that is dropped calls again.
const STRANGERS: usize = 64;
/// Each different refusal is told on rank 0's machine too, up to this many.
const REFUSALS_TOLD: usize = 8;

/// The ways in. Dropping it closes the port and removes the secret.
pub(super) struct Entrance {
    pub(super) listeners: Vec<TcpListener>,
    pub(super) secret_file: SecretFile,
    /// The port, if it was published in torchrun's store.
    pub(super) published_port: Option<u16>,
}

struct Newcomer {
    caller: Caller,
    verifier: Verifier,
}

pub(super) struct Admission<'a> {
    terms: &'a Terms,
    /// By rank.
    members: Vec<Option<Caller>>,
    /// Those that have not said who they are, oldest first.
    newcomers: VecDeque<Newcomer>,
    refusals: Vec<String>,
    /// The last caller to say that it cannot read the secret. Anyone can say so.
    without_secret: Option<IpAddr>,
}

impl<'a> Admission<'a> {
    pub(super) fn new(terms: &'a Terms) -> Self {
        let members = (0..terms.world_size).map(|_| None).collect();
        Self { terms, members, newcomers: VecDeque::new(), refusals: Vec::new(), without_secret: None }
    }

    pub(super) fn admit_all(&mut self, entrance: Entrance) -> Result<()> {
        entrance.listeners.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
        let place = listen::describe(&entrance.listeners)?;
        let (start, patience, mut reminded) = (Instant::now(), self.terms.patience, false);
        while let Some(absent) = self.absent() {
            if start.elapsed() >= patience {
                let causes = self.refusals.last().cloned().into_iter().chain(self.unshared_folder());
                let causes: String = causes.map(|cause| format!("; {cause}")).collect();
                bail!(
                    "{absent} did not come to the rendezvous within {patience:?} (--ddp_timeout){causes}. {place}"
                );
            }
            if start.elapsed() > REMINDER && !std::mem::replace(&mut reminded, true) {
                (self.terms.warn)(&format!("still waiting for {absent}. {place}"));
            }
            self.attend(&entrance)?;
        }
        Ok(())
    }

    /// Waits a moment, and serves each socket that is ready.
    fn attend(&mut self, entrance: &Entrance) -> Result<()> {
        let newcomers = self.newcomers.iter().map(|newcomer| &newcomer.caller);
        let callers = self.members.iter().flatten().chain(newcomers).map(watch);
        let listeners = entrance.listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN));
        let mut ready = readable(callers.chain(listeners), Some(Duration::from_millis(100)))?.into_iter();
        // A member has nothing to say yet, so it has left. Its place is free for a second try.
        for member in &mut self.members {
            member.take_if(|_| ready.next() == Some(true));
        }
        for newcomer in std::mem::take(&mut self.newcomers) {
            if ready.next() == Some(true) {
                self.handle(newcomer)
            } else {
                self.newcomers.push_back(newcomer)
            }
        }
        for listener in &entrance.listeners {
            if ready.next() == Some(true) {
                self.accept(listener, entrance)?;
            }
        }
        Ok(())
    }

    fn accept(&mut self, listener: &TcpListener, entrance: &Entrance) -> Result<()> {
        match listener.accept() {
            Ok((stream, from)) => {
                if let Ok(connection) = Connection::new(stream, FROM_RANK, self.terms.silence()) {
                    let caller = Caller { connection, host: from.ip().to_canonical() };
                    let verifier = Verifier::new(&entrance.secret_file.secret, entrance.published_port);
                    self.newcomers.push_back(Newcomer { caller, verifier });
                }
            }
            Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                if self.newcomers.is_empty() {
                    bail!(
                        "rank 0 needs a socket for each of {} ranks; raise `ulimit -n`",
                        self.members.len()
                    );
                }
                self.make_room();
            }
            // The caller gave up first.
            Err(_) => {}
        }
        if self.newcomers.len() > self.members.len() + STRANGERS {
            self.make_room();
        }
        Ok(())
    }

    /// Drops the oldest call of the host that has the most, so that a flood from one host displaces no other.
    fn make_room(&mut self) {
        let mut calls = HashMap::<IpAddr, usize>::new();
        for newcomer in &self.newcomers {
            *calls.entry(newcomer.caller.host).or_default() += 1;
        }
        let most = calls.values().max();
        if let Some(oldest) = self.newcomers.iter().position(|new| calls.get(&new.caller.host) == most) {
            self.newcomers.remove(oldest);
        }
    }

    /// A caller that does not follow the protocol is dropped without a word.
    fn handle(&mut self, Newcomer { mut caller, mut verifier }: Newcomer) {
        if caller.connection.fill().is_err() {
            return;
        }
        while let Ok(message) = caller.connection.take() {
            match message {
                None => return self.newcomers.push_back(Newcomer { caller, verifier }),
                Some(Message::Hello { version, world_size, rank, fingerprints })
                    if verifier.is_authenticated() =>
                {
                    return match self.objection(&version, world_size, rank, &fingerprints) {
                        None => self.members[rank] = Some(caller),
                        Some(reason) => self.refuse(&caller, reason),
                    };
                }
                Some(Message::Hello { .. }) => {
                    let reason = "it proved no secret; run the same version of shardtune on all machines";
                    _ = caller.connection.send(&frame(&Message::Refused(reason.into())));
                    return;
                }
                Some(Message::NoSecret) => return self.note_missing_secret(caller.host),
                Some(message) => match verifier.handle(&message) {
                    Ok(Some(reply)) => _ = caller.connection.send(&frame(&reply)),
                    Ok(None) => {}
                    Err(_) => return,
                },
            }
        }
    }

    /// It warns only once, so that a stranger cannot fill the log.
    fn note_missing_secret(&mut self, host: IpAddr) {
        let is_first = self.without_secret.replace(host).is_none();
        if let Some(warning) = self.unshared_folder().filter(|_| is_first) {
            (self.terms.warn)(&warning);
        }
    }

    fn unshared_folder(&self) -> Option<String> {
        Some(format!(
            "{} cannot read the job's secret. If that is one of the job's machines, --output_dir {} is not shared: \
             choose a folder that all machines mount",
            self.without_secret?,
            self.terms.shared_dir.display()
        ))
    }

    fn objection(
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
        if let Some(names) = Fingerprint::differences(&self.terms.fingerprints, fingerprints) {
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

    fn refuse(&mut self, caller: &Caller, reason: String) {
        let refusal = format!("{} was turned away: {reason}", caller.host);
        if self.refusals.len() < REFUSALS_TOLD && !self.refusals.contains(&refusal) {
            (self.terms.warn)(&refusal);
            self.refusals.push(refusal);
        }
        _ = caller.connection.send(&frame(&Message::Refused(reason)));
    }

    /// As in "rank 2 and 5 more".
    fn absent(&self) -> Option<String> {
        let mut absent = (0..self.members.len()).filter(|&rank| self.members[rank].is_none());
        Some(match (absent.next()?, absent.count()) {
            (first, 0) => format!("rank {first}"),
            (first, more) => format!("rank {first} and {more} more"),
        })
    }

    pub(super) fn into_members(self) -> impl Iterator<Item = Caller> {
        self.members.into_iter().flatten()
    }
}
