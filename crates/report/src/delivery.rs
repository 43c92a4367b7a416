//! How far delivery has come, as told by [`Status`] messages, and what to say about it.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use crate::lines::{Line, Tone};
use crate::link::Status;
use crate::reader::Run;
use crate::stall::Stall;

pub(crate) struct Delivery {
    /// Hashes of the words said, which a restarted reporter will repeat.
    said: HashSet<u64>,
    hasher: RandomState,
    stall: Stall,
    rows: u64,
    trouble: Option<String>,
}

impl Delivery {
    pub(crate) fn new() -> Self {
        Self {
            said: HashSet::new(),
            hasher: RandomState::new(),
            stall: Stall::new(Instant::now()),
            rows: 0,
            trouble: None,
        }
    }

    /// Takes note of `status`, and returns what the user should read of it.
    pub(crate) fn note(&mut self, status: Status) -> Vec<Line> {
        match status {
            Status::Progress(work) => self.stall.work_done(&work, Instant::now()),
            Status::Rows(rows) => self.rows = rows,
            Status::Say(text) if self.is_new(&text) => return Line::split(Tone::Aside, "wandb", &text),
            Status::Warn(text) if self.is_new(&text) => return Line::split(Tone::Warning, "warning", &text),
            Status::Trouble(text) => {
                let warning = Status::Warn(format!("W&B: {text}; trying again"));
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
