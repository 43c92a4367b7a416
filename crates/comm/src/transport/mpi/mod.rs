//! Collectives among CPU ranks on several machines, through MPI.
//!
//! One thread makes all calls, in the order in which they were queued. So transfers go on while the rank computes,
//! and the rank can give up on a call that would never return.

mod group;
mod library;
mod pmi;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt::Display;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kernels::{Backend, Tensor, profile};
use library::{Library, ThreadStatus, Transfer};

use crate::bootstrap::identity::LauncherKind;
use crate::bootstrap::tcp::ControlConnection;
use crate::{Collectives, Identity, MasterAddress, RankGroups};

/// How often a waiting rank checks whether the job has ended elsewhere.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_PROGRESS: Duration = Duration::from_millis(5);

enum Command {
    Split(Vec<usize>),
    Transfer { group: usize, transfer: Transfer },
    Finish,
}

pub(crate) struct Mpi {
    rank: usize,
    control: Arc<ControlConnection>,
    timeout: Duration,
    status: Arc<ThreadStatus>,
    commands: Sender<Command>,
    /// The thread sends one outcome for its start, and one for each command.
    outcomes: Receiver<Result<()>>,
    /// The tensors of each command whose outcome has not been read, oldest first.
    in_flight: RefCell<VecDeque<Vec<Tensor>>>,
    outcomes_read: Cell<usize>,
    groups: Cell<usize>,
}

/// Whether this is MPICH, or a descendant that kept its way of starting. Cray's did not.
fn is_mpich(description: &str) -> bool {
    ["MPICH", "MVAPICH", "Intel"].iter().any(|name| description.starts_with(name))
}

/// Fails if this MPI cannot be started.
pub(crate) fn check(identity: &Identity, address: &MasterAddress) -> Result<()> {
    let description = library::description();
    if is_mpich(&description) || identity.launcher == LauncherKind::Mpi {
        return Ok(());
    }
    let (Identity { world_size, local_size, .. }, MasterAddress { host, port, .. }) = (identity, address);
    let others: String =
        (1..world_size.div_ceil(*local_size)).map(|n| format!(",HOST_{n}:{local_size}")).collect();
    bail!(
        "this build uses {description}, which only its own mpirun can start on several machines. Build with MPICH, \
         or run this once, with the same FLAGS but no --machine_rank: mpirun -np {world_size} --host \
         {host}:{local_size}{others} --bind-to none shardtune sft --main_process_ip {host} --main_process_port {port} FLAGS"
    )
}

impl Mpi {
    /// All ranks call it, once. `machines` is by rank.
    pub(crate) fn start(
        identity: &Identity,
        machines: &[usize],
        control: Arc<ControlConnection>,
        timeout: Duration,
    ) -> Result<Rc<Self>> {
        let (&Identity { rank, world_size, .. }, status) = (identity, Arc::<ThreadStatus>::default());
        let ((commands, queue), (report, outcomes)) = (mpsc::channel(), mpsc::channel());
        if is_mpich(&library::description()) {
            let ((ours, theirs), control, report) = (UnixStream::pair()?, control.clone(), report.clone());
            library::set_pmi_variables(theirs, rank, world_size);
            let status = status.clone();
            let server = pmi::Server::new(machines, move |pairs| {
                status.started_by_us.store(true, Relaxed);
                control.gather(pairs, timeout)
            });
            thread::Builder::new().name("pmi".into()).spawn(move || {
                if let Err(error) = server.serve(&ours) {
                    _ = report.send(Err(error));
                    // MPICH answers a closed socket by aborting, before the rank has said why.
                    std::mem::forget(ours);
                }
            })?;
        }
        let shared = status.clone();
        thread::Builder::new().name("mpi".into()).spawn(move || {
            let last = Library::start(rank, world_size, shared)
                .and_then(|library| run_commands(library, &queue, &report));
            _ = report.send(last);
        })?;
        let in_flight = RefCell::new([Vec::new()].into());
        let mpi = Self {
            rank,
            control,
            timeout,
            status,
            commands,
            outcomes,
            in_flight,
            outcomes_read: 0.into(),
            groups: 0.into(),
        };
        mpi.wait(1, "the start of MPI")?;
        Ok(Rc::new(mpi))
    }

