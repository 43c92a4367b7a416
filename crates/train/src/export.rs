//! The folder that `from_pretrained` loads. Each rank writes its own slices of the one weight file.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fsdp::State;
use hub::{ExportSettings, ModelCard, Tokenizer, WeightLayout};
use serde_json::json;

use crate::Options;
use crate::engine::Engine;
use crate::inputs::Inputs;
use crate::metrics::Progress;
use crate::options::{Cadence, ExportDtype};
use crate::plan::Plan;

/// Room for the tokenizer, the configs and the journal.
const SMALL_FILE_BYTES: u64 = 32 << 20;

pub(crate) struct Exporter<'a> {
    options: &'a Options,
    inputs: &'a Inputs,
    plan: &'a Plan,
    dtype: hub::Dtype,
    weights: WeightLayout,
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
        let dtype = match options.model.export_dtype {
            ExportDtype::Auto => stored,
            ExportDtype::Float32 => hub::Dtype::F32,
            ExportDtype::Bfloat16 => hub::Dtype::Bf16,
            ExportDtype::Float16 => hub::Dtype::F16,
        };
        let tensors =
            plan.decoder.parameters.iter().map(|parameter| (parameter.name.clone(), parameter.shape.clone()));
        Self {
            options,
            inputs,
            plan,
            dtype,
            weights: WeightLayout::new("model", tensors, dtype, &[]),
            tokenizer,
        }
    }

    pub(crate) fn check_room(&self) -> Result<()> {
        let dir = &self.options.output_dir;
        let (needed, free) = (self.weights.total_bytes() + SMALL_FILE_BYTES, hub::free_space(dir)?);
        ensure!(
            free >= needed,
            "the model needs {} MiB in {}, which has {} MiB free; free some space or choose another --output_dir",
            needed.div_ceil(1 << 20),
            dir.display(),
            free >> 20
        );
        Ok(())
    }

    /// All ranks call this. Rank 0 gets the names of the files.
    pub(crate) fn export(&self, engine: &Engine, progress: &Progress) -> Result<Vec<PathBuf>> {
        let dir = &self.options.output_dir;
        write_tensors(engine, State::Weights, &self.weights, dir)
            .inspect_err(|_| self.weights.discard(dir))?;
        let Some(tokenizer) = &self.tokenizer else { return Ok(Vec::new()) };
        let mut files = self.weights.finish(dir)?;
        files.extend(hub::write_model_folder(dir, &self.inputs.files, tokenizer, &self.settings(progress))?);
        hub::write_atomically(
            &dir.join("trainer_state.json"),
            format!("{:#}\n", self.trainer_state(progress)),
        )?;
        files.push("trainer_state.json".into());
        Ok(files)
    }

    fn settings(&self, progress: &Progress) -> ExportSettings {
        let data = &self.inputs.train;
        let facts = [
            ("Steps", progress.run.steps.to_string()),
            ("Epochs", format!("{:.2}", progress.epoch)),
            ("Rows in a step", self.plan.steps.rows_per_step.to_string()),
            ("Tokens", progress.run.tokens.to_string()),
            ("Mean training loss", format!("{:.4}", progress.run.mean_loss())),
        ];
        let facts = facts.map(|(label, value)| (label.to_owned(), value)).to_vec();
        ExportSettings {
            dtype: self.dtype,
            extra_eos_ids: data.end_of_turn_id.into_iter().collect(),
            chat_template: data.chat_template.clone(),
            eos_token: data.eos_token.clone(),
            card: Some(ModelCard { dataset: data.sources.join(", "), facts }),
        }
    }

    /// With the fields of transformers' `TrainerState`, so that its `load_from_json` reads it.
    fn trainer_state(&self, progress: &Progress) -> serde_json::Value {
        let (options, steps) = (self.options, self.plan.steps);
        let interval = |cadence: Cadence| cadence.interval(steps.total);
        json!({
            "best_global_step": null,
            "best_metric": null,
            "best_model_checkpoint": null,
            "epoch": progress.epoch,
            "eval_steps": interval(options.evaluation.cadence),
            "global_step": progress.run.steps,
            "log_history": progress.log_history,
            "logging_steps": interval(options.logging.cadence),
            "max_steps": steps.total,
            "num_input_tokens_seen": progress.run.tokens,
            "num_train_epochs": steps.total.div_ceil(steps.per_epoch),
            "save_steps": interval(options.save),
            "total_flos": self.plan.operations(progress.run.tokens),
            "train_batch_size": options.batch.per_device_train,
        })
    }
}

/// Returns once every rank's slices are on the disk, under the layout's temporary names.
fn write_tensors(engine: &Engine, state: State, layout: &WeightLayout, dir: &Path) -> Result<()> {
    if engine.world.rank() == 0 {
        layout.create(dir)?;
    }
    engine.world.barrier()?;
    let writer = layout.writer(dir)?;
    engine.sharded.save(state, |parameter, first, values| writer.write(parameter, first, values))?;
    writer.sync()?;
    engine.world.barrier()
}
