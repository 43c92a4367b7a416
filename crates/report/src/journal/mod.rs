//! The journal, `OUTPUT_DIR/events.jsonl`: an append-only file with one record on each line.
//!
//! `docs/journal.md` describes the format. Its keys are fixed, so a renamed field needs `serde(rename)`.

mod event;
pub(crate) mod float;
mod host;
mod reader;
mod record;
mod sink_config;
mod staging;
mod tail;
mod time;
mod writer;

pub use event::{
    End, Event, Histogram, Histograms, Level, Log, Notice, PlanSummary, Reference, Sample, Samples, Saved,
    Skipped, Start, Step,
};
pub(crate) use host::HostInfo;
pub(crate) use reader::{Attempt, RecordReader, Run};
pub(crate) use record::{Header, JOURNAL_FILE, Record, random_id};
pub use sink_config::{SinkConfig, Watch};
pub(crate) use staging::{STATE_DIR, staging_dir};
pub(crate) use tail::JsonlTail;
pub(crate) use time::{format_time, now};
pub use writer::Journal;
pub(crate) use writer::{end_partial_line, is_being_written, open_for_append};
