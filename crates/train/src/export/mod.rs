//! The folder that `from_pretrained` loads: the final export, and the same part of every checkpoint.
//!
//! [`Exporter::weights_stem`] and [`Exporter::write_metadata`] are all that knows which files such a folder has.

pub mod parameter_layout;
mod rounding;
pub(crate) mod tensor_files;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use config::Options;
use config::options::Cadence;
use fsdp::State;
use hub::{ExportSettings, ModelCard, ModelFiles, Tokenizer};
use model::Decoder;
use report::Event;
use serde_json::json;

use crate::distributed::consensus::on_rank0;
use crate::engine::Engine;
use crate::export::tensor_files::TensorFiles;
use crate::inputs::{Inputs, normalized_flags};
use crate::metrics::Progress;
use crate::output::{self, checkpoints, moves};
use crate::plan::Plan;
use crate::records::{ExportRecord, FinishedRun, Provenance, TRAINER_STATE, WrittenFiles};
use crate::weights::identity::{Base, BaseIdentity};
use crate::weights::read_spec;
use crate::weights::stored_model::SavedModel;

pub use rounding::Rounding;

/// Returns how a model that is saved in `dtype` differs from its `base`, as far as the `decoder` tells.
pub fn settings(base: &ModelFiles, decoder: &Decoder, dtype: hub::Dtype) -> Result<ExportSettings> {
    let (before, after) = (read_spec(base)?, &decoder.spec);
    let vocab_size = Some(after.vocab_size()).filter(|&size| size != before.vocab_size());
    let per_layer_table =
        decoder.parameters.iter().find(|p| p.name.ends_with(".embed_tokens_per_layer.weight"));
    Ok(ExportSettings {
        vocab_size,
        per_layer_vocab_size: vocab_size.and(per_layer_table).map(|table| table.shape[0]),
        unties_head: before.is_tied() && !after.is_tied(),
        ..ExportSettings::new(dtype)
    })
}

pub(crate) struct Exporter<'a> {
    options: &'a Options,
    inputs: &'a Inputs,
    plan: &'a Plan,
    pub(crate) dtype: hub::Dtype,
    model: SavedModel,
    /// This is measured at the start, since the files may be gone later.
    small_file_bytes: u64,
    /// Only rank 0 has the tokenizer, since it alone writes the files other than weights.
    tokenizer: Option<Tokenizer>,
}

impl<'a> Exporter<'a> {
    /// `stored` is the dtype of the starting weights.
    pub(crate) fn new(
        options: &'a Options,
        inputs: &'a Inputs,
        plan: &'a Plan,
        stored: hub::Dtype,
        model: SavedModel,
        tokenizer: Option<Tokenizer>,
    ) -> Self {
        let dtype = options.model.export_dtype.or_stored(stored);
        Self {
            options,
            inputs,
            plan,
            dtype,
            model,
            small_file_bytes: inputs.files.metadata_bytes(),
            tokenizer,
        }
    }

