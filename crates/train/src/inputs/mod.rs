//! The model's files and the tokenized data. One rank of each machine finds them, and tells the others.

mod compare;
mod flags;
pub(crate) mod prompts;
mod untrained_tokens;
mod vocabulary;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub(crate) use compare::{check_same_on_all_machines, compare_inputs, sample_weights};
use config::Options;
use config::options::{Kto, KtoLoss, Length, Objective, Samples};
use data::{DataOptions, ModelLimits, Prepared, Split, TemplateTime};
pub(crate) use flags::normalized_flags;
use hub::{ADAPTER_CONFIG, ExportSettings, ModelFiles, Need, Tokenizer};
use model::Decoder;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twox_hash::XxHash3_64;

use crate::inputs::prompts::Prompts;
use crate::inputs::vocabulary::Vocabulary;
use crate::output::{InputFiles, RunFiles, checkpoints};
use crate::records::{Checksum, ExportRecord, RECORD, Record, read_json};
use crate::weights::read_spec;

#[derive(Serialize, Deserialize)]
pub(crate) struct Inputs {
    pub(crate) files: ModelFiles,
    /// The adapter to train further.
    pub(crate) adapter: Option<ModelFiles>,
    /// A hash of its files as they were at the start.
    pub(crate) adapter_hash: Option<String>,
    pub(crate) vocabulary: Vocabulary,
    pub(crate) train: Prepared,
    pub(crate) eval: Option<Prepared>,
    /// The prompts of `--sample_prompts`.
    pub(crate) prompts: Option<Prompts>,
}

impl Inputs {
    /// Finds everything but the model's weights, for a job of `ranks`.
    pub(crate) fn find(options: &Options, ranks: usize) -> Result<(Self, Tokenizer)> {
        options.check_batch_size(ranks)?;
        let files = find_model(options, Need::Metadata)?;
        let (model, mut tokenizer) = (read_spec(&files)?, Tokenizer::load(&files)?);
        let adapter = options.lora.as_ref().and_then(|lora| lora.adapter.as_deref());
        let adapter = adapter.map(ModelFiles::find_adapter).transpose()?;
        // Tokenizing may take long, so a mistake in the adapter's settings is found first.
        let resumed = resumed_adapter_config(options);
        let (vocabulary, template_override) =
            Vocabulary::new(options, (&files, adapter.as_ref()), &mut tokenizer, resumed.as_ref())?;
        let prompts = options.samples.as_ref().map(prompts::read).transpose()?;
        let limits = ModelLimits { vocab_size: vocabulary.size, max_positions: model.max_positions() };
        let data = DataOptions {
            template_override,
            template_time: resumed_template_time(options),
            rows_needed: rows_streamed(options, ranks),
            kl_batch_size: kl_batch_size(options, options.batch.step_rows(ranks))?,
            ..options.data.clone()
        };
        let prepare = |split| data::prepare(&data, split, &tokenizer, limits, RunFiles::entries);
        let train = prepare(Split::Train)?;
        let eval = options.evaluation.is_wanted().then(|| prepare(Split::Eval)).transpose()?;
        eval.iter().try_for_each(|eval| data::check_no_overlap(&data, &train, eval))?;
        let adapter_hash = adapter.as_ref().map(hash_files).transpose()?;
        let mut inputs = Self { files, adapter, adapter_hash, vocabulary, train, eval, prompts: None };
        if let Some((samples, prompts)) = options.samples.as_ref().zip(prompts) {
            let settings = inputs.with_text_settings(options, ExportSettings::new(hub::Dtype::F32));
            let tokenized = Prompts::new(samples, &prompts, (&inputs.files, &settings), &tokenizer, limits);
            inputs.prompts = Some(tokenized.context("--sample_prompts")?);
        }
        // Weights in a folder cost no download, so even a plan can look at them. It also works without any.
        if inputs.vocabulary.awaits_weights && inputs.files.hub_name().is_none() {
            _ = inputs.fetch_weights(options, &tokenizer);
        }
        Ok((inputs, tokenizer))
    }

    /// Finds or downloads the weights, and makes the choices that depend on them.
    pub(crate) fn fetch_weights(&mut self, options: &Options, tokenizer: &Tokenizer) -> Result<()> {
        self.files = find_model(options, Need::Weights)?;
        if self.vocabulary.awaits_weights {
            self.vocabulary.add_untrained(options, &self.files, tokenizer, &self.train)?;
        }
        Ok(())
    }

    pub(crate) fn decoder(&self, options: &Options) -> Result<Decoder> {
        self.vocabulary.decoder(options, &self.files, self.adapter.as_ref())
    }

