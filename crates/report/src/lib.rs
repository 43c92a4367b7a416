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

mod journal;
mod output_files;
mod page;
mod process;
mod protobuf;
mod sinks;
#[cfg(test)]
mod tests;
mod text;

pub use journal::{
    End, Event, Histogram, Histograms, Journal, Level, Log, Notice, PlanSummary, Saved, Skipped, Start, Step,
};
pub use output_files::{
    check_journal, estimate_bytes, is_offline_run, last_export, run_start_time, written_files,
};
pub use page::write_page;
pub use process::{Observers, reporter_main, sync};
pub use sinks::trackio::TrackioConfig;
pub use sinks::wandb::WandbRunPath;
pub use sinks::{SinkConfig, Watch};
