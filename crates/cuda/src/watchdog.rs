//! Ends the process when a collective fails or never finishes.
//!
//! NCCL has no time limit, and the rank's own thread may be stuck inside the driver. Aborting a communicator is
//! safe only if all members do it together, so the watchdog says what happened and exits without destructors.
//! Its own driver calls may hang too, so a second thread, which makes none, watches the first.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use cudarc::nccl::sys::ncclComm_t;

use crate::api::Nccl;
use crate::stream::{Context, Event};

const INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Watchdog {
    /// The threads are stopped in this order, so that the first is watched until it ends.
    _threads: [Monitor; 2],
    pending: PendingCalls,
    global_rank: usize,
}

/// A thread that runs a check at each interval, and ends the process if it fails.
struct Monitor(Option<(Sender<()>, JoinHandle<()>)>);

/// The NCCL calls that have not finished, oldest first.
#[derive(Clone, Default)]
struct PendingCalls(Arc<Mutex<VecDeque<NcclCall>>>);

struct NcclCall {
    name: &'static str,
    /// The call's event and communicator, or `None` while the rank's thread is inside NCCL.
    queued: Option<(Arc<Event>, ncclComm_t)>,
    /// How long it has been the oldest call. This counts intervals, since the clock runs on while a job is suspended.
    waited: Duration,
}

// SAFETY: NCCL lets any thread ask for a communicator's error.
unsafe impl Send for NcclCall {}

impl PendingCalls {
    fn lock(&self) -> MutexGuard<'_, VecDeque<NcclCall>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check(&self, nccl: &Nccl, timeout: Duration) -> Result<()> {
        let mut calls = self.lock();
        while let Some(NcclCall { name, queued, waited }) = calls.front_mut() {
            if let Some((done, comm)) = queued {
                if done.is_complete().with_context(|| format!("the GPU failed before the end of {name}"))? {
                    calls.pop_front();
                    continue;
                }
                let mut status: c_int = 0;
                // SAFETY: a communicator is destroyed only when none of its operations is left here.
                unsafe { nccl.ncclCommGetAsyncError(*comm, ptr::from_mut(&mut status).cast()) }
                    .and_then(|()| nccl.check("NCCL", status))
                    .with_context(|| format!("in {name}"))?;
            }
            *waited += INTERVAL;
            ensure!(
                *waited < timeout,
                "waited {} s in {name}; another rank is stuck or gone. NCCL_DEBUG=INFO shows more, and \
                 --ddp_timeout sets the limit",
                timeout.as_secs()
            );
            break;
        }
        Ok(())
    }
}

impl Watchdog {
    pub(crate) fn start(
        context: Context,
        nccl: &'static Nccl,
        global_rank: usize,
        timeout: Duration,
        on_abort: fn(&str),
    ) -> Result<Self> {
        let (pending, answered) = (PendingCalls::default(), Arc::new(AtomicBool::new(false)));
        let (watched, answer, mut silence) = (pending.clone(), answered.clone(), Duration::ZERO);
        let collectives_monitor = Monitor::start(global_rank, on_abort, move || {
            context.enter()?;
            watched.check(nccl, timeout).inspect(|()| answer.store(true, Relaxed))
        })?;
        let driver_monitor = Monitor::start(global_rank, on_abort, move || {
            silence = if answered.swap(false, Relaxed) { Duration::ZERO } else { silence + INTERVAL };
            ensure!(
                silence < timeout,
                "the NVIDIA driver has not answered for {} s; another rank may be stuck or gone",
                timeout.as_secs()
            );
            Ok(())
        })?;
        Ok(Self { pending, global_rank, _threads: [collectives_monitor, driver_monitor] })
    }

    /// Watches a call into NCCL until it returns.
    pub(crate) fn call<T>(&self, name: &'static str, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.pending.lock().push_back(NcclCall { name, queued: None, waited: Duration::ZERO });
        let outcome = call();
        self.pending.lock().pop_back();
        outcome.with_context(|| format!("rank {}: in {name}", self.global_rank))
    }

    /// Watches a call, and then the GPU until the event that the call returns.
    pub(crate) fn queue(
        &self,
        name: &'static str,
        comm: ncclComm_t,
        call: impl FnOnce() -> Result<Event>,
    ) -> Result<Arc<Event>> {
        let done = Arc::new(self.call(name, call)?);
        self.pending.lock().push_back(NcclCall {
            name,
            queued: Some((done.clone(), comm)),
            waited: Duration::ZERO,
        });
        Ok(done)
    }

    /// Forgets all calls. The host must have waited for them.
    pub(crate) fn forget_finished(&self) {
        self.pending.lock().clear();
    }
}

impl Monitor {
    fn start(
        global_rank: usize,
        on_abort: fn(&str),
        mut check: impl FnMut() -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (sender, stop) = mpsc::channel();
        let thread = thread::Builder::new().name("watchdog".into()).spawn(move || {
            while stop.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if let Err(error) = check() {
                    on_abort(&format!("rank {global_rank}: {error:#}"));
                    // The standard `exit` would run handlers that wait for the GPU.
                    signal_hook::low_level::exit(1)
                }
            }
        })?;
        Ok(Self(Some((sender, thread))))
    }
}

impl Drop for Monitor {
    /// Once the driver starts to unload, a thread that still asked it anything would see a failure.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}
