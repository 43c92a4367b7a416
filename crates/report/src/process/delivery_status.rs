//! Tracks the progress of delivery from [`Status`] messages, and decides which of them the user sees.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::stall::StallTimer;
use crate::journal::Run;
use crate::sinks::context::Status;
use crate::sinks::wandb;
use crate::text::{Line, LineKind};

pub(crate) struct DeliveryStatus {
    /// The hashes of the messages already shown, because a restarted reporter repeats them.
    shown: HashSet<u64>,
    hasher: RandomState,
    stall: StallTimer,
    rows_delivered: u64,
    last_error: Option<String>,
}

impl DeliveryStatus {
    pub(crate) fn new() -> Self {
        Self {
            shown: HashSet::new(),
            hasher: RandomState::new(),
            stall: StallTimer::new(Instant::now()),
            rows_delivered: 0,
            last_error: None,
        }
    }

    /// Takes in `status`, and returns the lines to show for it.
    pub(crate) fn update(&mut self, status: Status) -> Vec<Line> {
        match status {
            Status::Progress(work) => self.stall.work_done(&work, Instant::now()),
            Status::RowsDelivered(rows_delivered) => self.rows_delivered = rows_delivered,
            Status::Info(text) if self.is_new(&text) => {
                return Line::from_text(LineKind::Status, "wandb", &text);
            }
            Status::Warning(text) if self.is_new(&text) => {
                return Line::warning(&text);
            }
            Status::Retrying(text) => {
                let warning = Status::Warning(format!("W&B: {text}; trying again"));
                if self.last_error.replace(text).is_none() {
                    return self.update(warning);
                }
            }
            Status::Recovered => self.last_error = None,
            _ => {}
        }
        Vec::new()
    }

    fn is_new(&mut self, text: &str) -> bool {
        self.shown.insert(self.hasher.hash_one(text))
    }

    pub(crate) fn reporter_died(&mut self, cause: String) {
        self.stall.reporter_died(Instant::now());
        self.last_error = Some(cause);
    }

    pub(crate) fn stall_time(&self) -> Duration {
        self.stall.elapsed(Instant::now())
    }

    /// Explains why there has been no progress for `waited`.
    pub(crate) fn stall_reason(&self, waited: Duration) -> String {
        let cause = self.last_error.as_deref().unwrap_or("the server does not answer");
        format!("{cause} (no progress for {} s)", waited.as_secs())
    }

    /// Says how much of `run` is undelivered, and why.
    pub(crate) fn describe_undelivered(&self, run: &Run, why: &str) -> String {
        let total = wandb::count_rows(run).unwrap_or(self.rows_delivered);
        match total.saturating_sub(self.rows_delivered) {
            0 => format!(
                "W&B has all {total} log entries, but some of the run's files or its end are undelivered: {why}"
            ),
            missing => format!("{missing} of {total} log entries are undelivered to W&B: {why}"),
        }
    }
}
