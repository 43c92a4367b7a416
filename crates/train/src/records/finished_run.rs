//! What an export records of the run that made it.

use config::flags::OnResume::{BaseModel, Data, FinalResult, Hyperparameter, LogOrSave, RunLength};
use config::recorded::RecordedFlags;
use data::TemplateTime;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::records::Recipe;

#[derive(Clone, Serialize, Deserialize)]
pub struct FinishedRun {
    pub(crate) steps: u64,
    /// If the run stopped early, this many evaluations had not improved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stopped_early: Option<u64>,
    pub(crate) recipe: Option<Recipe>,
    /// These are the job's normalized flags, or [`journal_flags`] if the export has no record of its own.
    pub(crate) flags: RecordedFlags,
}

impl FinishedRun {
    pub(crate) fn template_time(&self) -> Option<TemplateTime> {
        self.recipe.as_ref()?.template_time
    }
}

/// Returns the flags of a job as they can be compared with the journal of another.
pub(crate) fn journal_flags(effective_flags: &Map<String, Value>) -> RecordedFlags {
    RecordedFlags::new(effective_flags, &[BaseModel, RunLength, Hyperparameter, FinalResult, Data, LogOrSave])
}
