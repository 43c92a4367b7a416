//! What passes between the sinks and whoever waits for them: the observers, or `sync`.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Status {
    /// The reporter process still runs.
    Alive,
    /// A piece of work is done. It is named, so that doing it again does not pass for progress.
    Progress(String),
    /// How many of the run's log entries W&B holds.
    Rows(u64),
    Say(String),
    Warn(String),
    /// A request failed and will be repeated.
    Trouble(String),
    Recovered,
    /// Someone pressed Stop on the run's page.
    Stop,
    /// Every sink has finished; with the reason if W&B does not have everything.
    Done(Option<String>),
}

pub(crate) struct Link {
    tell: Box<dyn Fn(Status) + Send + Sync>,
    over: Mutex<bool>,
    changed: Condvar,
}

impl Link {
    pub(crate) fn new(tell: impl Fn(Status) + Send + Sync + 'static) -> Self {
        Self { tell: Box::new(tell), over: Mutex::new(false), changed: Condvar::new() }
    }

    pub(crate) fn tell(&self, status: Status) {
        (self.tell)(status);
    }

    /// Says that the journal will not grow any more.
    pub(crate) fn set_over(&self) {
        *self.over.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.changed.notify_all();
    }

    /// Sleeps for `time`, or until the run is over, and says whether it is. A reader that finds the end of
    /// the journal after a true answer has seen everything.
    pub(crate) fn nap(&self, time: Duration) -> bool {
        let over = self.over.lock().unwrap_or_else(PoisonError::into_inner);
        *self.changed.wait_timeout_while(over, time, |over| !*over).unwrap_or_else(PoisonError::into_inner).0
    }

    pub(crate) fn is_over(&self) -> bool {
        self.nap(Duration::ZERO)
    }
}
