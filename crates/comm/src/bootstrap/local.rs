//! The rendezvous of one machine's ranks. They connect, receive what local rank 0 prepared, and notice when one ends.
//!
//! Local rank 0, the leader, listens on an abstract Unix socket named for the job, so no file is left behind. Each rank
//! also makes a liveness pipe, and every other rank gets the reading end. The kernel closes the writing end however the
//! rank ends, so one `poll` tells who is gone.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use super::unix_messages::{receive, send};
use crate::Identity;

/// This rank failed only because another one ended. The cause worth showing is that rank's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerLost {
    pub local_rank: usize,
}

impl fmt::Display for PeerLost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of this machine ended before the job was done", self.local_rank)
    }
}

impl std::error::Error for PeerLost {}

/// One rank's connections to the others on its machine. To them, dropping it is the same as dying.
#[derive(Debug)]
pub struct LocalRendezvous {
    is_leader: bool,
    /// The leader's sockets to local ranks 1, 2, ..., or a follower's one socket to the leader.
    sockets: Vec<UnixStream>,
    /// The reading ends, by local rank.
    liveness_pipes: Vec<OwnedFd>,
    own_pipe: PipeWriter,
    lost: OnceLock<PeerLost>,
}

impl LocalRendezvous {
    /// Returns once all ranks of this machine have called it, which they must do within `timeout`.
    /// Call it before any slow work.
    pub fn open(identity: &Identity, timeout: Duration) -> Result<Self> {
        let (reader, own_pipe) = io::pipe()?;
        let deadline = Instant::now() + timeout;
        let (sockets, liveness_pipes) = match identity {
            Identity { local_size: 1, .. } => (Vec::new(), vec![reader.into()]),
            Identity { local_rank: 0, .. } => accept_followers(identity, reader.into(), deadline)?,
            _ => connect_to_leader(identity, reader.into(), deadline)?,
        };
        Ok(Self {
            is_leader: identity.local_rank == 0,
            sockets,
            liveness_pipes,
            own_pipe,
            lost: OnceLock::new(),
        })
    }

    /// Sends `message` and `files` to every other rank's [`LocalRendezvous::receive`]. Only local rank 0 calls it.
    pub fn broadcast(&self, message: &[u8], files: &[BorrowedFd<'_>]) -> Result<()> {
        self.check()?;
        for (socket, local_rank) in self.sockets.iter().zip(1..) {
            send(socket, message, files).map_err(|error| self.diagnose(error, local_rank))?;
        }
        Ok(())
    }

    /// Sleeps, with no deadline, until local rank 0 broadcasts or any rank ends. Only the other ranks call it.
    pub fn receive(&self) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        let socket = &self.sockets[0];
        let mut watched = self.watched_pipes();
        watched.push(PollFd::new(socket, PollFlags::IN));
        retry_on_intr(|| poll(&mut watched, None))?;
        if watched[self.liveness_pipes.len()].revents().is_empty() {
            self.check()?;
        }
        receive(socket).map_err(|error| self.diagnose(error, 0))
    }

