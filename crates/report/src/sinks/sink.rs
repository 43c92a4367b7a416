//! The trait that every sink implements.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::context::SinkContext;
use crate::journal::{Run, SinkConfig};

/// A logger that is fed from the journal.
pub(crate) trait Sink: Sync {
    /// Validates the sink's settings, and records them with [`SinkConfig::enable`].
    ///
    /// This runs before training, if `--report_to` names the sink. An error refuses the job.
    fn configure(&self, options: &SinkOptions, config: &mut SinkConfig) -> Result<()>;

    /// Delivers the run's records as they arrive, until `ctx` says that the run has ended and none is left.
    ///
    /// This runs in the reporter process, which may be killed and restarted at any time. What a sink sends must
    /// therefore depend on the journal alone, and sending it again must duplicate nothing. An error becomes a warning.
    fn follow(&self, run: &Run, ctx: &SinkContext) -> Result<Outcome>;

    /// The files that the sink wrote for `runs`, relative to `output_dir`. A new run moves them aside.
    fn written_files(&self, _output_dir: &Path, _runs: &[Run]) -> Vec<PathBuf> {
        Vec::new()
    }

    /// About how many bytes the sink adds to the output folder for each log entry.
    fn bytes_per_log_entry(&self, _ranks: usize) -> usize {
        0
    }
}

/// The flags and variables from which sinks take their settings.
pub(crate) struct SinkOptions<'a> {
    /// `--project`.
    pub(crate) project: &'a str,
    pub(crate) hf_home: &'a Path,
    pub(crate) env: HashMap<OsString, OsString>,
}

/// How far a sink got by the end of the run.
pub(crate) enum Outcome {
    Delivered,
    /// The server lacks part of the run for this reason, which the command's closing warning gives.
    Undelivered(String),
}
