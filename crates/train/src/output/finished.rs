//! Whether a job that asks to resume has been done already.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use config::Options;
use data::TemplateTime;
use hub::ModelFiles;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::{Owned, checkpoints, is_same};
use crate::checkpoint::recipe::{BASE_FLAGS, Flags, LENGTH_FLAGS, Recipe, STEERING_FLAGS};
use crate::checkpoint::{Contents, RECORD, Record};
use crate::output::checksums::read_json;
use crate::setup::inputs::Inputs;
use crate::weights::identity::BaseIdentity;

/// Flags that decide the model, or what is measured of it, beside those of the recipe.
const RESULT_FLAGS: &[&str] = &[
    "use_peft",
    "lora_r",
    "lora_alpha",
    "use_rslora",
    "lora_target_modules",
    "lora_modules_to_save",
    "lora_trainable_token_indices",
    "additional_special_tokens",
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
    "data_files",
    "dataset_streaming",
    "dataset_text_field",
    "prompt_template",
    "completion_template",
    "max_length",
    "truncation_mode",
    "packing",
    "packing_strategy",
    "shuffle_dataset",
    "train_sampling_strategy",
    "dataloader_drop_last",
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
pub struct FinishedRun {
    steps: u64,
    recipe: Option<Recipe>,
    /// They are [`resolved`], unless they come from the journal.
    flags: Flags,
}

/// The job's flags, with one value for all spellings that mean the same, and a hash in place of a path.
fn resolved(options: &Options, inputs: &Inputs, total_steps: u64) -> Flags {
    let groups = [BASE_FLAGS, LENGTH_FLAGS, STEERING_FLAGS, RESULT_FLAGS, TOKEN_FLAGS, OBSERVING_FLAGS];
    let (mut flags, best) = (Flags::pick(&options.settings, &groups), options.saving.best.as_ref());
    let template = inputs.train.chat_template.as_ref();
    flags.set(
        "chat_template_path",
        template.map(|text| format!("hash {:016x}", XxHash3_64::oneshot(text.as_bytes()))),
    );
    flags.set("adapter_name_or_path", inputs.adapter_hash.as_ref().map(|hash| format!("hash {hash}")));
    flags.set("metric_for_best_model", best.map(|best| best.metric.clone()));
    flags.set("greater_is_better", best.map(|best| best.greater_is_better));
    flags.set("eval_steps", options.evaluation.cadence.interval(total_steps));
    if options.lora.is_none() {
        groups.concat().iter().filter(|name| name.contains("lora")).for_each(|name| flags.set(name, ()));
    }
    flags
}

impl FinishedRun {
    pub(crate) fn new(options: &Options, inputs: &Inputs, steps: u64, recipe: &Recipe) -> Self {
        Self { steps, recipe: Some(recipe.clone()), flags: resolved(options, inputs, steps) }
    }

    pub(crate) fn template_time(&self) -> Option<TemplateTime> {
        self.recipe.as_ref()?.template_time
    }

    pub(crate) fn from_journal(dir: &Path, steps: u64, start: &report::Start) -> Self {
        let last: Option<Record> = read_json(&checkpoints::path(dir, steps), RECORD).ok();
        let groups = [BASE_FLAGS, LENGTH_FLAGS, STEERING_FLAGS, RESULT_FLAGS, DATA_FLAGS, OBSERVING_FLAGS];
        Self { steps, recipe: last.map(|record| record.recipe), flags: Flags::pick(&start.config, &groups) }
    }
}

/// A run that came to its end in the output folder, and to which this job would add no step.
#[derive(Serialize, Deserialize)]
pub(crate) struct Finished {
    run: FinishedRun,
    /// `None` if the run is known only from the journal.
    base: Option<BaseIdentity>,
    /// If not, the job may export the model again.
    pub(crate) is_whole: bool,
    can_be_extended: bool,
}

impl Finished {
    /// On rank 0. `total_steps` is this job's length.
    pub(crate) fn find(options: &Options, total_steps: u64) -> Result<Option<Self>> {
        let (dir, resume) = (&options.output_dir, &options.saving.resume);
        if !resume.newest && resume.path.is_none() {
            return Ok(None);
        }
        let Owned { export, checkpoints, .. } = Owned::survey(dir)?;
        let Some(export) = export else { return Ok(None) };
        let is_whole = export.is_whole(dir);
        let Some(run) = export.run else { return Ok(None) };
        let last = checkpoints::path(dir, run.steps);
        let resumes_the_end = resume.newest || resume.path.as_ref().is_some_and(|path| is_same(path, &last));
        let has_gone_on = checkpoints.last().is_some_and(|&step| step > run.steps);
        let is_finished = resumes_the_end && total_steps <= run.steps && !has_gone_on;
        let can_be_extended =
            read_json(&last, RECORD).is_ok_and(|record: Record| record.contents == Contents::Everything);
        let base = export.base.map(|base| base.identity);
        Ok(is_finished.then_some(Self { run, base, is_whole, can_be_extended }))
    }

    /// Whether the weights of the model in `files` have a say in whether this job is that run.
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
            Flags::all(&options.settings)
        } else {
            resolved(options, inputs, run.steps)
        };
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
        let dir = options.output_dir.display();
        let further = if self.can_be_extended {
            "raise --max_steps or --num_train_epochs".to_owned()
        } else {
            format!("start a run from {dir} in another --output_dir")
        };
        outcome.with_context(|| {
            format!(
                "the run in {dir} is complete after step {}, so a change can no longer take effect. To start afresh, leave \
                 out --resume_from_checkpoint or choose another --output_dir; to train it further, {further}. What differs",
                self.run.steps
            )
        })
    }
}
