//! What runs have recorded as their own in a folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hub::ModelCard;
use serde::Deserialize;

use super::{checkpoints, is_present, moves};
use crate::records::{ExportRecord, FinishedRun, RECORD, Record, TRAINER_STATE, journal_flags, read_json};

pub(crate) struct RunFiles {
    /// All names in the folder, whoever made them.
    pub(crate) names: Vec<String>,
    /// The steps of shardtune's checkpoints, in rising order.
    pub(crate) checkpoints: Vec<u64>,
    pub(crate) export: Option<ExportRecord>,
    /// Those of the export's files that are still there, its record included.
    pub(crate) export_files: Vec<PathBuf>,
    /// Hidden folders that a killed job left half written.
    pub(crate) partials: Vec<PathBuf>,
}

impl RunFiles {
    pub(crate) fn scan(dir: &Path) -> Result<Self> {
        let names = super::names(dir)?;
        let mut checkpoints = checkpoints::steps_among(&names);
        checkpoints.retain(|&step| checkpoints::is_ours(&checkpoints::path(dir, step)));
        let export = ExportRecord::read(dir).or_else(|| export_in_journal(dir));
        let mut export_files = export.as_ref().map(ExportRecord::paths).unwrap_or_default();
        // A card that a person has written anew describes their project, and not this model.
        let is_users_card =
            |file: &PathBuf| file == Path::new(ModelCard::FILE) && !ModelCard::is_generated(dir);
        export_files.retain(|file| is_present(&dir.join(file)) && !is_users_card(file));
        let is_partial = |name: &&String| {
            checkpoints::is_partial(name)
                || [moves::PARTIAL_EXPORT, moves::PARTIAL_PREVIOUS].contains(&name.as_str())
        };
        let partials = names.iter().filter(is_partial).map(PathBuf::from).collect();
        Ok(Self { names, checkpoints, export, export_files, partials })
    }

    pub(crate) fn has_saved(&self) -> bool {
        !self.checkpoints.is_empty() || self.export.is_some()
    }

    /// Whether a run came to its end here, whatever has become of its model since.
    pub(crate) fn has_finished_run(&self) -> bool {
        let is_of_run = self.export.as_ref().is_some_and(|export| export.run.is_some());
        is_of_run && self.export_files.iter().any(|file| file == Path::new(TRAINER_STATE))
    }

    /// Returns the entries of `dir` that shardtune wrote, which are therefore no training data.
    pub(crate) fn entries(dir: &Path) -> Vec<PathBuf> {
        let Ok(run_files) = Self::scan(dir) else { return Vec::new() };
        let checkpoints = run_files.checkpoints.iter().map(|&step| checkpoints::name(step).into());
        let mut entries: Vec<PathBuf> =
            checkpoints.chain(run_files.export_files).chain(report::written_files(dir)).collect();
        let is_offline_run = |name: &&String| report::is_offline_run(&dir.join(name));
        entries.extend(run_files.names.iter().filter(is_offline_run).map(PathBuf::from));
        if dir.join(super::LOCK).exists() {
            let previous = moves::previous_folders(dir).unwrap_or_default();
            entries.extend(previous.iter().filter_map(|folder| folder.file_name()).map(PathBuf::from));
        }
        entries
    }
}

/// Returns what the journal says of the model in `dir`.
fn export_in_journal(dir: &Path) -> Option<ExportRecord> {
    #[derive(Deserialize)]
    struct TrainerState {
        global_step: u64,
    }
    // The journal also lists exports that have been moved away since.
    let TrainerState { global_step: steps } = read_json(dir, TRAINER_STATE).ok()?;
    let (start, saved) = report::last_export(dir).filter(|(_, saved)| saved.step == steps)?;
    let last: Option<Record> = read_json(&checkpoints::path(dir, steps), RECORD).ok();
    let run = FinishedRun {
        steps,
        stopped_early: None,
        recipe: last.map(|record| record.recipe),
        flags: journal_flags(&start.config),
    };
    Some(ExportRecord::from_journal(run, saved.files))
}

/// Returns the files of the model that shardtune saved in `dir`, without the records of its run, which name local
/// paths.
pub fn exported_files(dir: &Path) -> Result<Vec<PathBuf>> {
    let RunFiles { export, export_files, .. } = RunFiles::scan(dir)?;
    let export = export.with_context(|| format!("{} holds no model that shardtune saved", dir.display()))?;
    let is_of_model = |file: &PathBuf| export.files.holds(file) && file != Path::new(TRAINER_STATE);
    Ok(export_files.into_iter().filter(is_of_model).collect())
}
