//! The channel between running sinks and whoever waits for them: the supervisor, or `shardtune sync`.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// A message from a sink or from the reporter process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Status {
    /// The reporter process is still running.
    Heartbeat,
    /// A piece of work is done. It has a name, so that repeating it does not count as progress.
    Progress(String),
    /// W&B holds this many of the run's log entries.
    RowsDelivered(u64),
    /// A message about W&B for the user.
    Info(String),
    Warning(String),
    /// A request failed for this reason, and will be retried.
    Retrying(String),
    /// The request that was being retried has succeeded.
    Recovered,
    /// Someone pressed Stop on the run's page.
    StopRequested,
    /// Every sink has finished. If something is undelivered, this holds the reason.
    Done(Option<String>),
}

/// Carries statuses out of a sink, and the end of the run into it. Clones share both.
#[derive(Clone)]
pub(crate) struct SinkContext {
    on_status: Arc<dyn Fn(Status) + Send + Sync>,
    ended: Arc<(Mutex<bool>, Condvar)>,
}

impl SinkContext {
    pub(crate) fn new(on_status: impl Fn(Status) + Send + Sync + 'static) -> Self {
        Self { on_status: Arc::new(on_status), ended: Arc::default() }
    }

    pub(crate) fn send(&self, status: Status) {
        (self.on_status)(status);
    }

    /// Announces that the journal will not grow any more.
    pub(crate) fn set_ended(&self) {
        let (ended, changed) = &*self.ended;
        *ended.lock().unwrap_or_else(PoisonError::into_inner) = true;
        changed.notify_all();
    }

    /// Sleeps until the run ends or `timeout` passes, and returns whether the run has ended.
    ///
    /// A reader that reaches the end of the journal after this has returned true has seen every record.
    pub(crate) fn wait_for_end(&self, timeout: Duration) -> bool {
        let (ended, changed) = &*self.ended;
        let ended = ended.lock().unwrap_or_else(PoisonError::into_inner);
        *changed.wait_timeout_while(ended, timeout, |ended| !*ended).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Calls `catch_up` every `interval` while the run lasts, and once after it has ended.
    pub(crate) fn poll(&self, interval: Duration, mut catch_up: impl FnMut() -> Result<()>) -> Result<()> {
        while !self.has_ended() {
            catch_up()?;
            self.wait_for_end(interval);
        }
        catch_up()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.wait_for_end(Duration::ZERO)
    }
}
