//! The files of the models to score, and the data as each one's tokenizer has it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use comm::{Fingerprint, Peers};
use config::Options;
use config::options::EvalJob;
use data::{DataOptions, ModelLimits, Prepared, Split, TemplateOverride};
use hub::{ModelFiles, Need, Tokenizer};
use model::Decoder;
use quant::Scheme;
use serde::{Deserialize, Serialize};

use crate::inputs::{check_same_on_all_machines, find_model, kl_batch_size, sample_weights};
use crate::objective;
use crate::output::{RunFiles, newest_checkpoint};
use crate::records::{ExportRecord, RECORD, Recipe, Record, read_json};
use crate::weights::pretrained::Pretrained;
use crate::weights::quantization::{self, StoredQuantization};
use crate::weights::{adapter, read_spec};

#[derive(Serialize, Deserialize)]
pub(super) struct EvalInputs {
    pub(super) candidates: Vec<Candidate>,
    pub(super) notes: Vec<String>,
    pub(super) warnings: Vec<String>,
}

/// A model to score, with all that its score depends on.
#[derive(Serialize, Deserialize)]
pub(super) struct Candidate {
    pub(super) name: String,
    pub(super) model: Stored,
    /// Only DPO and KTO have one.
    pub(super) reference: Option<Stored>,
    pub(super) data: Prepared,
    /// KTO's KL term and DPO's AOT losses are defined over this many rows.
    pub(super) rows_per_step: usize,
}

/// A model's files, and how its weights change as they are loaded.
#[derive(Serialize, Deserialize)]
pub(super) struct Stored {
    pub(super) files: Pretrained,
    /// The name of the scheme by which the base is quantised as it is loaded.
    scheme: Option<String>,
    /// The rows of the embedding, if it must grow for tokens that it lacks.
    grown_vocab_size: Option<usize>,
}

impl EvalInputs {
    pub(super) fn find(options: &Options, job: &EvalJob, ranks: usize) -> Result<Self> {
        let (mut notes, mut paths) = (Vec::new(), Vec::new());
        for name in &job.request.models {
            let newest = newest_checkpoint(Path::new(name))?.map(|path| path.display().to_string());
            notes.extend(
                newest.as_ref().map(|newest| format!("{name} has no exported model, so {newest} is taken")),
            );
            paths.push(newest.unwrap_or(name.clone()));
        }
        // With its run's own step, a model gets the loss that it got in training, on any number of ranks.
        let recorded = paths.iter().filter_map(|path| recipe(path.as_ref()));
        let mut of_this_method =
            recorded.filter(|recipe| recipe.flags.is_of_same_method(&options.effective_flags));
        let rows_per_step = of_this_method
            .next()
            .map_or(options.batch.step_rows(ranks), |recipe| recipe.rows_per_step.max(1));

        let mut candidates = Vec::new();
        for (name, path) in job.request.models.iter().zip(&paths) {
            let found = Candidate::find(options, job, (name, path), rows_per_step);
            candidates.push(found.with_context(|| format!("cannot evaluate {name}"))?);
        }
        let first = &candidates[0];
        let mut warnings = first.data.warnings.clone();
        notes.extend(first.data.notes.iter().cloned());
        if options.data.evaluates_train_split {
            notes.push("no rows are held out, so all of the data is scored".to_owned());
        }
        if first.reference.is_some() && rows_per_step != options.batch.step_rows(ranks) {
            notes.push(format!("rows are scored {rows_per_step} at a time, as in the run"));
        }
        for other in candidates.iter().filter(|other| other.data.fingerprint != first.data.fingerprint) {
            warnings.push(format!(
                "{} and {} have different tokenizers or chat templates, so their losses are over different tokens.",
                first.name, other.name
            ));
        }
        Ok(Self { candidates, notes, warnings })
    }

    /// All ranks call this. It fails unless all machines have the same models and rows.
    pub(super) fn compare(&self, job: &EvalJob, peers: &Peers) -> Result<()> {
        check_same_on_all_machines(peers, || {
            let models = self.candidates.iter().flat_map(Candidate::models);
            let files = models.flat_map(|(_, model)| model.files.adapter.iter().chain([&model.files.base]));
            let weights = files
                .map(|files| Ok((files.config(), sample_weights(files)?)))
                .collect::<Result<Vec<_>>>()?;
            let rows = self.candidates.iter().map(|each| (&each.data.fingerprint, each.rows_per_step));
            Ok(vec![
                Fingerprint::new("the models", &weights),
                Fingerprint::new("the data", &Vec::from_iter(rows)),
                Fingerprint::new("--worst_rows", &job.request.worst_rows),
            ])
        })
    }
}

/// Returns what a checkpoint or an export records of its run.
fn recipe(dir: &Path) -> Option<Recipe> {
    let of_checkpoint = read_json(dir, RECORD).ok().map(|record: Record| record.recipe);
    of_checkpoint.or_else(|| ExportRecord::read(dir)?.run?.recipe)
}

