//! The journal: its events, its writer and its readers.

mod event;
pub(crate) mod float;
mod reader;
mod writer;

pub use event::{
    End, Event, Histogram, Histograms, Level, Log, Notice, PlanSummary, Saved, Skipped, Start, Step,
};
pub(crate) use reader::{Attempt, JsonlTail, Record, RecordReader, Run};
pub use writer::Journal;
pub(crate) use writer::{
    FILE, Header, VERSION, end_partial_line, format_time, is_being_written, now, open_for_append, random_id,
};
