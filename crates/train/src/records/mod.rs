//! The JSON records that lie beside checkpoints and exports. Released versions of them must keep opening.

mod checkpoint;
mod checksums;
mod export;
mod finished_run;
mod recipe;

pub(crate) use checkpoint::{CHECKPOINT_VERSION, CHECKSUMS, Contents, RECORD, Record, frozen_hash};
pub use checksums::{Checksum, Checksums, WrittenFiles};
pub(crate) use checksums::{plain_file_bytes, read_json, write_json};
pub use export::{ExportRecord, FileList};
pub(crate) use finished_run::{FinishedRun, journal_flags};
pub(crate) use recipe::{Provenance, Recipe};

/// This file has the format of transformers' `TrainerState`, and holds the log history.
pub(crate) const TRAINER_STATE: &str = "trainer_state.json";
