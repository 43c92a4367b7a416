//! What decides a run's result besides its base model, as checkpoints and exports record it.

use anyhow::{Result, ensure};
use config::Options;
use data::{Prepared, Sampling, TemplateTime};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::plan::Plan;
use crate::setup::inputs::Inputs;
use crate::weights::identity::Base;

/// Flags that name the base model, which its identity stands for.
pub(crate) const BASE_FLAGS: &[&str] = &["model_name_or_path", "model_revision"];
pub(crate) const LENGTH_FLAGS: &[&str] = &["num_train_epochs", "max_steps"];
/// Flags that a resumed run may change, though it then leaves the path of an unbroken one.
pub(crate) const STEERING_FLAGS: &[&str] = &[
    "learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "warmup_ratio",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "weight_decay",
    "max_grad_norm",
    "seed",
    "bf16",
    "tf32",
    "lora_dropout",
    "adapter_name_or_path",
];

/// What all that a run saves says of where it came from.
pub(crate) struct Provenance {
    /// The journal's id for the run when it first began. Only rank 0 knows it.
    pub(crate) run: String,
    pub(crate) base: Base,
    pub(crate) recipe: Recipe,
}

/// Values of flags, under TRL's names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Flags(Map<String, Value>);

impl Flags {
    pub(crate) fn all(settings: &Map<String, Value>) -> Self {
        Self(settings.clone())
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.to_owned(), value.into());
    }

    pub(crate) fn renames_base(&self, earlier: &Self) -> bool {
        !self.changes_since(earlier, &[BASE_FLAGS]).is_empty()
    }

    pub(crate) fn pick(settings: &Map<String, Value>, groups: &[&[&str]]) -> Self {
        let flag = |name: &&str| Some(((*name).to_owned(), settings.get(*name)?.clone()));
        Self(groups.concat().iter().filter_map(flag).collect())
    }

    /// Each flag of the `groups` that has changed, in words. One that was not recorded has not changed.
    pub(crate) fn changes_since(&self, earlier: &Self, groups: &[&[&str]]) -> Vec<String> {
        // A switch that is not given is off.
        let is_off = |value: &Value| value.is_null() || *value == false;
        let change = |name: &&str| {
            let (was, now) = (earlier.0.get(*name)?, self.0.get(*name)?);
            let is_same = was == now || is_off(was) && is_off(now);
            (!is_same).then(|| format!("--{name} from {was} to {now}"))
        };
        groups.concat().iter().filter_map(change).collect()
    }
}

/// With these, the number of steps done is the position in the data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Recipe {
    data_fingerprint: String,
    /// The number of rows in that fingerprint, if they are only the first of a stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    streamed_rows: Option<usize>,
    /// This job's rows, among which an earlier job's stream is looked for.
    #[serde(skip)]
    data: Option<Prepared>,
    /// Of the evaluation data, by which the best checkpoint was chosen.
    #[serde(default)]
    pub(crate) eval_fingerprint: Option<String>,
    /// What the chat template printed as the present time, if it asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) template_time: Option<TemplateTime>,
    rows_per_step: usize,
    rows_per_epoch: usize,
    /// `None` for the order of the file.
    shuffle_seed: Option<u64>,
    pub(crate) flags: Flags,
}

impl Recipe {
    pub(crate) fn new(options: &Options, inputs: &Inputs, plan: &Plan) -> Self {
        Self {
            data_fingerprint: inputs.train.fingerprint.clone(),
            streamed_rows: inputs.train.is_partial.then_some(inputs.train.statistics.rows),
            data: Some(inputs.train.clone()),
            eval_fingerprint: inputs.eval.as_ref().map(|eval| eval.fingerprint.clone()),
            template_time: inputs.train.template_time,
            rows_per_step: plan.steps.rows_per_step,
            rows_per_epoch: plan.steps.rows_per_epoch,
            shuffle_seed: match options.batch.sampling {
                Sampling::Random { seed } => Some(seed),
                Sampling::Sequential => None,
            },
            flags: Flags::pick(&options.settings, &[BASE_FLAGS, LENGTH_FLAGS, STEERING_FLAGS]),
        }
    }

    /// Whether the rows start with all that `saved` took from a stream. Its steps never went past those.
    fn extends_stream(&self, saved: &Self) -> Result<bool> {
        let (Some(rows), Some(data)) = (saved.streamed_rows, &self.data) else { return Ok(false) };
        let dataset = data.open()?;
        Ok(rows <= dataset.len() && dataset.fingerprint_of_first(rows) == saved.data_fingerprint)
    }

    /// Refuses whatever would put other rows into a step.
    pub(crate) fn check_same_rows(&self, saved: &Self) -> Result<()> {
        let date = match self.template_time.filter(|&time| Some(time) != saved.template_time) {
            Some(_) => {
                ". The chat template prints the date: set SOURCE_DATE_EPOCH to when the data was first tokenised"
            }
            None => "",
        };
        let extends_stream = self.extends_stream(saved)?;
        let is_same = extends_stream || self.data_fingerprint == saved.data_fingerprint;
        let is_shorter_stream =
            self.streamed_rows.is_some_and(|rows| rows < saved.streamed_rows.unwrap_or(saved.rows_per_epoch));
        ensure!(
            is_same || !is_shorter_stream,
            "--dataset_streaming now reads fewer rows than the run had, so it cannot tell whether they are the same; \
             give the run's own data, batch size and --max_steps, or more steps"
        );
        ensure!(
            is_same,
            "the training data has changed: its rows, the tokenizer, or a flag that shapes them, such as \
             --dataset_name, --max_length or --packing{date}"
        );
        ensure!(
            self.rows_per_step == saved.rows_per_step,
            "the global batch has changed from {} rows to {}: it is --num_processes times \
             --per_device_train_batch_size times --gradient_accumulation_steps, over any size of context or \
             sequence parallelism",
            saved.rows_per_step,
            self.rows_per_step
        );
        ensure!(
            extends_stream || self.rows_per_epoch == saved.rows_per_epoch,
            "an epoch has changed from {} rows to {}, through what --dataloader_drop_last drops",
            saved.rows_per_epoch,
            self.rows_per_epoch
        );
        ensure!(
            self.shuffle_seed == saved.shuffle_seed,
            "the order of the data has changed, through --seed, --data_seed or --train_sampling_strategy"
        );
        Ok(())
    }
}
