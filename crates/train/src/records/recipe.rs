//! What decides a run's result besides its base model, as checkpoints and exports record it.

use anyhow::{Result, bail, ensure};
use config::Options;
use config::flags::OnResume::{BaseModel, Data, FinalResult, Hyperparameter, RedactedResult, RunLength};
use config::flags::{self, Flag, key};
use config::options::Batch;
use config::recorded::RecordedFlags;
use config::remedy::Remedy;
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
    pub(crate) rows_per_step: usize,
    rows_per_epoch: usize,
    /// This is `None` if the rows are read in the order of the file.
    shuffle_seed: Option<u64>,
    /// A hash of the starting adapter, if it is part of a reference model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reference_adapter: Option<String>,
    /// Those that shape the data or the model are not compared. They say what to give when a resume is refused.
    pub(crate) flags: RecordedFlags,
    /// How this job makes up its `rows_per_step`.
    #[serde(skip)]
    batch: Option<Batch>,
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
            flags: RecordedFlags::new(
                &options.effective_flags,
                &[BaseModel, RunLength, Hyperparameter, Data, FinalResult, RedactedResult],
            ),
            batch: Some(options.batch),
        }
    }

    /// Whether the rows start with all that `saved` took from a stream. The saved run trained on no later row.
    fn extends_stream(&self, saved: &Self) -> Result<bool> {
        let (Some(rows), Some(data)) = (saved.streamed_rows, &self.data) else { return Ok(false) };
        let dataset = data.open()?;
        Ok(rows <= dataset.len() && dataset.fingerprint_of_first(rows) == saved.data_fingerprint)
    }

    /// Returns which of `flags` to give, and with what values, so that they are as in `saved`.
    pub(crate) fn restore(
        &self,
        saved: &Self,
        flags: impl IntoIterator<Item = &'static Flag>,
    ) -> Option<String> {
        Remedy::new(&self.flags).restore(&saved.flags, flags).clause()
    }

    /// Fails if any step would get other rows than it had under `saved`.
    pub(crate) fn check_same_rows(&self, saved: &Self) -> Result<()> {
        // KTO's rows and a stream's length follow from the batch, so a change of that is named first.
        let batch_remedy = || {
            self.batch_remedy(saved)
                .unwrap_or("give the run's own batch size and --dataloader_drop_last".into())
        };
        ensure!(
            self.rows_per_step == saved.rows_per_step,
            "the global batch has changed from {} rows to {}; {}",
            saved.rows_per_step,
            self.rows_per_step,
            batch_remedy()
        );
        if !self.extends_stream(saved)? {
            self.check_same_data(saved)?;
            ensure!(
                self.rows_per_epoch == saved.rows_per_epoch,
                "an epoch has changed from {} rows to {}, through what --dataloader_drop_last drops; {}",
                saved.rows_per_epoch,
                self.rows_per_epoch,
                batch_remedy()
            );
        }
        ensure!(
            self.shuffle_seed == saved.shuffle_seed,
            "the order of the data has changed; {}",
            self.order_remedy(saved)
                .unwrap_or("give the run's own --dataset_streaming and --max_steps".into())
        );
        Ok(())
    }

    fn check_same_data(&self, saved: &Self) -> Result<()> {
        if self.data_fingerprint == saved.data_fingerprint {
            return Ok(());
        }
        if self.streamed_rows.is_some_and(|rows| rows < saved.streamed_rows.unwrap_or(saved.rows_per_epoch)) {
            let remedy = self.restore(saved, data_flags().chain([key::max_steps as &Flag]));
            bail!(
                "--dataset_streaming now reads fewer rows than the run had, so it cannot tell whether they are the \
                 same; {}",
                remedy.as_deref().unwrap_or("give the run's own data")
            );
        }
        let date = match (saved.template_time, self.template_time) {
            (Some(then), Some(now)) if then != now => {
                Some(format!("set {}, since the chat template prints the date", then.as_variable()))
            }
            _ => None,
        };
        let remedies = Vec::from_iter(self.restore(saved, data_flags()).into_iter().chain(date));
        ensure!(remedies.is_empty(), "the training data has changed; {}", remedies.join(", and "));
        bail!(
            "the training data has changed: its rows, the tokenizer or the chat template. Put back what the run had, \
             or start a new run from its weights in another --output_dir"
        )
    }

    /// Returns how to get the steps of `saved` on this job's ranks or, if they cannot divide them, on fewer.
    fn batch_remedy(&self, saved: &Self) -> Option<String> {
        let now = self.batch?;
        // What is dropped depends on the rows of one batch, so the steps must then be split as they were.
        let drops_last = saved.flags.get(key::dataloader_drop_last).is_some_and(|drops| drops == true);
        let saved_accumulation =
            saved.flags.get(key::gradient_accumulation_steps).and_then(|steps| steps.as_u64());
        let kept_accumulation = saved_accumulation.filter(|_| drops_last).map(|steps| steps as usize);
        let rows_to_divide = saved.rows_per_step.checked_div(kept_accumulation.unwrap_or(1))?;

        let devices_now = self.rows_per_step / (now.per_device_train * now.accumulation);
        let devices = (1..=devices_now).rfind(|&devices| rows_to_divide.is_multiple_of(devices))?;
        let rows = saved.rows_per_step / devices;
        let accumulation = match kept_accumulation {
            Some(kept) => kept,
            None if rows.is_multiple_of(now.accumulation) => now.accumulation,
            None if rows.is_multiple_of(now.per_device_train) => rows / now.per_device_train,
            None => 1,
        };
        let mut remedy = Remedy::new(&self.flags);
        if devices != devices_now {
            remedy = remedy.set(key::num_processes, devices * now.ranks_per_batch);
        }
        remedy
            .set(key::per_device_train_batch_size, rows / accumulation)
            .set(key::gradient_accumulation_steps, accumulation)
            .restore(&saved.flags, [key::dataloader_drop_last as &Flag])
            .clause()
    }

    fn order_remedy(&self, saved: &Self) -> Option<String> {
        let remedy = Remedy::new(&self.flags);
        match saved.shuffle_seed {
            None => remedy.set(key::train_sampling_strategy, "sequential").clause(),
            Some(seed) => remedy
                .set(key::data_seed, seed)
                .set(key::train_sampling_strategy, "random")
                // A stream is never shuffled.
                .restore(&saved.flags, [key::dataset_streaming as &Flag])
                .clause(),
        }
    }
}

/// The flags that decide the rows and their tokens, whatever their order and their batches.
fn data_flags() -> impl Iterator<Item = &'static Flag> {
    let of_steps: [&Flag; 5] = [
        key::per_device_train_batch_size,
        key::gradient_accumulation_steps,
        key::dataloader_drop_last,
        key::train_sampling_strategy,
        key::data_seed,
    ];
    let of_other_classes: [&Flag; 4] =
        [key::chat_template_path, key::eos_token, key::additional_special_tokens, key::seed];
    let shapes_rows =
        move |flag: &&Flag| flag.on_resume == Data && of_steps.iter().all(|other| other.name != flag.name);
    flags::all().filter(shapes_rows).chain(of_other_classes)
}
