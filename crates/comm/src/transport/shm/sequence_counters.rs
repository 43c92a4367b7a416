//! The counters in shared memory through which ranks synchronise.
//!
//! Each rank counts the operations that it has posted. All post the same ones in the same order, so "every rank
//! has reached operation n" is one comparison per peer. A waiting rank sleeps on the peer's counter.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kernels::{HostMemory, Memory, profile};
use rustix::io::Errno;
use rustix::thread::futex;

use crate::LocalRendezvous;
use crate::collectives::{CollectiveKind, CollectiveTag};

/// The tags of this many posts are kept. A rank is never this far ahead of one that still has to compare.
const HISTORY: usize = 64;
pub(super) const MAILBOX_VALUES: usize = 2048;
/// How often a sleeping rank checks whether its peers are alive.
const POLL_INTERVAL: futex::Timespec = futex::Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[repr(C, align(128))]
struct RankSlot {
    posted: AtomicU32,
    tags: [AtomicU64; HISTORY],
    /// The two are used in turns. By the time a rank writes one again, all have posted the gather after it.
    mailboxes: [[AtomicU64; MAILBOX_VALUES]; 2],
}

#[derive(Clone, Copy)]
pub(super) struct Ticket {
    number: u32,
    tag: CollectiveTag,
}

pub(super) struct SequenceCounters {
    memory: Rc<dyn Memory>,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// The members' global ranks.
    pub(super) members: Vec<usize>,
    rendezvous: Rc<LocalRendezvous>,
    timeout: Duration,
    gathers: Cell<usize>,
}

impl SequenceCounters {
    pub(super) fn bytes(size: usize) -> usize {
        size * size_of::<RankSlot>()
    }

    /// `file` starts with [`Self::bytes`] bytes, which were zero before any rank opened it.
    pub(super) fn open(
        file: &File,
        rank: usize,
        size: usize,
        rendezvous: Rc<LocalRendezvous>,
        timeout: Duration,
    ) -> Result<Self> {
        let memory = HostMemory::shared(file, 0, Self::bytes(size))?;
        Ok(Self {
            memory,
            rank,
            size,
            members: (0..size).collect(),
            rendezvous,
            timeout,
            gathers: Cell::new(0),
        })
    }

    fn rank_slots(&self) -> &[RankSlot] {
        // SAFETY: the mapping holds `size` slots, is page-aligned and lives as long as `self`. A slot is all
        // atomics, for which any bits are valid and other processes' writes are no race.
        unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.memory.address()), self.size)
        }
    }

    /// Publishes everything that this rank has written so far.
    pub(super) fn post(&self, kind: CollectiveKind, len: usize) -> Ticket {
        let rank_slot = &self.rank_slots()[self.rank];
        let ticket = Ticket {
            number: rank_slot.posted.load(Relaxed).wrapping_add(1),
            tag: CollectiveTag::new(kind, len),
        };
        rank_slot.tags[ticket.number as usize % HISTORY].store(ticket.tag.0, Relaxed);
        rank_slot.posted.store(ticket.number, Release);
        // It cannot fail on a valid address, and a sleeper looks again after its timeout in any case.
        _ = futex::wake(&rank_slot.posted, futex::Flags::empty(), i32::MAX as u32);
        ticket
    }

    /// Returns once every rank has posted `ticket`'s operation.
    pub(super) fn wait(&self, ticket: Ticket) -> Result<()> {
        let _span = profile::span(profile::WAITING_FOR_RANKS);
        // The wait is counted in intervals, since the clock runs on while a job is suspended.
        let mut waited = Duration::ZERO;
        for (peer, rank_slot) in self.rank_slots().iter().enumerate() {
            // The counter wraps, so compare by distance.
            let lead = |posted: u32| usize::try_from(posted.wrapping_sub(ticket.number) as i32).ok();
            loop {
                let posted = rank_slot.posted.load(Acquire);
                if lead(posted).is_some() {
                    break;
                }
                match futex::wait(&rank_slot.posted, futex::Flags::empty(), posted, Some(&POLL_INTERVAL)) {
                    Ok(()) | Err(Errno::AGAIN) => continue,
                    Err(Errno::INTR) => {}
                    Err(_) => waited += Duration::from_nanos(POLL_INTERVAL.tv_nsec as u64),
                }
                // A peer may post and then end normally, so its counter is read once more.
                let alive = self.rendezvous.check();
                if lead(rank_slot.posted.load(Acquire)).is_none() {
                    alive.with_context(|| format!("in {}", ticket.tag))?;
                    ensure!(
                        waited < self.timeout,
                        "rank {} did not reach {} within {:?}; if it is only slow, raise --ddp_timeout",
                        self.members[self.slowest_rank(ticket)],
                        ticket.tag,
                        self.timeout
                    );
                }
            }
            let theirs = rank_slot.tags[ticket.number as usize % HISTORY].load(Acquire);
            if lead(rank_slot.posted.load(Acquire)) < Some(HISTORY - 1) {
                ticket.tag.ensure_same(self.members[self.rank], self.members[peer], CollectiveTag(theirs))?;
            }
        }
        Ok(())
    }

    /// Returns the rank that is furthest behind `ticket`. The others that are late may only be waiting for it.
    fn slowest_rank(&self, ticket: Ticket) -> usize {
        let lead =
            |&rank: &usize| self.rank_slots()[rank].posted.load(Acquire).wrapping_sub(ticket.number) as i32;
        (0..self.size).min_by_key(lead).unwrap_or(self.rank)
    }

    /// Appends each rank's `values`, at most a mailbox of them, to its vector in `by_rank`.
    pub(super) fn all_gather_u64(&self, values: &[u64], by_rank: &mut [Vec<u64>]) -> Result<()> {
        let turn = self.gathers.replace(self.gathers.get() + 1) % 2;
        for (slot, value) in self.rank_slots()[self.rank].mailboxes[turn].iter().zip(values) {
            slot.store(*value, Relaxed);
        }
        self.wait(self.post(CollectiveKind::AllGatherHost, values.len()))?;
        for (rank_slot, received) in self.rank_slots().iter().zip(by_rank) {
            let mailbox = &rank_slot.mailboxes[turn][..values.len()];
            received.extend(mailbox.iter().map(|slot| slot.load(Relaxed)));
        }
        Ok(())
    }
}
