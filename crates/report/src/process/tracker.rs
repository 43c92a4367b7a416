//! How far delivery has come, as told by [`Status`] messages, and what to say about it.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::stall::StallTimer;
use crate::journal::Run;
use crate::sinks::context::Status;
use crate::text::{Line, LineKind};

pub(crate) struct StatusTracker {
    /// Hashes of the words said, which a restarted reporter will repeat.
    said: HashSet<u64>,
    hasher: RandomState,
    stall: StallTimer,
    rows: u64,
    trouble: Option<String>,
}

impl StatusTracker {
    pub(crate) fn new() -> Self {
        Self {
            said: HashSet::new(),
            hasher: RandomState::new(),
            stall: StallTimer::new(Instant::now()),
            rows: 0,
            trouble: None,
        }
    }

    /// Takes note of `status`, and returns what the user should read of it.
    pub(crate) fn note(&mut self, status: Status) -> Vec<Line> {
        match status {
            Status::Progress(work) => self.stall.work_done(&work, Instant::now()),
            Status::RowsDelivered(rows) => self.rows = rows,
            Status::Info(text) if self.is_new(&text) => {
                return Line::from_text(LineKind::Status, "wandb", &text);
            }
            Status::Warning(text) if self.is_new(&text) => {
                return Line::from_text(LineKind::Warning, "warning", &text);
            }
            Status::Retrying(text) => {
                let warning = Status::Warning(format!("W&B: {text}; trying again"));
                if self.trouble.replace(text).is_none() {
                    return self.note(warning);
                }
            }
            Status::Recovered => self.trouble = None,
            _ => {}
        }
        Vec::new()
    }

    fn is_new(&mut self, text: &str) -> bool {
        self.said.insert(self.hasher.hash_one(text))
    }

    pub(crate) fn reporter_died(&mut self, cause: String) {
        self.stall.reporter_died(Instant::now());
        self.trouble = Some(cause);
    }

    pub(crate) fn idle(&self) -> Duration {
        self.stall.length(Instant::now())
    }

    /// Why nothing has arrived for `waited`.
    pub(crate) fn stalled(&self, waited: Duration) -> String {
        let cause = self.trouble.as_deref().unwrap_or("the server does not answer");
        format!("{cause} (no progress for {} s)", waited.as_secs())
    }

    /// How much of `run` is undelivered, and why.
    pub(crate) fn shortfall(&self, run: &Run, why: &str) -> String {
        let total = run.count_logs().unwrap_or(self.rows);
        match total.saturating_sub(self.rows) {
            0 => format!(
                "W&B has all {total} log entries, but some of the run's files or its end are undelivered: {why}"
            ),
            missing => format!("{missing} of {total} log entries are undelivered to W&B: {why}"),
        }
    }
}
