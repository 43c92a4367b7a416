//! Whether a job that asks to resume has been done already.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use hub::ModelFiles;
use serde::{Deserialize, Serialize};

use super::{Owned, checkpoints, is_same};
use crate::Options;
use crate::checkpoint::{RECORD, Record};
use crate::checksums::read_json;
use crate::identity::BaseIdentity;
use crate::recipe::{BASE_FLAGS, Flags, LENGTH_FLAGS, Recipe, STEERING_FLAGS};

/// Flags that decide the model, or what is measured of it, beside those of the recipe.
const RESULT_FLAGS: &[&str] = &[
    "use_peft",
    "lora_r",
    "lora_alpha",
    "use_rslora",
    "lora_target_modules",
    "lora_modules_to_save",
    "dtype",
    "chat_template_path",
    "load_best_model_at_end",
    "metric_for_best_model",
    "greater_is_better",
    "eval_strategy",
    "eval_steps",
    "eval_on_start",
    "eval_delay",
];
/// The journal masks these, so only an export's own record has them.
const TOKEN_FLAGS: &[&str] = &["eos_token"];
/// These are compared only if there is no recipe, which says more.
const DATA_FLAGS: &[&str] = &[
    "dataset_name",
    "dataset_config",
    "dataset_train_split",
    "datasets",
    "test_split_size",
    "dataset_text_field",
    "max_length",
    "truncation_mode",
    "packing",
    "completion_only_loss",
    "assistant_only_loss",
    "data_seed",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
];
/// Flags that would have given the same model.
const OBSERVING_FLAGS: &[&str] = &[
    "report_to",
    "logging_strategy",
    "logging_steps",
    "save_strategy",
    "save_steps",
    "save_total_limit",
    "save_only_model",
];

/// The part of an export's record that tells of its run.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FinishedRun {
    steps: u64,
    recipe: Option<Recipe>,
    flags: Flags,
}

impl FinishedRun {
    pub(crate) fn new(options: &Options, steps: u64, recipe: &Recipe) -> Self {
        let groups = [BASE_FLAGS, LENGTH_FLAGS, STEERING_FLAGS, RESULT_FLAGS, TOKEN_FLAGS, OBSERVING_FLAGS];
        Self { steps, recipe: Some(recipe.clone()), flags: Flags::pick(&options.settings, &groups) }
    }

    pub(crate) fn from_journal(dir: &Path, steps: u64, start: &report::Start) -> Self {
        let last: Option<Record> = read_json(&checkpoints::path(dir, steps), RECORD).ok();
        let groups = [BASE_FLAGS, LENGTH_FLAGS, STEERING_FLAGS, RESULT_FLAGS, DATA_FLAGS, OBSERVING_FLAGS];
        Self { steps, recipe: last.map(|record| record.recipe), flags: Flags::pick(&start.config, &groups) }
    }
}

/// A run whose model is whole in the output folder, and to which this job would add no step.
#[derive(Serialize, Deserialize)]
pub(crate) struct Finished {
    run: FinishedRun,
    base: Option<BaseIdentity>,
}

impl Finished {
    /// On rank 0. `total_steps` is this job's length.
    pub(crate) fn find(options: &Options, total_steps: u64) -> Result<Option<Self>> {
        let (dir, resume) = (&options.output_dir, &options.saving.resume);
        if !resume.newest && resume.path.is_none() {
            return Ok(None);
        }
        let Owned { export, checkpoints, .. } = Owned::survey(dir)?;
        let Some(export) = export.filter(|export| export.is_whole(dir)) else { return Ok(None) };
        let Some(run) = export.run else { return Ok(None) };
        let last = checkpoints::path(dir, run.steps);
        let resumes_the_end = resume.newest || resume.path.as_ref().is_some_and(|path| is_same(path, &last));
        let has_gone_on = checkpoints.last().is_some_and(|&step| step > run.steps);
        let is_finished = resumes_the_end && total_steps <= run.steps && !has_gone_on;
        Ok(is_finished.then(|| Self { run, base: export.base.map(|base| base.identity) }))
    }

    /// Whether the weights of the model in `files` have a say in whether this job is that run. The rule is a resume's.
    pub(crate) fn needs_base_weights(&self, options: &Options, files: &ModelFiles) -> bool {
        let model = Path::new(files.name());
        let is_own_checkpoint =
            checkpoints::is_ours(model) && is_same(&model.join(".."), &options.output_dir);
        let is_renamed = Flags::all(&options.settings).renames_base(&self.run.flags) && !is_own_checkpoint;
        self.knows_base() && (options.lora.is_some() || is_renamed)
    }

    fn knows_base(&self) -> bool {
        self.base.as_ref().is_some_and(|base| base.weights_hash.is_some())
    }

    pub(crate) fn check_base(&self, files: &ModelFiles, found: &BaseIdentity) -> Result<()> {
        self.base.as_ref().map_or(Ok(()), |recorded| found.check(files.name(), recorded))
    }

    /// Fails if the job asks for another result than the run has. Otherwise returns what to tell the user.
    pub(crate) fn check_is_this_job(
        &self,
        options: &Options,
        total_steps: u64,
        recipe: &Recipe,
    ) -> Result<String> {
        let (run, now) = (&self.run, Flags::all(&options.settings));
        let mut groups = vec![STEERING_FLAGS, RESULT_FLAGS, TOKEN_FLAGS];
        groups.extend((!self.knows_base()).then_some(BASE_FLAGS));
        groups.extend(run.recipe.is_none().then_some(DATA_FLAGS));
        let changes = now.changes_since(&run.flags, &groups);
        ensure!(changes.is_empty(), "the flags have changed: {}", changes.join(", "));
        if let Some(saved) = &run.recipe {
            recipe.check_same_rows(saved)?;
            ensure!(recipe.eval_fingerprint == saved.eval_fingerprint, "the evaluation data has changed");
        }
        ensure!(total_steps == run.steps, "this job would end after step {total_steps}");

        let mut message = format!(
            "The run in {} is complete: its model was saved after step {}. Nothing was changed.",
            options.output_dir.display(),
            run.steps
        );
        let idle = now.changes_since(&run.flags, &[OBSERVING_FLAGS]);
        if !idle.is_empty() {
            message += &format!("\nThese changes have no effect now: {}.", idle.join(", "));
        }
        Ok(message)
    }

    /// Adds to a difference between the job and the run what the user can do about it.
    pub(crate) fn explain<T>(&self, options: &Options, outcome: Result<T>) -> Result<T> {
        outcome.with_context(|| {
            format!(
                "the run in {} is complete after step {}, so a change can no longer take effect. To start afresh, leave \
                 out --resume_from_checkpoint or choose another --output_dir; to train it further, raise --max_steps or \
                 --num_train_epochs. What differs",
                options.output_dir.display(),
                self.run.steps
            )
        })
    }
}
