//! What a run says about itself, and everything that listens.
//!
//! Training appends [`Event`]s to a [`Journal`] and calls no sink. The terminal, the loggers and the
//! HTML page all read that file, so none of them can delay or change a step.
//!
//! ```text
//! training ─► events.jsonl ─┬─► terminal thread                                 (Observers)
//!                           ├─► reporter process ─► W&B, TensorBoard, Trackio   (Observers, reporter_main)
//!                           └─► later, anywhere: sync, write_page
//! ```
//!
//! Whatever a sink sends is a function of the journal alone. A sink that starts again therefore replays it,
//! and repeats or skips exactly what it sent before.

mod delivery;
mod event;
mod files;
mod journal;
mod lines;
mod link;
mod number;
mod observers;
mod page;
mod protobuf;
mod reader;
mod reporter;
mod sinks;
mod stall;
mod supervisor;
mod sync;
mod tensorboard;
mod terminal;
#[cfg(test)]
mod tests;
mod trackio;
mod wandb;

pub use event::{
    End, Event, Histogram, Histograms, Level, Log, Notice, PlanSummary, Saved, Skipped, Start, Step,
};
pub use files::{check_journal, estimate_bytes, is_offline_run, last_export, run_start_time, written_files};
pub use journal::Journal;
use number::number;
pub use observers::Observers;
pub use page::write_page;
pub use reporter::reporter_main;
pub use sinks::{SinkConfig, Watch};
pub use sync::sync;
pub use trackio::TrackioConfig;
pub use wandb::WandbRunPath;
