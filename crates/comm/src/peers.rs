//! All ranks of a job, on however many machines, and the groups that they form.

use std::cell::OnceCell;
use std::collections::HashMap;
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

use crate::bootstrap::tcp::{AdmissionConfig, ControlConnection};
use crate::transport::mpi::{self, Mpi};
use crate::{
    Collectives, Fingerprint, Identity, LocalRendezvous, MasterAddress, PeerLost, RankGroups, RemoteFailure,
    SharedMemory,
};

/// What a job on several machines needs to know.
pub struct RendezvousConfig {
    pub address: MasterAddress,
    /// A folder that all machines share. Rank 0 makes it, and keeps the job's secret there until all ranks have come.
    pub shared_dir: PathBuf,
    /// A rank whose fingerprints are not rank 0's is refused.
    pub fingerprints: Vec<Fingerprint>,
    pub warn: fn(&str),
    /// Whether the ranks are on CPUs. If MPI cannot be started, that is then said at once.
    pub needs_mpi: bool,
    /// If the job has ended elsewhere, and this rank is too busy to notice, another thread passes the cause to this
    /// and ends the process with status 1.
    pub on_abort: fn(&str),
}

pub struct Peers {
    identity: Identity,
    rendezvous: Rc<LocalRendezvous>,
    /// The connection to the rendezvous server, which a job on one machine does not have.
    control: Option<Arc<ControlConnection>>,
    /// Each rank's machine. Machines are numbered in the order of their lowest ranks.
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
        rendezvous: impl FnOnce() -> Result<RendezvousConfig>,
    ) -> Result<Self> {
        let mut peers = Self {
            identity: identity.clone(),
            rendezvous: Rc::new(LocalRendezvous::open(identity, timeout)?),
            control: None,
            machines: vec![0; identity.world_size],
            timeout,
            mpi: OnceCell::new(),
        };
        if identity.spans_machines() {
            peers.connect_machines(rendezvous()?)?;
        }
        Ok(peers)
    }

    fn connect_machines(
        &mut self,
        RendezvousConfig { mut address, shared_dir, fingerprints, needs_mpi, warn, on_abort }: RendezvousConfig,
    ) -> Result<()> {
        if needs_mpi {
            mpi::check(&self.identity, &address)?;
        }
        // Host names prove nothing, since containers may share one. A machine is the ranks that have met on it.
        let leader: usize = self.on_local_rank0(|| Ok(self.identity.rank))?;
        if leader > 0 {
            // The address to listen on is that of rank 0's machine, but launchers pass one environment to all.
            address.listen_ip = None;
        }
        let config = AdmissionConfig {
            world_size: self.identity.world_size,
            fingerprints,
            shared_dir,
            timeout: self.timeout,
            warn,
        };
        let control = ControlConnection::open(&address, &self.identity, &config, move |failure| {
            abort(&failure, on_abort)
        })?;
        self.machines = number_machines(&control.gather(&leader, self.timeout)?);
        self.control = Some(Arc::new(control));
        Ok(())
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Returns each rank's machine. Rank 0's is 0.
    pub fn machines(&self) -> &[usize] {
        &self.machines
    }

    /// Returns the global ranks of this machine.
    fn local_ranks(&self) -> Vec<usize> {
        (0..self.machines.len())
            .filter(|&rank| self.machines[rank] == self.machines[self.identity.rank])
            .collect()
    }

    /// Local rank 0 does `work`, with no deadline, and all ranks of its machine get the result.
    pub fn on_local_rank0<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.identity.local_rank > 0 {
            return Ok(serde_json::from_slice(&self.rendezvous.receive()?.0)?);
        }
        let value = work()?;
        self.rendezvous.broadcast(&serde_json::to_vec(&value)?, &[])?;
        Ok(value)
    }

    /// Returns the `value` of each machine's first rank, by machine. It has no deadline, since one machine may still be
    /// downloading or tokenizing, but it fails if any rank does.
    pub fn gather_per_machine<T: Serialize + DeserializeOwned>(
        &self,
        value: impl FnOnce() -> Result<T>,
    ) -> Result<Vec<T>> {
        let Some(control) = &self.control else { return Ok(vec![value()?]) };
        let is_first = self.local_ranks()[0] == self.identity.rank;
        let own = if is_first { vec![value()?] } else { Vec::new() };
        Ok(control.gather(&own, Duration::MAX)?.into_iter().flatten().collect())
    }

    /// Each group's first member makes what the others need to join it, such as NCCL's id. All ranks call it.
    pub fn broadcast_in_group(
        &self,
        groups: &RankGroups,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let first = groups.group_of(self.identity.rank)[0];
        let own = if first == self.identity.rank { make()? } else { Vec::new() };
        let mut by_rank = match &self.control {
            Some(control) => control.gather(&own, self.timeout)?,
            None => self.rendezvous.gather(&own)?,
        };
        Ok(by_rank.swap_remove(first))
    }

    /// Returns this rank's process group on CPUs. It uses shared memory if no group leaves its machine, and otherwise
    /// MPI. All ranks call it, with the same `groups`.
    pub fn cpu_group(&self, device: &Rc<dyn Backend>, groups: &RankGroups) -> Result<Rc<dyn Collectives>> {
        let members = groups.group_of(self.identity.rank);
        let Some(control) = self.control.as_ref().filter(|_| groups.spans(&self.machines)) else {
            let (file, place) = (self.shared_file(groups)?, groups.rank_and_size(self.identity.rank));
            let group =
                SharedMemory::join(device.clone(), file, place, self.rendezvous.clone(), self.timeout)?;
            return Ok(Rc::new(group.with_global_ranks(members)));
        };
        let mpi = match self.mpi.get() {
            Some(mpi) => mpi.clone(),
            None => Mpi::start(&self.identity, &self.machines, control.clone(), self.timeout)?,
        };
        self.mpi.get_or_init(|| mpi).group(device.clone(), groups)
    }

    /// Local rank 0 makes a file for each group of this machine.
    fn shared_file(&self, groups: &RankGroups) -> Result<File> {
        let mut firsts: Vec<_> =
            self.local_ranks().into_iter().map(|rank| groups.group_of(rank)[0]).collect();
        firsts.sort_unstable();
        firsts.dedup();
        let members = groups.group_of(self.identity.rank);
        let files: Vec<File> = if self.identity.local_rank > 0 {
            self.rendezvous.receive()?.1.into_iter().map(File::from).collect()
        } else {
            let files = firsts
                .iter()
                .map(|_| SharedMemory::create_file(members.len()))
                .collect::<Result<Vec<_>>>()?;
            self.rendezvous.broadcast(&[], &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
            files
        };
        let own = firsts.into_iter().zip(files).find(|(first, _)| *first == members[0]);
        Ok(own.context("no shared memory was handed over")?.1)
    }

    /// Ends a job in good order. All ranks call it.
    pub fn finish(&self) -> Result<()> {
        self.mpi.get().map_or(Ok(()), |mpi| mpi.finish())?;
        self.control.as_ref().map_or(Ok(()), |control| control.finish(self.timeout))
    }

    /// Tells the other machines of `error`, and returns what this rank should report: the job's first failure.
    pub fn fail(&self, error: Error) -> Error {
        let Some(control) = &self.control else { return error };
        let is_secondary = error.chain().any(|cause| cause.is::<PeerLost>() || cause.is::<RemoteFailure>());
        let first = control.fail((!is_secondary).then(|| format!("{error:#}")).as_deref());
        let Some(failure) = first.filter(|failure| failure.rank != Some(self.identity.rank)) else {
            return error;
        };
        match self.local_ranks().iter().position(|&rank| Some(rank) == failure.rank) {
            // That rank reports its own failure, or its launcher does.
            Some(local_rank) => PeerLost { local_rank }.into(),
            // A rank that vanished cannot say where the job was, but this one's error can.
            None if failure.is_rank_lost && error.is::<RemoteFailure>() => error,
            None => failure.into(),
        }
    }
}

/// Takes a label of each rank's machine, and numbers the machines in the order in which they first appear.
fn number_machines(labels: &[usize]) -> Vec<usize> {
    let mut numbers = HashMap::new();
    let mut machines = Vec::new();
    for label in labels {
        let next = numbers.len();
        machines.push(*numbers.entry(label).or_insert(next));
    }
    machines
}

fn abort(failure: &RemoteFailure, on_abort: fn(&str)) {
    on_abort(&failure.to_string());
    // The standard `exit` would run handlers that wait for a GPU.
    signal_hook::low_level::exit(1)
}
