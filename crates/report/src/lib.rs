//! The journal of a run, and everything that reads it.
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
//! Each module imports only those above it in this table.
//!
//! | Module | Its job |
//! |---|---|
//! | `procfs` | Facts about the machine |
//! | `format` | Numbers and times as text |
//! | `journal` | The events, their format on disk, the writer and the readers |
//! | `text` | Events as lines of text |
//! | `sinks` | The `Sink` trait, its registry, and a file or folder for each sink. **A new sink goes here.** |
//! | `process` | The reporter process that runs the sinks, its supervisor, and `shardtune sync` |
//! | `page` | `shardtune report` |
//! | `output_files` | What training may ask about reporting's files in an output folder |

mod format;
mod journal;
mod output_files;
mod page;
mod process;
mod procfs;
mod sinks;
#[cfg(test)]
mod tests;
mod text;

pub use format::{format_count, format_duration, shell_quote};
pub use journal::{
    End, Event, Histogram, Histograms, Journal, Level, Log, Notice, PlanSummary, Reference, Sample, Samples,
    Saved, SinkConfig, Skipped, Start, Step, Watch,
};
pub use output_files::{
    check_journal, estimate_bytes, is_offline_run, last_export, run_start_time, written_files,
};
pub use page::write_page;
pub use process::{Observers, reporter_main, sync};
pub use sinks::trackio::TrackioConfig;
pub use sinks::wandb::WandbRunPath;