    /// Returns every rank's `message`, by local rank. All ranks of this machine call it.
    pub(crate) fn gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        if !self.is_leader {
            send(&self.sockets[0], message, &[]).map_err(|error| self.diagnose(error, 0))?;
            return Ok(serde_json::from_slice(&self.receive()?.0)?);
        }
        let mut all = vec![message.to_vec()];
        for (socket, local_rank) in self.sockets.iter().zip(1..) {
            all.push(receive(socket).map_err(|error| self.diagnose(error, local_rank))?.0);
        }
        self.broadcast(&serde_json::to_vec(&all)?, &[])?;
        Ok(all)
    }

    /// Fails if a rank of this machine has ended. It costs one system call and never waits.
    ///
    /// A rank that has finished its work also counts, so a caller that is waiting for something must
    /// look at it once more before giving up.
    pub fn check(&self) -> Result<(), PeerLost> {
        let mut watched = self.watched_pipes();
        retry_on_intr(|| poll(&mut watched, Some(&Timespec::default()))).ok();
        let ended = watched.iter().enumerate().filter(|(_, pipe)| pipe.revents().contains(PollFlags::HUP));
        let is_secondary =
            |rank: usize| rustix::io::ioctl_fionread(&self.liveness_pipes[rank]).is_ok_and(|n| n > 0);
        match ended.map(|(rank, _)| rank).min_by_key(|&rank| is_secondary(rank)) {
            Some(local_rank) => Err(self.record_loss(local_rank)),
            None => Ok(()),
        }
    }

    /// No event is asked for: a hang-up is always reported, and a byte in the pipe must not wake anyone.
    fn watched_pipes(&self) -> Vec<PollFd<'_>> {
        self.liveness_pipes.iter().map(|pipe| PollFd::new(pipe, PollFlags::empty())).collect()
    }

    /// Leaves a byte in this rank's pipe, so that the others do not take its end for the first cause.
    fn record_loss(&self, local_rank: usize) -> PeerLost {
        *self.lost.get_or_init(|| {
            (&self.own_pipe).write_all(&[0]).ok();
            PeerLost { local_rank }
        })
    }

    fn diagnose(&self, error: io::Error, local_rank: usize) -> anyhow::Error {
        if !hung_up(&error) {
            return error.into();
        }
        self.check().err().unwrap_or_else(|| self.record_loss(local_rank)).into()
    }
}

type Connections = (Vec<UnixStream>, Vec<OwnedFd>);

fn accept_followers(identity: &Identity, liveness_pipe: OwnedFd, deadline: Instant) -> Result<Connections> {
    let listener = UnixListener::bind_addr(&address(identity)?)
        .with_context(|| format!("another live job on this machine is also named {:?}", identity.job_id))?;
    let mut followers: Vec<Option<(UnixStream, OwnedFd)>> = (1..identity.local_size).map(|_| None).collect();
    while let Some(absent) = followers.iter().position(Option::is_none) {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?;
        let ready = retry_on_intr(|| poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&left)))?;
        ensure!(
            ready > 0,
            "rank {} of the {} on this machine did not start in time",
            absent + 1,
            identity.local_size
        );
        let (socket, _) = listener.accept()?;
        if !is_same_user(&socket)? {
            continue;
        }
        let (hello, mut files) = receive(&socket).map_err(|error| lost_or(error, absent + 1))?;
        let local_rank = hello.try_into().map_or(0, usize::from_le_bytes);
        match (local_rank.checked_sub(1).and_then(|index| followers.get_mut(index)), files.pop()) {
            (Some(place @ None), Some(liveness_pipe)) => *place = Some((socket, liveness_pipe)),
            _ => bail!("job {:?} has no free place for a rank {local_rank} on this machine", identity.job_id),
        }
    }

    let (sockets, mut liveness_pipes): Connections = followers.into_iter().flatten().unzip();
    liveness_pipes.insert(0, liveness_pipe);
    let borrowed: Vec<_> = liveness_pipes.iter().map(AsFd::as_fd).collect();
    for (socket, local_rank) in sockets.iter().zip(1..) {
        send(socket, &[], &borrowed).map_err(|error| lost_or(error, local_rank))?;
    }
    Ok((sockets, liveness_pipes))
}

fn connect_to_leader(identity: &Identity, liveness_pipe: OwnedFd, deadline: Instant) -> Result<Connections> {
    let address = address(identity)?;
    let socket = loop {
        match UnixStream::connect_addr(&address) {
            Ok(socket) => break socket,
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
            Err(error) => return Err(error).context("rank 0 of this machine did not start in time"),
        }
    };
    ensure!(is_same_user(&socket)?, "another user's process holds the socket of job {:?}", identity.job_id);
    let (_, liveness_pipes) = send(&socket, &identity.local_rank.to_le_bytes(), &[liveness_pipe.as_fd()])
        .and_then(|()| receive(&socket))
        .map_err(|error| lost_or(error, 0))?;
    Ok((vec![socket], liveness_pipes))
}