    /// The trainable parameters go into `STEM.safetensors`.
    pub(crate) fn weights_stem(&self) -> &'static str {
        if self.plan.decoder.adapter_config.is_some() { "adapter_model" } else { "model" }
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().context("only rank 0 has the tokenizer")
    }

    /// Rank 0 calls this. It writes the files that belong beside weights of `dtype`, and returns their names.
    pub(crate) fn write_metadata(
        &self,
        dir: &Path,
        dtype: hub::Dtype,
        card: Option<ModelCard>,
        progress: &Progress,
    ) -> Result<Vec<PathBuf>> {
        let tokenizer = self.tokenizer()?;
        let mut adapter = self.plan.decoder.adapter_config.clone();
        if let Some(config) = &mut adapter {
            // A merge must find the same base.
            config["revision"] = json!(self.options.model.revision);
        }
        let shapes = settings(&self.inputs.files, &self.plan.decoder, dtype)?;
        let settings = ExportSettings {
            use_cache: self.options.model.use_cache,
            card,
            adapter,
            ..self.inputs.with_text_settings(self.options, shapes)
        };
        let mut files = hub::write_model_folder(dir, &self.inputs.files, tokenizer, &settings)?;
        hub::write_atomically(&dir.join(TRAINER_STATE), self.trainer_state(progress))?;
        files.push(TRAINER_STATE.into());
        Ok(files)
    }

    /// On rank 0, this returns the files that the export may have beside `tokenizer.json`: its own and the processor's.
    pub(crate) fn companions(&self) -> Vec<&str> {
        let of_processor = self.inputs.files.processor_files().keys().map(String::as_str);
        self.tokenizer.iter().flat_map(Tokenizer::companion_names).chain(of_processor).collect()
    }

    /// Returns the size of the export, without its log.
    pub(crate) fn bytes(&self) -> u64 {
        self.weights(None).bytes() + self.small_file_bytes
    }

    /// Returns the size of the tokenizer's files, which each folder has.
    pub(crate) fn small_file_bytes(&self) -> u64 {
        self.small_file_bytes
    }

    /// All ranks call this. Rank 0 gets the names of the files, and any warning.
    pub(crate) fn export(
        &self,
        engine: &Engine,
        Provenance { base, recipe, .. }: &Provenance,
        progress: &Progress,
    ) -> Result<(Vec<PathBuf>, Option<Event>)> {
        let dir = &self.options.output_dir;
        let partial = dir.join(moves::PARTIAL_EXPORT);
        let export = || {
            let mut written = WrittenFiles::default();
            self.weights(Some(&base.identity)).write(engine, &partial, &mut written)?;
            on_rank0(engine.world, || {
                // A README that is there now is a person's.
                let has_card = output::is_present(&dir.join(ModelCard::FILE));
                let card = (!has_card).then(|| self.card(base, progress));
                written.files.extend(self.write_metadata(&partial, self.dtype, card, progress)?);
                let steps = progress.run.steps;
                let flags = normalized_flags(self.options, self.inputs, steps);
                let plateau =
                    progress.plateau.as_ref().filter(|_| progress.reason_to_stop(self.options).is_some());
                let stopped_early = plateau.map(|plateau| plateau.evaluations);
                let run = FinishedRun { steps, stopped_early, recipe: Some(recipe.clone()), flags };
                let record = ExportRecord::new(base.clone(), Some(run), written.checksums(&partial)?);
                record.write(&partial)?;
                let aside = moves::publish_export(dir, &record)?;
                Ok((written.files, aside.map(|aside| Event::warning(moves::displaced(&aside)))))
            })
        };
        export().inspect_err(|_| {
            if engine.world.rank() == 0 {
                _ = output::remove_partial(&partial);
            }
        })
    }

    fn weights(&self, base: Option<&BaseIdentity>) -> TensorFiles {
        self.tensor_files(State::Weights, self.weights_stem(), self.dtype, base)
    }

    pub(crate) fn tensor_files(
        &self,
        state: State,
        stem: &str,
        dtype: hub::Dtype,
        base: Option<&BaseIdentity>,
    ) -> TensorFiles {
        TensorFiles::new((&self.plan.decoder, &self.model), state, stem, dtype, base)
    }

    fn card(&self, base: &Base, progress: &Progress) -> ModelCard {
        let facts = [
            ("Steps", progress.run.steps.to_string()),
            ("Epochs", format!("{:.2}", progress.epoch)),
            ("Rows in a step", self.plan.steps.rows_per_step.to_string()),
            ("Tokens", progress.run.tokens.to_string()),
            ("Mean training loss", format!("{:.4}", progress.run.mean_loss())),
        ];
        let facts = facts.map(|(label, value)| (label.to_owned(), value)).to_vec();
        let dataset = self.inputs.train.sources.join(", ");
        let method = self.options.loss.objective.method();
        ModelCard {
            method_tag: method.name(),
            method_name: method.full_name(),
            base_model: base.name.clone(),
            base_is_on_hub: base.on_hub,
            dataset,
            facts,
        }
    }

    /// The result has the fields of transformers' `TrainerState`, so that its `load_from_json` reads it.
    fn trainer_state(&self, progress: &Progress) -> String {
        let (options, steps) = (self.options, self.plan.steps);
        let interval = |cadence: Cadence| cadence.interval(steps.total);
        let best = progress.best.as_ref();
        let path = |step| checkpoints::path(&options.output_dir, step).display().to_string();
        progress.log_history.trainer_state(&json!({
            "best_global_step": best.map(|best| best.step),
            "best_metric": best.map(|best| best.value),
            "best_model_checkpoint": best.map(|best| path(best.step)),
            "epoch": progress.epoch,
            "eval_steps": interval(options.evaluation.cadence),
            "global_step": progress.run.steps,
            "logging_steps": interval(options.logging.cadence),
            "max_steps": steps.total,
            "num_input_tokens_seen": progress.run.tokens,
            "num_train_epochs": steps.total.div_ceil(steps.per_epoch),
            "save_steps": interval(options.saving.cadence),
            "total_flos": self.plan.flops(progress.run.tokens),
            "train_batch_size": options.batch.per_device_train,
        }))
    }
}