impl Candidate {
    fn find(
        options: &Options,
        job: &EvalJob,
        (name, path): (&str, &str),
        rows_per_step: usize,
    ) -> Result<Self> {
        let mut model = Stored::find(options, job, path)?;
        let spec = model.decoder()?.0.spec;
        let (tokenizer, template_override) = model.tokenizer_for(options)?;
        let known_ids = model.files.tokenizer()?.id_count();
        ensure!(
            model.files.adapter.is_none() || tokenizer.id_count() == known_ids,
            "the adapter has no rows for the tokens that --chat_template_path or --additional_special_tokens adds; leave \
             the flag out"
        );
        // As in training, a new token's row starts as the mean of the others.
        model.grown_vocab_size =
            Some(tokenizer.id_count()).filter(|&ids| ids > known_ids.max(spec.vocab_size()));
        let vocab_size = model.grown_vocab_size.unwrap_or(spec.vocab_size());

        let has_reference = objective::choose(&options.loss.objective).has_reference();
        let reference =
            has_reference.then(|| Stored::reference(options, &model, &tokenizer, vocab_size)).transpose()?;
        let data = DataOptions {
            template_override,
            template_time: recipe(path.as_ref()).and_then(|recipe| recipe.template_time),
            kl_batch_size: kl_batch_size(options, rows_per_step)?,
            ..options.data.clone()
        };
        let limits = ModelLimits { vocab_size, max_positions: spec.max_positions() };
        let data = data::prepare(&data, Split::Eval, &tokenizer, limits, RunFiles::entries)?;
        Ok(Self { name: name.to_owned(), model, reference, data, rows_per_step })
    }

    /// Yields the candidate with each model that must be loaded for it.
    pub(super) fn models(&self) -> impl Iterator<Item = (&Self, &Stored)> {
        self.reference.iter().chain([&self.model]).map(move |model| (self, model))
    }

    /// Whether the reference gives the two the same log-probabilities.
    pub(super) fn has_reference_of(&self, other: &Self) -> bool {
        let held = |candidate: &Self| {
            candidate
                .reference
                .as_ref()
                .map(|reference| (reference.scheme.clone(), reference.grown_vocab_size))
        };
        self.data.fingerprint == other.data.fingerprint && held(self) == held(other)
    }
}

impl Stored {
    fn find(options: &Options, job: &EvalJob, path: &str) -> Result<Self> {
        let named_base = || find_model(options, Need::Weights);
        let is_at_revision = path == options.model.name_or_path && options.model.revision.is_some();
        let files = if is_at_revision { named_base()? } else { ModelFiles::find_model_or_adapter(path)? };
        let (base, adapter) = match (files.is_adapter(), &job.base) {
            (false, _) => (files, None),
            (true, Some(base)) if base != path => (named_base()?, Some(files)),
            (true, _) => (adapter::find_base(&files, None, Need::Weights)?, Some(files)),
        };
        let scheme = match options.model.quantization {
            Some(asked) => Some(quantization::scheme(asked)),
            None => adapter.as_ref().map_or(Ok(None), quantization::recorded)?,
        };
        let scheme = scheme.map(|scheme| scheme.to_string());
        Ok(Self { files: Pretrained { base, adapter }, scheme, grown_vocab_size: None })
    }

    /// Returns the model as a run that ended in `model` had it at its start. It reads the ids of `tokenizer`.
    fn reference(options: &Options, model: &Self, tokenizer: &Tokenizer, vocab_size: usize) -> Result<Self> {
        let base = find_model(options, Need::Weights)?;
        let adapter = options.lora.as_ref().and_then(|lora| lora.adapter.as_deref());
        let adapter = adapter.map(ModelFiles::find_adapter).transpose()?;
        let files = Pretrained { base, adapter };
        let mut reference = Self { files, scheme: model.scheme.clone(), grown_vocab_size: None };
        let own_size = reference.decoder()?.0.spec.vocab_size();
        reference.grown_vocab_size = Some(vocab_size).filter(|&size| size > own_size);
        ensure!(
            reference.files.tokenizer()?.inner().get_vocab(false) == tokenizer.inner().get_vocab(false)
                && (reference.files.adapter.is_none() || reference.grown_vocab_size.is_none()),
            "its reference, {}, has another vocabulary; give --model_name_or_path the model that its run began from",
            reference.name()
        );
        Ok(reference)
    }

    pub(super) fn name(&self) -> &str {
        self.files.named().name()
    }

    pub(super) fn decoder(&self) -> Result<(Decoder, StoredQuantization)> {
        let mut decoder = match self.grown_vocab_size {
            Some(size) if self.files.adapter.is_none() => {
                Decoder::frozen(read_spec(&self.files.base)?.with_vocab_size(size))
            }
            _ => self.files.decoder()?,
        };
        let stored = StoredQuantization::of(&self.files.base)?;
        stored.choose(&mut decoder, self.scheme.as_deref().map(str::parse::<Scheme>).transpose()?);
        Ok((decoder, stored))
    }

    /// Returns the tokenizer with the tokens that the flags add, and the template that they name.
    pub(super) fn tokenizer_for(&self, options: &Options) -> Result<(Tokenizer, Option<TemplateOverride>)> {
        let mut tokenizer = self.files.tokenizer()?;
        let template =
            data::add_tokens(&options.data, &mut tokenizer, read_spec(&self.files.base)?.vocab_size())?;
        Ok((tokenizer, template))
    }
}