/// The job's id is hashed, because a socket's name has at most 107 bytes.
fn address(identity: &Identity) -> io::Result<SocketAddr> {
    let mut hasher = DefaultHasher::new();
    (rustix::process::geteuid().as_raw(), &identity.job_id).hash(&mut hasher);
    SocketAddr::from_abstract_name(format!("shardtune-{:016x}", hasher.finish()))
}

/// An abstract socket has no permissions of its own.
fn is_same_user(socket: &UnixStream) -> io::Result<bool> {
    Ok(rustix::net::sockopt::socket_peercred(socket)?.uid == rustix::process::geteuid())
}

fn hung_up(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}

fn lost_or(error: io::Error, local_rank: usize) -> anyhow::Error {
    if hung_up(&error) { PeerLost { local_rank }.into() } else { error.into() }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::thread;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    fn identity(rank: usize, ranks: usize, job_id: &str) -> Identity {
        Identity::on_one_machine(rank, ranks, &format!("{job_id} {}", std::process::id()))
    }

    fn open_all(ranks: usize, job_id: &'static str) -> Vec<LocalRendezvous> {
        let open = |rank| {
            thread::spawn(move || {
                LocalRendezvous::open(&identity(rank, ranks, job_id), Duration::from_secs(60))
            })
        };
        let threads: Vec<_> = (0..ranks).map(open).collect();
        threads.into_iter().map(|thread| thread.join().unwrap().unwrap()).collect()
    }

    #[test]
    fn followers_get_the_message_and_the_files() {
        let ranks = open_all(4, "hand out");
        let message: Vec<u8> = (0..1_000_000).map(|i| (i % 251) as u8).collect();
        let files = [0, 1].map(|_| File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap()));
        thread::scope(|scope| {
            for (follower, rank) in ranks[1..].iter().zip(1u8..) {
                let message = &message;
                scope.spawn(move || {
                    let (received, mut files) = follower.receive().unwrap();
                    assert_eq!((&received, files.len()), (message, 2));
                    File::from(files.remove(1)).write_all_at(&[rank], rank.into()).unwrap();
                });
            }
            ranks[0].broadcast(&message, &files.each_ref().map(AsFd::as_fd)).unwrap();
        });
        let mut written = [0; 4];
        files[1].read_exact_at(&mut written, 0).unwrap();
        assert_eq!(written, [0, 1, 2, 3]);
        assert!(ranks.iter().all(|rendezvous| rendezvous.check().is_ok()));
    }

    #[test]
    fn everyone_names_the_first_rank_to_end() {
        let [leader, waiting, late, first] = open_all(4, "first cause").try_into().unwrap();
        let lost = PeerLost { local_rank: 3 };
        let waiting = thread::spawn(move || waiting.receive().unwrap_err());
        drop(first);
        assert_eq!(waiting.join().unwrap().downcast_ref(), Some(&lost));
        assert_eq!(leader.broadcast(b"plan", &[]).unwrap_err().downcast_ref(), Some(&lost));
        drop(leader);
        assert_eq!(late.check(), Err(lost));
    }

    #[test]
    fn a_follower_stops_waiting_when_the_leader_ends() {
        let [leader, follower] = open_all(2, "host ends").try_into().unwrap();
        drop(leader);
        assert_eq!(follower.receive().unwrap_err().downcast_ref(), Some(&PeerLost { local_rank: 0 }));
    }

    #[test]
    fn ranks_of_different_jobs_do_not_meet() {
        let timeout = Duration::from_millis(100);
        let follower = thread::spawn(move || LocalRendezvous::open(&identity(1, 2, "one job"), timeout));
        let leader = LocalRendezvous::open(&identity(0, 2, "another job"), timeout);
        assert!(leader.unwrap_err().to_string().contains("rank 1 of the 2"));
        assert!(follower.join().unwrap().unwrap_err().to_string().contains("rank 0"));
    }
}
