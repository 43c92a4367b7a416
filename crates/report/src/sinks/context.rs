//! What passes between the sinks and whoever waits for them: the observers, or `sync`.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Status {
    /// The reporter process still runs.
    Heartbeat,
    /// A piece of work is done. It is named, so that doing it again does not pass for progress.
    Progress(String),
    /// How many of the run's log entries W&B holds.
    RowsDelivered(u64),
    Info(String),
    Warning(String),
    /// A request failed and will be repeated.
    Retrying(String),
    Recovered,
    /// Someone pressed Stop on the run's page.
    StopRequested,
    /// Every sink has finished; with the reason if W&B does not have everything.
    Done(Option<String>),
}

pub(crate) struct SinkContext {
    send: Box<dyn Fn(Status) + Send + Sync>,
    ended: Mutex<bool>,
    changed: Condvar,
}

impl SinkContext {
    pub(crate) fn new(send: impl Fn(Status) + Send + Sync + 'static) -> Self {
        Self { send: Box::new(send), ended: Mutex::new(false), changed: Condvar::new() }
    }

    pub(crate) fn send(&self, status: Status) {
        (self.send)(status);
    }

    /// Says that the journal will not grow any more.
    pub(crate) fn set_ended(&self) {
        *self.ended.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.changed.notify_all();
    }

    /// Sleeps for `time`, or until the run is over, and says whether it is. A reader that finds the end of
    /// the journal after a true answer has seen everything.
    pub(crate) fn wait_for_end(&self, time: Duration) -> bool {
        let ended = self.ended.lock().unwrap_or_else(PoisonError::into_inner);
        *self
            .changed
            .wait_timeout_while(ended, time, |ended| !*ended)
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.wait_for_end(Duration::ZERO)
    }
}
