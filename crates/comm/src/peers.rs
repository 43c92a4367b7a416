//! All ranks of a job, on however many machines, and the groups that they form.

use std::cell::OnceCell;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use kernels::Backend;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::mpi::{self, Mpi};
use crate::rendezvous::{Link, Terms};
use crate::{Address, Collectives, Fact, Fault, Identity, Meeting, Partition, PeerLost, SharedMemory};

/// What a job on several machines needs to know.
pub struct Rendezvous {
    pub address: Address,
    /// A folder that all machines share. Rank 0 makes it, and keeps the job's secret there until all ranks have come.
    pub folder: PathBuf,
    /// A rank whose facts are not rank 0's is turned away.
    pub facts: Vec<Fact>,
    pub warn: fn(&str),
    /// Whether the ranks are on CPUs. If MPI cannot be started, that is then said at once.
    pub needs_mpi: bool,
    /// If the job has ended elsewhere, and this rank is too busy to notice, another thread passes the cause to this
    /// and ends the process with status 1.
    pub last_words: fn(&str),
}

pub struct Peers {
    identity: Identity,
    meeting: Rc<Meeting>,
    /// `None` on one machine.
    link: Option<Arc<Link>>,
    /// By rank: its machine. They are numbered in the order of their lowest ranks.
    machines: Vec<usize>,
    timeout: Duration,
    mpi: OnceCell<Rc<Mpi>>,
}

impl Peers {
    /// Returns once all ranks have called it, which they must do within `timeout`: call it before any slow work.
    /// `rendezvous` is asked for only if the job has several machines.
    pub fn join(
        identity: &Identity,
        timeout: Duration,
        rendezvous: impl FnOnce() -> Result<Rendezvous>,
    ) -> Result<Self> {
        let mut peers = Self {
            identity: identity.clone(),
            meeting: Rc::new(Meeting::open(identity, timeout)?),
            link: None,
            machines: vec![0; identity.world_size],
            timeout,
            mpi: OnceCell::new(),
        };
        if identity.spans_machines() {
            peers.link_up(rendezvous()?)?;
        }
        Ok(peers)
    }

    fn link_up(
        &mut self,
        Rendezvous { mut address, folder, facts, needs_mpi, warn, last_words }: Rendezvous,
    ) -> Result<()> {
        if needs_mpi {
            mpi::check(&self.identity, &address)?;
        }
        // Host names prove nothing, since containers may share one. A machine is the ranks that have met on it.
        let host: usize = self.on_each_machine(|| Ok(self.identity.rank))?;
        if host > 0 {
            // Launchers pass one environment to all machines.
            address.listen_ip = None;
        }
        let terms =
            Terms { world_size: self.identity.world_size, facts, folder, patience: self.timeout, warn };
        let link = Link::open(&address, &self.identity, &terms, move |fault| abandon(&fault, last_words))?;
        let mut seen = Vec::new();
        let mut number = |host| {
            seen.iter().position(|&other| other == host).unwrap_or_else(|| {
                seen.push(host);
                seen.len() - 1
            })
        };
        self.machines = link.gather(&host, self.timeout)?.into_iter().map(&mut number).collect();
        self.link = Some(Arc::new(link));
        Ok(())
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// By rank: the number of its machine. Rank 0's is 0.
    pub fn machines(&self) -> &[usize] {
        &self.machines
    }

    /// The ranks of this machine.
    fn neighbours(&self) -> Vec<usize> {
        (0..self.machines.len())
            .filter(|&rank| self.machines[rank] == self.machines[self.identity.rank])
            .collect()
    }

    /// Local rank 0 does `work`, with no deadline, and all ranks of its machine get the result.
    pub fn on_each_machine<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.identity.local_rank > 0 {
            return Ok(serde_json::from_slice(&self.meeting.receive()?.0)?);
        }
        let value = work()?;
        self.meeting.hand_out(&serde_json::to_vec(&value)?, &[])?;
        Ok(value)
    }

