//! The folder that `from_pretrained` loads: the final export, and the same part of every checkpoint.
//!
//! [`Exporter::weights_stem`] and [`Exporter::describe`] are all that knows which files such a folder has.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fsdp::State;
use hub::{ExportSettings, ModelCard, Tokenizer};
use serde_json::json;

use crate::engine::Engine;
use crate::inputs::Inputs;
use crate::metrics::Progress;
use crate::options::Cadence;
use crate::plan::Plan;
use crate::tensor_files::TensorFiles;
use crate::together::on_first;
use crate::{Options, checkpoint};

/// It is written last, so at the top of the output folder it marks a finished run.
pub(crate) const TRAINER_STATE: &str = "trainer_state.json";

pub(crate) struct Exporter<'a> {
    options: &'a Options,
    inputs: &'a Inputs,
    plan: &'a Plan,
    pub(crate) dtype: hub::Dtype,
    /// On rank 0, which writes all but the weights.
    tokenizer: Option<Tokenizer>,
}

impl<'a> Exporter<'a> {
    /// `stored` is the type of the starting weights.
    pub(crate) fn new(
        options: &'a Options,
        inputs: &'a Inputs,
        plan: &'a Plan,
        stored: hub::Dtype,
        tokenizer: Option<Tokenizer>,
    ) -> Self {
        Self { options, inputs, plan, dtype: options.model.export_dtype.or_stored(stored), tokenizer }
    }

    /// The trainable parameters go into `STEM.safetensors`.
    pub(crate) fn weights_stem(&self) -> &'static str {
        if self.plan.decoder.adapter_config.is_some() { "adapter_model" } else { "model" }
    }

    /// On rank 0: writes what belongs beside weights of type `dtype`, and returns the names of the files.
    pub(crate) fn describe(
        &self,
        dir: &Path,
        dtype: hub::Dtype,
        card: Option<ModelCard>,
        progress: &Progress,
    ) -> Result<Vec<PathBuf>> {
        let (data, tokenizer) = (&self.inputs.train, self.tokenizer.as_ref().context("this is not rank 0")?);
        let mut adapter = self.plan.decoder.adapter_config.clone();
        if let Some(config) = &mut adapter {
            // A merge must find the same base.
            config["revision"] = json!(self.options.model.revision);
        }
        let settings = ExportSettings {
            dtype,
            extra_eos_ids: data.end_of_turn_id.into_iter().collect(),
            chat_template: data.chat_template.clone(),
            eos_token: data.eos_token.clone(),
            card,
            adapter,
        };
        let mut files = hub::write_model_folder(dir, &self.inputs.files, tokenizer, &settings)?;
        hub::write_atomically(&dir.join(TRAINER_STATE), format!("{:#}\n", self.trainer_state(progress)))?;
        files.push(TRAINER_STATE.into());
        Ok(files)
    }

    /// The room that the exported weights take.
    pub(crate) fn bytes(&self) -> u64 {
        self.weights().bytes()
    }

    /// All ranks call this. Rank 0 gets the names of the files.
    pub(crate) fn export(&self, engine: &Engine, progress: &Progress) -> Result<Vec<PathBuf>> {
        let dir = &self.options.output_dir;
        let weights = self.weights().write(engine, dir)?.files;
        let rest =
            on_first(engine.world, || self.describe(dir, self.dtype, Some(self.card(progress)), progress))?;
        Ok([weights, rest].concat())
    }

    fn weights(&self) -> TensorFiles {
        TensorFiles::new(self.plan, State::Weights, self.weights_stem(), self.dtype)
    }

    fn card(&self, progress: &Progress) -> ModelCard {
        let facts = [
            ("Steps", progress.run.steps.to_string()),
            ("Epochs", format!("{:.2}", progress.epoch)),
            ("Rows in a step", self.plan.steps.rows_per_step.to_string()),
            ("Tokens", progress.run.tokens.to_string()),
            ("Mean training loss", format!("{:.4}", progress.run.mean_loss())),
        ];
        let facts = facts.map(|(label, value)| (label.to_owned(), value)).to_vec();
        ModelCard { dataset: self.inputs.train.sources.join(", "), facts }
    }

    /// With the fields of transformers' `TrainerState`, so that its `load_from_json` reads it.
    fn trainer_state(&self, progress: &Progress) -> serde_json::Value {
        let (options, steps) = (self.options, self.plan.steps);
        let interval = |cadence: Cadence| cadence.interval(steps.total);
        let best = progress.best.as_ref();
        json!({
            "best_global_step": best.map(|best| best.step),
            "best_metric": best.map(|best| best.value),
            "best_model_checkpoint": best.map(|best| checkpoint::path(options, best.step).display().to_string()),
            "epoch": progress.epoch,
            "eval_steps": interval(options.evaluation.cadence),
            "global_step": progress.run.steps,
            "log_history": progress.log_history,
            "logging_steps": interval(options.logging.cadence),
            "max_steps": steps.total,
            "num_input_tokens_seen": progress.run.tokens,
            "num_train_epochs": steps.total.div_ceil(steps.per_epoch),
            "save_steps": interval(options.saving.cadence),
            "total_flos": self.plan.operations(progress.run.tokens),
            "train_batch_size": options.batch.per_device_train,
        })
    }
}
