//! The signals that the launcher waits for: a rank's end, and requests to stop.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::Result;
use signal_hook::consts::SIGCHLD;
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

pub(super) struct SignalListener {
    caught: Receiver<i32>,
    catches: Arc<AtomicBool>,
}

impl SignalListener {
    pub(super) fn new() -> Result<Self> {
        let mut signals = Signals::new(train::stop_signals().into_iter().chain([SIGCHLD]))?;
        let (sender, caught) = mpsc::channel();
        let listener = Self { caught, catches: Arc::default() };
        let catches = listener.catches.clone();
        std::thread::Builder::new().spawn(move || {
            for signal in signals.forever() {
                if !catches.load(Relaxed) || sender.send(signal).is_err() {
                    let _ = emulate_default_handler(signal);
                }
            }
        })?;
        Ok(listener)
    }

    /// While they are not caught, signals have their usual effect.
    pub(super) fn catch(&self, catches: bool) {
        self.catches.store(catches, Relaxed);
    }

    /// Waits for a signal, and returns all that have come. Returns `None` if none comes within `timeout`.
    pub(super) fn wait(&self, timeout: Duration) -> Option<Vec<i32>> {
        let first = self.caught.recv_timeout(timeout).ok()?;
        Some([first].into_iter().chain(self.caught.try_iter()).collect())
    }
}
