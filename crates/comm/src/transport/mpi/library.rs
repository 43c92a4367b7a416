//! Every call into MPI. All but [`description`] are made by one thread, which owns the [`Library`].
#![expect(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::ptr::{self, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use mpi_sys::*;

use crate::collectives::CollectiveTag;

/// MPI moves data only while it is called, and its own waits spin. So we make this many calls, and then sleep.
const TESTS_PER_SLEEP: usize = 64;
const MIN_SLEEP: Duration = Duration::from_micros(20);
const MAX_SLEEP: Duration = Duration::from_millis(2);

/// The state that the rank's own thread shares with MPI's.
#[derive(Default)]
pub(super) struct ThreadStatus {
    /// The job's ranks that have yet to reach the current collective.
    pub(super) awaited: Mutex<Vec<usize>>,
    /// The process is about to exit, which unloads the libraries.
    pub(super) halt: AtomicBool,
    /// MPI has taken `pmi` for its launcher.
    pub(super) started_by_us: AtomicBool,
}

/// Buffers that stay valid, and untouched, until the transfer is over.
pub(super) struct Transfer {
    pub(super) tag: CollectiveTag,
    /// Whether each member gets its own part of what is sent, rather than all of it.
    pub(super) scatters: bool,
    pub(super) sent: usize,
    pub(super) received: usize,
    /// The size of what one member sends to one other, in units of two bytes.
    pub(super) u16_count: c_int,
}

pub(super) struct Library {
    /// The communicators in the order of their creation, each with its members' global ranks.
    groups: Vec<(MPI_Comm, Vec<usize>)>,
    rank: usize,
    status: Arc<ThreadStatus>,
}

