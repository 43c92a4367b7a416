//! What decides a run's result besides its base model, as checkpoints and exports record it.

use anyhow::{Result, ensure};
use config::Options;
use config::flags::OnResume::{BaseModel, Hyperparameter, RunLength};
use config::recorded::RecordedFlags;
use data::{Prepared, Sampling, TemplateTime};
use serde::{Deserialize, Serialize};

use crate::weights::identity::Base;

/// Where a run came from. Every checkpoint and export records it.
pub(crate) struct Provenance {
    /// The journal's id for the run when it first began. Only rank 0 knows it.
    pub(crate) run: String,
    pub(crate) base: Base,
    pub(crate) recipe: Recipe,
}

/// A run's data, its order and its hyperparameters. Given these, the step count fixes the position in the data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Recipe {
    data_fingerprint: String,
    /// The number of rows in that fingerprint, if they are only the first of a stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    streamed_rows: Option<usize>,
    /// This job's rows. A stream that an earlier job read must be a prefix of them.
    #[serde(skip)]
    data: Option<Prepared>,
    /// The fingerprint of the evaluation data, by which the best checkpoint was chosen.
    #[serde(default)]
    pub(crate) eval_fingerprint: Option<String>,
    /// What the chat template printed as the present time, if it asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) template_time: Option<TemplateTime>,
    rows_per_step: usize,
    rows_per_epoch: usize,
    /// This is `None` if the rows are read in the order of the file.
    shuffle_seed: Option<u64>,
    /// A hash of the starting adapter, if it is part of a reference model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reference_adapter: Option<String>,
    pub(crate) flags: RecordedFlags,
}

impl Recipe {
    pub(crate) fn new(
        options: &Options,
        train: &Prepared,
        eval: Option<&Prepared>,
        rows_per_step: usize,
        rows_per_epoch: usize,
        reference_adapter: Option<String>,
    ) -> Self {
        Self {
            data_fingerprint: train.fingerprint.clone(),
            streamed_rows: train.is_partial.then_some(train.statistics.rows),
            data: Some(train.clone()),
            eval_fingerprint: eval.map(|eval| eval.fingerprint.clone()),
            template_time: train.template_time,
            rows_per_step,
            rows_per_epoch,
            shuffle_seed: match options.batch.sampling {
                Sampling::Random { seed } => Some(seed),
                Sampling::Sequential => None,
            },
            reference_adapter,
            flags: RecordedFlags::new(&options.effective_flags, &[BaseModel, RunLength, Hyperparameter]),
        }
    }

    /// Whether the rows start with all that `saved` took from a stream. The saved run trained on no later row.
    fn extends_stream(&self, saved: &Self) -> Result<bool> {
        let (Some(rows), Some(data)) = (saved.streamed_rows, &self.data) else { return Ok(false) };
        let dataset = data.open()?;
        Ok(rows <= dataset.len() && dataset.fingerprint_of_first(rows) == saved.data_fingerprint)
    }

    /// Fails if any step would get other rows than it had under `saved`.
    pub(crate) fn check_same_rows(&self, saved: &Self) -> Result<()> {
        // KTO's rows and a stream's length follow from the batch, so a change of that is named first.
        ensure!(
            self.rows_per_step == saved.rows_per_step,
            "the global batch has changed from {} rows to {}: it is --num_processes times \
             --per_device_train_batch_size times --gradient_accumulation_steps, over any size of context, \
             sequence or tensor parallelism",
            saved.rows_per_step,
            self.rows_per_step
        );
        let date = match self.template_time.filter(|&time| Some(time) != saved.template_time) {
            Some(_) => {
                ". The chat template prints the date: set SOURCE_DATE_EPOCH to when the data was first tokenized"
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
             --dataset_name or --max_length{date}"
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