    /// Adds to `settings` what training changes about the saved model's template and special tokens.
    pub(crate) fn with_text_settings(&self, options: &Options, settings: ExportSettings) -> ExportSettings {
        let (data, continued) = (&self.train, self.adapter.as_ref());
        let of_adapter = continued.into_iter().flat_map(ModelFiles::generation_eos_ids);
        ExportSettings {
            extra_eos_ids: of_adapter.chain(data.end_of_turn_id).collect(),
            chat_template: data.chat_template.clone(),
            raw_prompts: data.raw_prompts.or(continued.map(ModelFiles::takes_raw_prompts)),
            eos_token: data.eos_token.clone(),
            pad_token: options.data.pad_token.clone(),
            ..settings
        }
    }

    /// Lists the files that the job reads, which must stay where they are.
    pub(crate) fn input_files(&self, options: &Options) -> InputFiles {
        let mut files = InputFiles::default();
        files.add(self.files.paths(), &format!("the starting model, {}", self.files.name()));
        if let Some(adapter) = &self.adapter {
            files.add(adapter.paths(), &format!("the starting adapter, {}", adapter.name()));
        }
        for path in self.splits().flat_map(|split| &split.files) {
            files.add([path], &format!("the data file, {}", path.display()));
        }
        if let Some(Samples { prompts, .. }) = &options.samples {
            files.add([prompts], &format!("the prompts, {}", prompts.display()));
        }
        if let Some(path) = &options.data.chat_template_path {
            let input = format!("the chat template, {path}");
            files.add([path], &input);
            if let Some(Ok(template_model)) =
                Path::new(path).is_dir().then(|| ModelFiles::find(path, None, Need::Metadata))
            {
                files.add(template_model.paths(), &input);
            }
        }
        files
    }

    pub(crate) fn splits(&self) -> impl Iterator<Item = &Prepared> {
        std::iter::once(&self.train).chain(&self.eval)
    }
}

/// Returns the rows that `--max_steps` takes from a stream, or `None` if all of the data is needed.
fn rows_streamed(options: &Options, ranks: usize) -> Option<usize> {
    let Length::Steps(steps) = options.length else { return None };
    options.data.dataset_streaming.then(|| options.batch.step_rows(ranks).saturating_mul(steps as usize))
}

/// Returns the rows among which KTO mismatches prompts and answers, if its loss has a KL term.
pub(crate) fn kl_batch_size(options: &Options, rows_per_step: usize) -> Result<Option<usize>> {
    let Objective::Kto(Kto { loss: KtoLoss::Kto, .. }) = options.loss.objective else { return Ok(None) };
    ensure!(
        rows_per_step > 1,
        "KTO estimates its KL term by giving each prompt another row's answer, and a step has only one row; raise \
         --per_device_train_batch_size or --gradient_accumulation_steps, or use --loss_type apo_zero_unpaired"
    );
    Ok(Some(rows_per_step))
}

/// Returns the checkpoints that this job may resume from, the likeliest first. The one that it takes is verified later.
fn resume_candidates(options: &Options) -> impl Iterator<Item = PathBuf> {
    let (dir, resume) = (&options.output_dir, &options.saving.resume);
    let steps = if resume.newest { checkpoints::steps(dir).unwrap_or_default() } else { Vec::new() };
    steps.into_iter().rev().map(|step| checkpoints::path(dir, step)).chain(resume.path.clone())
}

fn resumed_adapter_config(options: &Options) -> Option<Value> {
    let mut ours = resume_candidates(options).filter(|path| checkpoints::is_ours(path));
    ours.find_map(|path| read_json(&path, ADAPTER_CONFIG).ok())
}

/// Returns the time that the chat template printed in the run that this job resumes.
fn resumed_template_time(options: &Options) -> Option<TemplateTime> {
    let (dir, resume) = (&options.output_dir, &options.saving.resume);
    let Some((record, checkpoint)) =
        resume_candidates(options).find_map(|path| Some((read_json::<Record>(&path, RECORD).ok()?, path)))
    else {
        return resume.newest.then(|| ExportRecord::read(dir)?.run?.template_time()).flatten();
    };
    if record.base.is_some() {
        return record.recipe.template_time;
    }
    // A record without a base has no template time either. The day on which the run began is the best guess.
    TemplateTime::start_of_day(report::run_start_time(&checkpoint.join(".."))? as i64).ok()
}

fn hash_files(files: &ModelFiles) -> Result<String> {
    let crc = |path: &Path| {
        Checksum::of(path, None)
            .map(|checksum| checksum.crc32)
            .with_context(|| format!("cannot read {}", path.display()))
    };
    let crcs = files.paths().map(crc).collect::<Result<BTreeSet<u32>>>()?;
    Ok(format!("{:016x}", XxHash3_64::oneshot(bytemuck::cast_slice(&Vec::from_iter(crcs)))))
}

pub(crate) fn find_model(options: &Options, need: Need) -> Result<ModelFiles> {
    ModelFiles::find(&options.model.name_or_path, options.model.revision.as_deref(), need)
}
