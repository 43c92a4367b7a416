//! The record of which lines of a W&B run come from which journal.
//!
//! A W&B run may hold the lines of several jobs. Its config lists a [`Segment`] for each, so the server alone knows
//! what is delivered, and any machine with the journal can continue.

use serde::{Deserialize, Serialize};

/// The config key that holds the list of segments.
pub(super) const SEGMENTS_KEY: &str = "_shardtune";

/// A number of lines for each stream, at the indices below.
pub(super) type LineCounts = [u64; 3];
pub(super) const HISTORY: usize = 0;
pub(super) const SYSTEM: usize = 1;
pub(super) const CONSOLE: usize = 2;

/// Consecutive lines that come from one run of one journal. A segment ends where the next begins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Segment {
    /// The run's id in the journal.
    pub(super) run: String,
    /// The segment's first line, counted in the W&B run.
    #[serde(rename = "at")]
    pub(super) remote_start: LineCounts,
    /// The same line, counted among those that the journal's run yields.
    #[serde(rename = "from")]
    pub(super) local_start: LineCounts,
    /// The `_step` of the segment's first row.
    pub(super) step: i64,
    /// The `_runtime` that the W&B run had before the segment.
    pub(super) runtime: f64,
}

impl Segment {
    /// The segment of a run that begins a W&B run.
    pub(super) fn first(run: &str) -> Self {
        Self { run: run.into(), ..Self::default() }
    }
}
