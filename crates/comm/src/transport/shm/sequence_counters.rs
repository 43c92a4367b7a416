//! Where ranks say how far they have come.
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
use crate::collectives::{Operation, Step};

/// Posts whose description is kept. A rank is never this far ahead of one that still has to compare.
const HISTORY: usize = 64;
pub(super) const MAILBOX_VALUES: usize = 2048;
/// How often a sleeping rank looks whether its peers are alive.
const NAP: futex::Timespec = futex::Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[repr(C, align(128))]
struct Desk {
    posted: AtomicU32,
    descriptions: [AtomicU64; HISTORY],
    /// Used in turns: by the time a rank writes one again, all have posted the exchange after it.
    mailboxes: [[AtomicU64; MAILBOX_VALUES]; 2],
}

#[derive(Clone, Copy)]
pub(super) struct Ticket {
    number: u32,
    step: Step,
}

pub(super) struct SequenceCounters {
    memory: Rc<dyn Memory>,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Their ranks in the job.
    pub(super) members: Vec<usize>,
    rendezvous: Rc<LocalRendezvous>,
    timeout: Duration,
    exchanges: Cell<usize>,
}

impl SequenceCounters {
    pub(super) fn bytes(size: usize) -> usize {
        size * size_of::<Desk>()
    }

    /// `file` starts with [`Self::bytes`] bytes, which were zero before any rank opened the board.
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
            exchanges: Cell::new(0),
        })
    }

    fn desks(&self) -> &[Desk] {
        // SAFETY: the mapping holds `size` desks, is page-aligned and lives as long as `self`. A desk is all
        // atomics, for which any bits are valid and other processes' writes are no race.
        unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.memory.address()), self.size)
        }
    }

    /// Publishes everything that this rank has written so far.
    pub(super) fn post(&self, operation: Operation, len: usize) -> Ticket {
        let desk = &self.desks()[self.rank];
        let ticket =
            Ticket { number: desk.posted.load(Relaxed).wrapping_add(1), step: Step::new(operation, len) };
        desk.descriptions[ticket.number as usize % HISTORY].store(ticket.step.0, Relaxed);
        desk.posted.store(ticket.number, Release);
        // It cannot fail on a valid address, and a sleeper looks again after its nap in any case.
        _ = futex::wake(&desk.posted, futex::Flags::empty(), i32::MAX as u32);
        ticket
    }

    /// Returns once every rank has posted `ticket`'s operation.
    pub(super) fn wait(&self, ticket: Ticket) -> Result<()> {
        let _span = profile::span(profile::WAITING_FOR_RANKS);
        // Counted in naps and not by the clock, which runs on while a job is suspended.
        let mut waited = Duration::ZERO;
        for (peer, desk) in self.desks().iter().enumerate() {
            // The counter wraps, so compare by distance.
            let lead = |posted: u32| usize::try_from(posted.wrapping_sub(ticket.number) as i32).ok();
            loop {
                let posted = desk.posted.load(Acquire);
                if lead(posted).is_some() {
                    break;
                }
                match futex::wait(&desk.posted, futex::Flags::empty(), posted, Some(&NAP)) {
                    Ok(()) | Err(Errno::AGAIN) => continue,
                    Err(Errno::INTR) => {}
                    Err(_) => waited += Duration::from_nanos(NAP.tv_nsec as u64),
                }
                // A peer may post and then end in good order, so its counter has the last word.
                let alive = self.rendezvous.check();
                if lead(desk.posted.load(Acquire)).is_none() {
                    alive.with_context(|| format!("in {}", ticket.step))?;
                    ensure!(
                        waited < self.timeout,
                        "rank {} did not reach {} within {:?}; if it is only slow, raise --ddp_timeout",
                        self.members[self.hindmost(ticket)],
                        ticket.step,
                        self.timeout
                    );
                }
            }
            let theirs = desk.descriptions[ticket.number as usize % HISTORY].load(Acquire);
            if lead(desk.posted.load(Acquire)) < Some(HISTORY - 1) {
                ticket.step.ensure_same(self.members[self.rank], self.members[peer], Step(theirs))?;
            }
        }
        Ok(())
    }

    /// The rank that is furthest behind `ticket`. The others that are late may only be waiting for it.
    fn hindmost(&self, ticket: Ticket) -> usize {
        let lead = |&rank: &usize| self.desks()[rank].posted.load(Acquire).wrapping_sub(ticket.number) as i32;
        (0..self.size).min_by_key(lead).unwrap_or(self.rank)
    }

    /// Appends each rank's `values`, at most a mailbox of them, to its vector in `by_rank`.
    pub(super) fn all_gather_u64(&self, values: &[u64], by_rank: &mut [Vec<u64>]) -> Result<()> {
        let turn = self.exchanges.replace(self.exchanges.get() + 1) % 2;
        for (slot, value) in self.desks()[self.rank].mailboxes[turn].iter().zip(values) {
            slot.store(*value, Relaxed);
        }
        self.wait(self.post(Operation::Exchange, values.len()))?;
        for (desk, received) in self.desks().iter().zip(by_rank) {
            let slots = &desk.mailboxes[turn][..values.len()];
            received.extend(slots.iter().map(|slot| slot.load(Relaxed)));
        }
        Ok(())
    }
}