    /// The `value` of each machine's first rank, by machine. It has no deadline, since one machine may still be
    /// downloading or tokenising, but it fails if any rank does.
    pub fn of_each_machine<T: Serialize + DeserializeOwned>(
        &self,
        value: impl FnOnce() -> Result<T>,
    ) -> Result<Vec<T>> {
        let Some(link) = &self.link else { return Ok(vec![value()?]) };
        let is_first = self.neighbours()[0] == self.identity.rank;
        let own = if is_first { vec![value()?] } else { Vec::new() };
        Ok(link.gather(&own, Duration::MAX)?.into_iter().flatten().collect())
    }

    /// Each group's first member makes what the others need to join it, such as NCCL's id. All ranks call it.
    pub fn from_first_member(
        &self,
        partition: &Partition,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let first = partition.group_of(self.identity.rank)[0];
        let own = if first == self.identity.rank { make()? } else { Vec::new() };
        let mut by_rank = match &self.link {
            Some(link) => link.gather(&own, self.timeout)?,
            None => self.meeting.gather(&own)?,
        };
        Ok(by_rank.swap_remove(first))
    }

    /// This rank's group among CPU ranks: over shared memory if no group leaves its machine, and otherwise over MPI.
    /// All ranks call it, with the same partition.
    pub fn cpu_group(&self, device: &Rc<dyn Backend>, partition: &Partition) -> Result<Rc<dyn Collectives>> {
        let members = partition.group_of(self.identity.rank);
        let Some(link) = self.link.as_ref().filter(|_| partition.spans(&self.machines)) else {
            let (file, place) = (self.shared_file(partition)?, partition.place_of(self.identity.rank));
            let group = SharedMemory::join(device.clone(), file, place, self.meeting.clone(), self.timeout)?;
            return Ok(Rc::new(group.among(members)));
        };
        let mpi = match self.mpi.get() {
            Some(mpi) => mpi.clone(),
            None => Mpi::start(&self.identity, &self.machines, link.clone(), self.timeout)?,
        };
        self.mpi.get_or_init(|| mpi).group(device.clone(), partition)
    }

    /// Local rank 0 makes a file for each group of this machine.
    fn shared_file(&self, partition: &Partition) -> Result<File> {
        let mut firsts: Vec<_> =
            self.neighbours().into_iter().map(|rank| partition.group_of(rank)[0]).collect();
        firsts.sort_unstable();
        firsts.dedup();
        let members = partition.group_of(self.identity.rank);
        let files: Vec<File> = if self.identity.local_rank > 0 {
            self.meeting.receive()?.1.into_iter().map(File::from).collect()
        } else {
            let files = firsts
                .iter()
                .map(|_| SharedMemory::create_file(members.len()))
                .collect::<Result<Vec<_>>>()?;
            self.meeting.hand_out(&[], &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
            files
        };
        let own = firsts.into_iter().zip(files).find(|(first, _)| *first == members[0]);
        Ok(own.context("no shared memory was handed over")?.1)
    }

    /// Ends a job in good order. All ranks call it.
    pub fn finish(&self) -> Result<()> {
        self.mpi.get().map_or(Ok(()), |mpi| mpi.finish())?;
        self.link.as_ref().map_or(Ok(()), |link| link.finish(self.timeout))
    }

    /// Tells the other machines of `error`, and returns what this rank should report: the job's first fault.
    pub fn fail(&self, error: Error) -> Error {
        let Some(link) = &self.link else { return error };
        let is_echo = error.chain().any(|cause| cause.is::<PeerLost>() || cause.is::<Fault>());
        let first = link.fail((!is_echo).then(|| format!("{error:#}")).as_deref());
        let Some(fault) = first.filter(|fault| fault.rank != Some(self.identity.rank)) else { return error };
        match self.neighbours().iter().position(|&rank| Some(rank) == fault.rank) {
            // That rank tells its own fault, or its launcher does.
            Some(local_rank) => PeerLost { local_rank }.into(),
            // A rank that vanished cannot say where the job was, but this one's error can.
            None if fault.is_loss && error.is::<Fault>() => error,
            None => fault.into(),
        }
    }
}

fn abandon(fault: &Fault, last_words: fn(&str)) {
    last_words(&fault.to_string());
    // The standard `exit` would run handlers that wait for a GPU.
    signal_hook::low_level::exit(1)
}
