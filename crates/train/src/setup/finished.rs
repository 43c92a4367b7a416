//! Detects that a job asks to resume a run that has already finished, and checks that it asks for the same result.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use config::Options;
use config::flags::OnResume::{BaseModel, Data, FinalResult, Hyperparameter, LogOrSave, RedactedResult};
use hub::ModelFiles;
use serde::{Deserialize, Serialize};

use crate::inputs::{Inputs, normalized_flags};
use crate::output::{RunFiles, checkpoints, is_same};
use crate::records::{Contents, FinishedRun, RECORD, Recipe, Record, journal_flags, read_json};
use crate::weights::identity::BaseIdentity;

/// A run that finished in the output folder, and to which this job would add no step.
#[derive(Serialize, Deserialize)]
pub(crate) struct Finished {
    run: FinishedRun,
    /// This is `None` if the run is known only from the journal.
    base: Option<BaseIdentity>,
    /// Whether all files of the export are there. If not, the job may export the model again.
    pub(crate) is_whole: bool,
    can_be_extended: bool,
}

impl Finished {
    /// Only rank 0 calls this. `total_steps` is this job's length.
    pub(crate) fn find(options: &Options, total_steps: u64) -> Result<Option<Self>> {
        let (dir, resume) = (&options.output_dir, &options.saving.resume);
        if !resume.newest && resume.path.is_none() {
            return Ok(None);
        }
        let RunFiles { export, checkpoints, .. } = RunFiles::scan(dir)?;
        let Some(export) = export else { return Ok(None) };
        let is_whole = export.is_whole(dir);
        let Some(run) = export.run else { return Ok(None) };
        let last = checkpoints::path(dir, run.steps);
        let resumes_the_end = resume.newest || resume.path.as_ref().is_some_and(|path| is_same(path, &last));
        let has_later_checkpoint = checkpoints.last().is_some_and(|&step| step > run.steps);
        let patience = options.evaluation.early_stopping.map(|stopping| stopping.patience);
        let stops_there_too =
            patience.zip(run.stopped_early).is_some_and(|(patience, waited)| patience <= waited);
        let adds_no_step = total_steps <= run.steps || stops_there_too;
        let is_finished = resumes_the_end && adds_no_step && !has_later_checkpoint;
        let can_be_extended =
            read_json(&last, RECORD).is_ok_and(|record: Record| record.contents == Contents::Everything);
        let base = export.base.map(|base| base.identity);
        Ok(is_finished.then_some(Self { run, base, is_whole, can_be_extended }))
    }

    /// Whether the weights of the model in `files` must be hashed to tell if this job is that run.
    pub(crate) fn needs_base_weights(&self, options: &Options, files: &ModelFiles) -> bool {
        let model = Path::new(files.name());
        let is_own_checkpoint =
            checkpoints::is_ours(model) && is_same(&model.join(".."), &options.output_dir);
        self.knows_base() && !is_own_checkpoint
    }

    fn knows_base(&self) -> bool {
        self.base.as_ref().is_some_and(|base| base.weights_hash.is_some())
    }

    pub(crate) fn check_base(&self, files: &ModelFiles, found: &BaseIdentity) -> Result<()> {
        self.base.as_ref().map_or(Ok(()), |recorded| found.check(files.name(), recorded))
    }

    pub(crate) fn check_same_method(&self, options: &Options, recipe: &Recipe) -> Result<()> {
        let checked = recipe.flags.check_same_method(&self.run.flags);
        checked.with_context(|| format!("cannot resume the run in {}", options.output_dir.display()))
    }

    /// Fails if the job asks for another result than the run has. Otherwise returns what to tell the user.
    pub(crate) fn check_is_this_job(
        &self,
        options: &Options,
        inputs: &Inputs,
        total_steps: u64,
        recipe: &Recipe,
    ) -> Result<String> {
        let run = &self.run;
        let now = if self.base.is_none() {
            journal_flags(&options.effective_flags)
        } else {
            normalized_flags(options, inputs, run.steps)
        };
        let mut classes = vec![Hyperparameter, FinalResult, RedactedResult];
        classes.extend((!self.knows_base()).then_some(BaseModel));
        classes.extend(run.recipe.is_none().then_some(Data));
        let changes = now.changes_since(&run.flags.clone().with_defaults(), &classes);
        ensure!(changes.is_empty(), "the flags have changed: {}", changes.join(", "));
        if let Some(saved) = &run.recipe {
            recipe.check_same_rows(saved)?;
            ensure!(recipe.eval_fingerprint == saved.eval_fingerprint, "the evaluation data has changed");
        }
        ensure!(
            total_steps >= run.steps,
            "this job would end after step {total_steps}; give --max_steps {} or more",
            run.steps
        );

        let mut message = format!(
            "The run in {} is complete: its model was saved after step {}. Nothing was changed.",
            options.output_dir.display(),
            run.steps
        );
        if total_steps > run.steps {
            message += "\nIt stopped early; to train it further, raise --early_stopping_patience.";
        }
        let ineffective = now.changes_since(&run.flags, &[LogOrSave]);
        if !ineffective.is_empty() {
            message += &format!("\nThese changes have no effect now: {}.", ineffective.join(", "));
        }
        Ok(message)
    }

    /// Adds to a difference between the job and the run what the user can do about it.
    pub(crate) fn explain<T>(&self, options: &Options, outcome: Result<T>) -> Result<T> {
        let dir = options.output_dir.display();
        let further = if self.can_be_extended && self.run.stopped_early.is_some() {
            "raise --early_stopping_patience".to_owned()
        } else if self.can_be_extended {
            "raise --max_steps or --num_train_epochs".to_owned()
        } else {
            format!("start a run from {dir} in another --output_dir")
        };
        outcome.map_err(|difference| {
            anyhow!(
                "this job differs from the run in {dir}: {difference:#}\nThat run is complete after step {}, so a change can no \
                 longer take effect. To train it further with the same flags, {further}. To start afresh, leave out \
                 --resume_from_checkpoint or choose another --output_dir.",
                self.run.steps
            )
        })
    }
}
