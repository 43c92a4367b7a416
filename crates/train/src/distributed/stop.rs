//! Signals that ask the job to save and stop. One that reaches any rank stops them all, after the same step.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anyhow::Result;
use comm::Collectives;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};
use signal_hook::flag;
use signal_hook::low_level::signal_name;

/// SIGHUP is among them unless this process ignores it, as under `nohup`.
pub fn stop_signals() -> Vec<i32> {
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    [SIGINT, SIGTERM, SIGUSR1].into_iter().chain(hangup).collect()
}

fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    // Bit N - 1 stands for signal N.
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// The error of a run that was asked to stop.
#[derive(Debug)]
pub struct Stopped {
    pub signal: i32,
    /// The last step, and the checkpoint that was saved of it. The reference pass saves none.
    pub saved: Option<(u64, PathBuf)>,
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "stopped by {}", signal_name(self.signal).unwrap_or("a signal"))?;
        let Some((step, checkpoint)) = &self.saved else {
            return write!(
                f,
                " in the reference pass; the same command goes on from what the cache has of it"
            );
        };
        write!(
            f,
            " after step {step}, which is saved in {}; to go on, run the same command with \
             --resume_from_checkpoint true",
            checkpoint.display()
        )
    }
}

impl std::error::Error for Stopped {}

/// Before this exists and after it is dropped there is nothing to save, and a signal ends the process.
pub(crate) struct StopRequests {
    /// The latest signal, or 0.
    signal: Arc<AtomicUsize>,
    over: Arc<AtomicBool>,
}

impl StopRequests {
    pub(crate) fn listen() -> Result<Self> {
        let requests = Self { signal: Arc::default(), over: Arc::default() };
        for signal in stop_signals() {
            flag::register_conditional_default(signal, requests.over.clone())?;
            flag::register_usize(signal, requests.signal.clone(), signal as usize)?;
        }
        // A file that outgrows `ulimit -f` then fails to be written, as on a full disk, and kills no rank.
        flag::register(SIGXFSZ, Arc::default())?;
        Ok(requests)
    }

    pub(crate) fn reached_this_rank(&self) -> bool {
        self.signal.load(Relaxed) != 0
    }

    /// All ranks call this. It returns the signal that has reached any rank.
    pub(crate) fn agreed(&self, world: &dyn Collectives) -> Result<Option<i32>> {
        let by_rank = world.all_gather_u64(&[self.signal.load(Relaxed) as u64])?;
        Ok(by_rank.iter().map(|signal| signal[0] as i32).find(|&signal| signal != 0))
    }
}

impl Drop for StopRequests {
    fn drop(&mut self) {
        self.over.store(true, Relaxed);
    }
}
