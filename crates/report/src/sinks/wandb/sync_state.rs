//! `wandb-state/RUN.json`, which records where a run was delivered.
//!
//! It keeps a later delivery in the same W&B run, even under another API key or environment.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::init_args::InitArgs;
use super::run_path::WandbRunPath;
use super::settings::{WandbSettings, is_same_server};
use crate::journal::{Run, STATE_DIR};

#[derive(Serialize, Deserialize)]
pub(super) struct SyncState {
    #[serde(rename = "address")]
    pub(super) path: WandbRunPath,
    /// How many attempts the run had at that delivery.
    #[serde(rename = "legs")]
    pub(super) attempts: usize,
    complete: bool,
}

impl SyncState {
    pub(super) fn load(run: &Run) -> Option<Self> {
        serde_json::from_slice(&fs::read(state_file(run)).ok()?).ok()
    }

    /// Ignores errors, so that a run in a read-only folder can still be delivered.
    pub(super) fn save(run: &Run, path: WandbRunPath, complete: bool) {
        let _ = Self { path, attempts: run.attempts.len(), complete }.write(run);
    }

    fn write(&self, run: &Run) -> Result<()> {
        let dir = run.dir.join(STATE_DIR);
        fs::create_dir_all(&dir)?;
        let file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(dir)?;
        serde_json::to_writer(&file, self)?;
        file.persist(state_file(run))?;
        Ok(())
    }
}

fn state_file(run: &Run) -> PathBuf {
    run.dir.join(STATE_DIR).join(format!("{}.json", run.id()))
}

/// Whether `run` was meant for the server in `settings`, and is not known to have arrived completely.
pub(crate) fn needs_sync(run: &Run, settings: &WandbSettings) -> bool {
    let Some(args) = InitArgs::recorded_in(&run.last_attempt().start.sinks) else { return false };
    let is_for_this_server = settings.base_url().is_ok_and(|url| is_same_server(&url, &args.base_url));
    let is_complete =
        SyncState::load(run).is_some_and(|state| state.complete && state.attempts == run.attempts.len());
    !args.offline && is_for_this_server && !is_complete
}