/// Returns a text such as "MPICH Version: 4.0.2". It may be called before MPI starts.
pub(super) fn description() -> String {
    // SAFETY: the buffer has the room that MPI demands, and one more zero.
    let text = unsafe {
        let mut text = vec![0 as c_char; RSMPI_MAX_LIBRARY_VERSION_STRING as usize + 1];
        MPI_Get_library_version(text.as_mut_ptr(), &mut 0);
        CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned()
    };
    text.split(['\n', ',']).next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Makes MPICH take `socket` for its launcher.
pub(super) fn set_pmi_variables(socket: UnixStream, rank: usize, world_size: usize) {
    for (name, value) in
        [("PMI_FD", socket.into_raw_fd() as usize), ("PMI_RANK", rank), ("PMI_SIZE", world_size)]
    {
        // SAFETY: the rank's other threads use the environment only through `std`, which locks it. Names have been
        // looked up by now, and MPI's thread has not started.
        unsafe { std::env::set_var(name, value.to_string()) };
    }
}

fn check(status: c_int) -> Result<()> {
    if status == MPI_SUCCESS as c_int {
        return Ok(());
    }
    let mut text = [0; MPI_MAX_ERROR_STRING as usize + 1];
    // SAFETY: as in `description`.
    let text = unsafe {
        MPI_Error_string(status, text.as_mut_ptr(), &mut 0);
        CStr::from_ptr(text.as_ptr()).to_string_lossy()
    };
    bail!("MPI failed: {}", text.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// # Safety
/// `call` must write the value if it succeeds.
unsafe fn out_param<T>(call: impl FnOnce(*mut T) -> c_int) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(call(value.as_mut_ptr()))?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

impl Library {
    pub(super) fn start(rank: usize, world_size: usize, status: Arc<ThreadStatus>) -> Result<Self> {
        // SAFETY: MPI is started once, by the only thread that will call it, and each call writes its number.
        let found = unsafe {
            out_param(|level| {
                MPI_Init_thread(ptr::null_mut(), ptr::null_mut(), RSMPI_THREAD_FUNNELED, level)
            })?;
            check(MPI_Comm_set_errhandler(RSMPI_COMM_WORLD, RSMPI_ERRORS_RETURN))?;
            [MPI_Comm_rank, MPI_Comm_size]
                .map(|query| out_param(|number| query(RSMPI_COMM_WORLD, number)).unwrap_or(0))
        };
        ensure!(
            found.map(|number| number as usize) == [rank, world_size],
            "{} takes rank {rank} of {world_size} for rank {} of {}. Start the job with this MPI's own mpirun, or \
             with the `srun --mpi=` that it was built for",
            description(),
            found[0],
            found[1]
        );
        Ok(Self { groups: Vec::new(), rank, status })
    }

    /// All ranks call it, each with the members of its own group.
    pub(super) fn split(&mut self, members: Vec<usize>) -> Result<()> {
        let place = members.iter().take_while(|&&member| member != self.rank).count();
        // SAFETY: the call writes the communicator.
        let comm = unsafe {
            out_param(|new| MPI_Comm_split(RSMPI_COMM_WORLD, members[0] as c_int, place as c_int, new))
        }?;
        self.groups.push((comm, members));
        Ok(())
    }

    pub(super) fn transfer(&self, group: usize, transfer: &Transfer) -> Result<()> {
        let &Transfer { tag, scatters, sent, received, u16_count } = transfer;
        self.check_same_collective(group, tag)?;
        if u16_count == 0 {
            return Ok(());
        }
        let (comm, start) = (self.groups[group].0, if scatters { MPI_Ialltoall } else { MPI_Iallgather });
        let (sent, received) = (with_exposed_provenance(sent), with_exposed_provenance_mut(received));
        // SAFETY: `Transfer`'s contract, and all members have just agreed on the size.
        let request = unsafe {
            out_param(|request| {
                start(sent, u16_count, RSMPI_UINT16_T, received, u16_count, RSMPI_UINT16_T, comm, request)
            })
        }?;
        self.wait(vec![(None, request)], MIN_SLEEP)
    }

    /// Each member tells every other what it is about to do. MPI itself would neither name a rank that is absent nor
    /// notice one that is in another collective.
    fn check_same_collective(&self, group: usize, tag: CollectiveTag) -> Result<()> {
        let (comm, members) = &self.groups[group];
        // After an error MPI may still use them, so they are freed only on success.
        let mut tags = std::mem::ManuallyDrop::new(vec![tag.0; members.len() + 1]);
        let (theirs, mut requests) = (tags.as_mut_ptr(), Vec::new());
        for (peer, &rank) in members.iter().enumerate().filter(|(_, rank)| **rank != self.rank) {
            // SAFETY: each peer has a slot of its own, and the last is what is sent.
            let both = unsafe {
                let slot = theirs.add(peer).cast();
                let own = theirs.add(members.len()).cast();
                let peer = peer as c_int;
                [
                    out_param(|request| MPI_Irecv(slot, 1, RSMPI_UINT64_T, peer, 0, *comm, request))?,
                    out_param(|request| MPI_Isend(own, 1, RSMPI_UINT64_T, peer, 0, *comm, request))?,
                ]
            };
            requests.extend(both.map(|request| (Some(rank), request)));
        }
        self.wait(requests, MAX_SLEEP)?;
        let tags = std::mem::ManuallyDrop::into_inner(tags);
        members
            .iter()
            .zip(tags)
            .try_for_each(|(&peer, theirs)| tag.ensure_same(self.rank, peer, CollectiveTag(theirs)))
    }

    /// Each request may name the rank that it waits for. Sleeps grow with the wait, so a short one stays short and a
    /// long one costs little.
    fn wait(&self, mut requests: Vec<(Option<usize>, MPI_Request)>, max_sleep: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            for _ in 0..TESTS_PER_SLEEP.div_ceil(requests.len().max(1)) {
                for index in (0..requests.len()).rev() {
                    let request = &mut requests[index].1;
                    // SAFETY: the request is live until a test succeeds, and the call writes the flag.
                    if unsafe { out_param(|done| MPI_Test(request, done, RSMPI_STATUS_IGNORE)) }? != 0 {
                        requests.remove(index);
                    }
                }
            }
            let absent = requests.iter().filter_map(|(rank, _)| *rank).collect();
            *self.status.awaited.lock().unwrap_or_else(PoisonError::into_inner) = absent;
            if requests.is_empty() {
                return Ok(());
            }
            thread::sleep((start.elapsed() / 8).clamp(MIN_SLEEP, max_sleep));
            ensure!(!self.status.halt.load(Relaxed), "the rank is ending");
        }
    }

    /// Lets MPI work between collectives. Another rank may be waiting for bytes that it has taken but not yet sent.
    pub(super) fn make_progress(&self) {
        // SAFETY: it only writes the flag.
        unsafe { MPI_Iprobe(RSMPI_ANY_SOURCE, RSMPI_ANY_TAG, RSMPI_COMM_WORLD, &mut 0, RSMPI_STATUS_IGNORE) };
    }

    /// Finalises MPI only if a launcher needs to hear of it. MPICH 4.0 over TCP can spin for ever here, flushing to a
    /// rank that has stopped answering.
    pub(super) fn finish(self) -> Result<()> {
        if self.status.started_by_us.load(Relaxed) {
            return Ok(());
        }
        // SAFETY: no transfer is under way, and the library is not called again.
        check(unsafe { MPI_Finalize() })
    }
}