    /// All ranks call it, with the same `groups`.
    pub(crate) fn group(
        self: &Rc<Self>,
        device: Rc<dyn Backend>,
        groups: &RankGroups,
    ) -> Result<Rc<dyn Collectives>> {
        let members = groups.group_of(self.rank).to_vec();
        self.wait(self.queue(Command::Split(members), Vec::new()), "the forming of a group")?;
        let number = self.groups.replace(self.groups.get() + 1);
        let (rank, size) = groups.rank_and_size(self.rank);
        Ok(Rc::new(group::MpiGroup { mpi: self.clone(), device, number, rank, size }))
    }

    /// All ranks call it. Each goes on serving the others until none needs anything.
    pub(crate) fn finish(&self) -> Result<()> {
        self.control.gather(&(), self.timeout)?;
        self.wait(self.queue(Command::Finish, Vec::new()), "the end of MPI")
    }

    /// `tensors` are kept until the command is done. Returns what to [`wait`](Self::wait) for.
    fn queue(&self, command: Command, tensors: Vec<Tensor>) -> usize {
        let mut in_flight = self.in_flight.borrow_mut();
        in_flight.push_back(tensors);
        // If the thread has ended, its last outcome says why.
        _ = self.commands.send(command);
        self.outcomes_read.get() + in_flight.len()
    }

    fn wait(&self, ticket: usize, what: impl Display) -> Result<()> {
        // The wait is counted in intervals, since the clock runs on while a job is suspended.
        let (_span, mut waited) = (profile::span(profile::WAITING_FOR_RANKS), Duration::ZERO);
        while self.outcomes_read.get() < ticket {
            match self.outcomes.recv_timeout(POLL_INTERVAL) {
                Ok(outcome) => {
                    outcome.with_context(|| format!("in {what}"))?;
                    self.in_flight.borrow_mut().pop_front();
                    self.outcomes_read.set(self.outcomes_read.get() + 1);
                }
                Err(RecvTimeoutError::Disconnected) => bail!("MPI has ended before {what}"),
                Err(RecvTimeoutError::Timeout) => {
                    self.control.check().with_context(|| format!("in {what}"))?;
                    waited += POLL_INTERVAL;
                    ensure!(waited < self.timeout, self.timeout_message(&what));
                }
            }
        }
        Ok(())
    }

    fn timeout_message(&self, what: &impl Display) -> String {
        // All are named, since some may only be waiting for the one that is stuck.
        let awaited = self.status.awaited.lock().unwrap_or_else(PoisonError::into_inner);
        let mut ranks: Vec<_> = awaited.iter().map(usize::to_string).collect();
        ranks.dedup();
        let cause = match &ranks[..] {
            [] => format!("{what} did not finish"),
            [rank] => format!("rank {rank} did not reach {what}"),
            _ => format!("ranks {} did not reach {what}", ranks.join(", ")),
        };
        format!("{cause} within {:?}; if it is only slow, raise --ddp_timeout", self.timeout)
    }
}

impl Drop for Mpi {
    /// After a failure, a transfer may never end. Its memory is then never freed.
    fn drop(&mut self) {
        self.status.halt.store(true, Relaxed);
        std::mem::forget(self.in_flight.take());
        // The thread's last outcome says that it has left the library, which exiting is about to unload.
        self.commands = mpsc::channel().0;
        while self.outcomes.recv_timeout(POLL_INTERVAL).is_ok_and(|outcome| outcome.is_ok()) {}
    }
}

/// Reports on each command but the last, whose outcome it returns.
fn run_commands(
    mut library: Library,
    commands: &Receiver<Command>,
    report: &Sender<Result<()>>,
) -> Result<()> {
    loop {
        _ = report.send(Ok(()));
        let command = loop {
            match commands.recv_timeout(IDLE_PROGRESS) {
                Err(RecvTimeoutError::Timeout) => library.make_progress(),
                command => break command?,
            }
        };
        match command {
            Command::Split(members) => library.split(members)?,
            Command::Transfer { group, transfer } => library.transfer(group, &transfer)?,
            Command::Finish => return library.finish(),
        }
    }
}
