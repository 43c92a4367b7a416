//! Finds the checkpoint to resume from, and checks that this job can resume from it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use comm::Collectives;
use config::compat::peft;
use config::flags::OnResume::{self, BaseModel, Hyperparameter, RunLength};
use config::flags::{self, Flag, key};
use config::options::Cadence;
use data::Split;
use fsdp::State;
use hub::{ADAPTER_CONFIG, Dtype, ModelFiles};

use super::read::VerifiedCheckpoint;
use super::{CheckpointKind, Checkpoints, reference};
use crate::distributed::consensus::{agree, broadcast, on_rank0, share_failure};
use crate::engine::Engine;
use crate::engine::splits::Data;
use crate::metrics::{Best, Progress, experts};
use crate::output::{RunFiles, checkpoints, is_same};
use crate::records::{Contents, Recipe, Record, frozen_hash, read_json};
use crate::weights::adapter;
use crate::weights::identity::{Base, BaseIdentity};

const ONLY_MODEL: &str = "it holds only the model, as under --save_only_model, so it has no optimizer state; to \
                          start a new run from its weights, give it as --model_name_or_path";

/// Where a job starts: from a checkpoint, or else from the starting model.
#[derive(Default)]
pub(crate) struct ResumeFrom {
    checkpoint: Option<(VerifiedCheckpoint, Record)>,
    /// The checkpoint that the record names as the best, if it is still there.
    best: Option<VerifiedCheckpoint>,
    pub(crate) warnings: Vec<String>,
}

impl ResumeFrom {
    pub(crate) fn step(&self) -> Option<u64> {
        self.checkpoint.as_ref().map(|(_, record)| record.progress.run.steps)
    }

    /// Returns the step and the kind of the checkpoint, if it is in `output_dir`.
    pub(crate) fn saved_in(&self, output_dir: &Path) -> Option<(u64, CheckpointKind)> {
        let (_, record) = self.checkpoint.as_ref()?;
        Some((self.step_in(output_dir)?, CheckpointKind { contents: record.contents, dtype: Dtype::F32 }))
    }

    pub(crate) fn run(&self) -> Option<String> {
        self.checkpoint.as_ref().map(|(_, record)| record.run.clone())
    }

    pub(crate) fn dir(&self) -> Option<&Path> {
        self.checkpoint.as_ref().map(|(verified, _)| verified.dir.as_path())
    }

    /// Returns the step that the run resumes from, if its checkpoint is in `output_dir`.
    pub(crate) fn step_in(&self, output_dir: &Path) -> Option<u64> {
        let dir = self.dir()?;
        // The checkpoint may be a link in that folder, or be reached through one elsewhere.
        let parents = [dir.join(".."), Path::new(".").join(dir.parent()?)];
        self.step().filter(|_| parents.iter().any(|parent| is_same(parent, output_dir)))
    }

    /// Returns the best checkpoint so far, with its step.
    pub(crate) fn best(&self) -> Option<(u64, &VerifiedCheckpoint)> {
        let (_, record) = self.checkpoint.as_ref()?;
        Some((record.progress.best.as_ref()?.step, self.best.as_ref()?))
    }

    /// Returns the checkpoints that the job reads.
    pub(crate) fn checkpoints(&self) -> impl Iterator<Item = &VerifiedCheckpoint> {
        self.checkpoint.iter().map(|(verified, _)| verified).chain(&self.best)
    }

    pub(crate) fn progress(&self) -> Progress {
        self.checkpoint.as_ref().map(|(_, record)| record.progress.clone()).unwrap_or_default()
    }

    /// Adds what the checkpoint knows of the reference. Its training rows are this job's, but its evaluation's may not be.
    pub(crate) fn read_reference(&self, recipe: &Recipe, data: &mut Data) -> Result<()> {
        let Some((verified, record)) = &self.checkpoint else { return Ok(()) };
        reference::read(verified, Split::Train, data)?;
        if record.recipe.eval_fingerprint == recipe.eval_fingerprint {
            reference::read(verified, Split::Eval, data)?;
        }
        Ok(())
    }

    /// Whether the job must read the weights of the model in `files`. Fine-tuning in full resumes without them,
    /// but a model under another name has to prove that it is the same.
    pub(crate) fn needs_base_weights(&self, files: &ModelFiles, recipe: &Recipe, is_lora: bool) -> bool {
        let Some((_, record)) = self.checkpoint.as_ref().filter(|_| !is_lora) else { return true };
        let is_own_checkpoint = checkpoints::is_of_run(files.name().as_ref(), &record.run);
        record.knows_base() && recipe.flags.renames_base(&record.recipe.flags) && !is_own_checkpoint
    }

    /// Returns the run's base, given that the model in `files` has the identity `found`. Fails if that is another
    /// model.
    pub(crate) fn base(&self, files: &ModelFiles, found: BaseIdentity) -> Result<Base> {
        let Some((verified, Record { base: Some(recorded), recipe, .. })) = &self.checkpoint else {
            return Ok(Base::new(files, found));
        };
        found.check(files.name(), &recorded.identity).map_err(|difference| {
            // The folder that the run began from may hold another model by now.
            let name = recipe.flags.get(key::model_name_or_path).and_then(|name| name.as_str());
            let name = name.filter(|&name| name != files.name()).map(report::shell_quote);
            let revision = recipe.flags.get(key::model_revision).and_then(|revision| revision.as_str());
            anyhow!(
                "{}: {difference}\nGive the model that the run began from, with --model_name_or_path{}{}, or start \
                 afresh in another --output_dir.",
                cannot_resume(&verified.dir),
                name.map(|name| format!(" {name}")).unwrap_or_default(),
                revision.map(|revision| format!(" --model_revision {}", report::shell_quote(revision))).unwrap_or_default()
            )
        })?;
        Ok(if found.weights_hash.is_some() { Base::new(files, found) } else { recorded.clone() })
    }
}

impl Checkpoints<'_> {
    /// All ranks call this. It changes no file.
    pub(crate) fn find_resume_point(
        &self,
        world: &dyn Collectives,
        files: &ModelFiles,
        recipe: &Recipe,
    ) -> Result<ResumeFrom> {
        let (resume, mut resume_from) = (&self.options.saving.resume, ResumeFrom::default());
        if resume.newest {
            resume_from.checkpoint = self.find_newest(world, &mut resume_from.warnings)?;
        }
        if let (None, Some(dir)) = (&resume_from.checkpoint, &resume.path) {
            let read = VerifiedCheckpoint::check(world, dir)?.and_then(|verified| {
                let record = verified.record()?;
                ensure!(self.is_resumable(&verified, &record), ONLY_MODEL);
                Ok((verified, record))
            });
            resume_from.checkpoint = Some(agree(world, read.with_context(|| cannot_resume(dir)))?);
        }
        if let Some((verified, Record { base: base @ None, .. })) = &mut resume_from.checkpoint {
            // With no record of the base, a whole model still has the base's config.
            let config = read_json(&verified.dir, "config.json").ok();
            *base = config.map(|config| Base::new(files, BaseIdentity::of_config(&config)));
        }
        agree(world, resume_from.base(files, BaseIdentity::of_config(files.config())))?;
        let Some((verified, record)) = &mut resume_from.checkpoint else { return Ok(resume_from) };
        let comparable = check_comparable(&record.recipe, recipe);
        let dropped =
            record.progress.plateau.take_if(|plateau| comparable.is_err() || !plateau.is_of(self.options));
        if dropped.is_some() && self.options.evaluation.early_stopping.is_some() {
            let warning =
                "Early stopping counts anew, since its metric, threshold, loss or data has changed.";
            resume_from.warnings.push(warning.to_owned());
        }
        let changes =
            self.check_compatible(verified, record, recipe).with_context(|| cannot_resume(&verified.dir));
        resume_from.warnings.extend(agree(world, changes)?);

        let wanted = self.options.saving.best.as_ref();
        let is_wanted = |best: &Best| wanted.is_some_and(|by| by.is(&best.metric, best.greater_is_better));
        if let Some(best) = record.progress.best.take().filter(is_wanted) {
            let found = match comparable {
                Ok(()) => find_best(world, verified, record, best.step)?,
                Err(why) => Err(why),
            };
            match found {
                Ok(found) => (resume_from.best, record.progress.best) = (Some(found), Some(best)),
                Err(why) => {
                    resume_from.warnings.push(format!("The search for the best model starts anew: {why:#}."))
                }
            }
        }
        Ok(resume_from)
    }

    /// All ranks call this. It loads the checkpoint's weights and the optimizer's states.
    pub(crate) fn restore(&self, resume_from: &ResumeFrom, engine: &Engine) -> Result<()> {
        let Some((verified, record)) = &resume_from.checkpoint else { return Ok(()) };
        self.states(record.contents).try_for_each(|(state, stem)| verified.load(engine, state, stem))
    }

    /// With no step left to run, the fp32 weights are all that a job needs.
    fn is_resumable(&self, verified: &VerifiedCheckpoint, record: &Record) -> bool {
        let weights = || verified.tensors((State::Weights, self.exporter.weights_stem()), &self.plan.decoder);
        record.contents == Contents::Everything
            || self.has_no_step_left(&record.progress)
                && weights().is_ok_and(|(weights, names)| weights.stored_dtype(names.values()) == Dtype::F32)
    }

    fn has_no_step_left(&self, progress: &Progress) -> bool {
        progress.run.steps == self.plan.steps.total || progress.reason_to_stop(self.options).is_some()
    }

    fn find_newest(
        &self,
        world: &dyn Collectives,
        warnings: &mut Vec<String>,
    ) -> Result<Option<(VerifiedCheckpoint, Record)>> {
        let output = &self.options.output_dir;
        let steps = broadcast(world, 0, &on_rank0(world, || checkpoints::steps(output))?)?;
        let mut skipped: Vec<(PathBuf, anyhow::Error)> = Vec::new();
        for dir in steps.iter().rev().map(|&step| self.path(step)) {
            let verified = match VerifiedCheckpoint::check(world, &dir)? {
                Ok(verified) => verified,
                Err(damage) => {
                    skipped.push((dir, damage));
                    continue;
                }
            };
            let record = agree(world, verified.record().with_context(|| cannot_resume(&dir)))?;
            if self.is_resumable(&verified, &record) {
                warnings.extend(
                    skipped.iter().map(|(dir, why)| format!("Passed over {}: {why:#}.", dir.display())),
                );
                return Ok(Some((verified, record)));
            }
            skipped.push((dir, anyhow!(ONLY_MODEL)));
        }
        // A restart that was given a path falls back on it.
        if self.options.saving.resume.path.is_some() {
            return Ok(None);
        }
        let has_finished =
            broadcast(world, 0, &on_rank0(world, || Ok(RunFiles::scan(output)?.has_finished_run()))?)?;
        // Even a job that saves no checkpoints may have kept its fp32 weights in one.
        if skipped.is_empty() || has_finished && self.options.saving.cadence == Cadence::Never {
            let warning = "The finished run left no checkpoint to resume from, so this job starts afresh.";
            warnings.extend(has_finished.then(|| warning.to_owned()));
            return Ok(None);
        }
        let reasons: String =
            skipped.iter().map(|(dir, why)| format!("\n  {}: {why:#}", dir.display())).collect();
        let refusal = anyhow!(
            "no checkpoint in {} can be resumed; to start afresh, choose another --output_dir, or give \
             --overwrite_output_dir in place of --resume_from_checkpoint{reasons}",
            output.display()
        );
        agree(world, Err(refusal))
    }

    /// Fails unless this job can resume from the checkpoint. Returns a warning about flags that have changed.
    fn check_compatible(
        &self,
        verified: &VerifiedCheckpoint,
        record: &mut Record,
        recipe: &Recipe,
    ) -> Result<Option<String>> {
        let decoder = &self.plan.decoder;
        recipe.flags.check_same_method(&record.recipe.flags)?;
        record.progress.keep_metrics(&experts::all_metrics(&*self.plan.objective, &decoder.spec))?;
        self.check_same_model(verified, record).map_err(|error| {
            match recipe.restore(&record.recipe, model_flags()) {
                Some(remedy) => anyhow!("{error:#}; {remedy}"),
                None => error,
            }
        })?;
        recipe.flags.check_same_kto_loss(&record.recipe.flags)?;
        recipe.check_same_rows(&record.recipe)?;
        ensure!(
            recipe.reference_adapter == record.recipe.reference_adapter,
            "the reference model has changed, since the run began from another adapter or from none; {}",
            recipe
                .restore(&record.recipe, [key::adapter_name_or_path as &Flag])
                .unwrap_or("put back the adapter that --adapter_name_or_path held".into())
        );
        let (done, total) = (record.progress.run.steps, self.plan.steps.total);
        ensure!(
            done <= total,
            "it is at step {done}, past this run's last, {total}; give --max_steps {done} or more"
        );
        // An early stop may have made the weights enough, and a change may have undone that stop.
        ensure!(self.is_resumable(verified, record), ONLY_MODEL);
        let base: &[OnResume] = if record.knows_base() { &[] } else { &[BaseModel] };
        let changes = |classes: &[OnResume]| {
            recipe.flags.changes_since(&record.recipe.flags, &[base, classes].concat()).join(", ")
        };
        let (too_late, classes) = (changes(&[Hyperparameter]), [base, &[Hyperparameter]].concat());
        ensure!(
            !self.has_no_step_left(&record.progress) || too_late.is_empty(),
            "it is at the run's last step, so these changes can no longer take effect: {too_late}; {}. To start afresh, \
             choose another --output_dir, or give --overwrite_output_dir in place of --resume_from_checkpoint",
            recipe
                .restore(&record.recipe, flags::all().filter(|flag| classes.contains(&flag.on_resume)))
                .unwrap_or_default()
        );
        let changes = changes(&[RunLength, Hyperparameter]);
        Ok((!changes.is_empty()).then(|| format!("Changed since the checkpoint: {changes}.")))
    }

    /// Fails unless the checkpoint's tensors mean the same to this job as to the run.
    fn check_same_model(&self, verified: &VerifiedCheckpoint, record: &Record) -> Result<()> {
        let decoder = &self.plan.decoder;
        let has_adapter = verified.files().any(|file| file == Path::new(ADAPTER_CONFIG));
        if let Some(lora) = self.options.lora.as_ref().filter(|_| has_adapter) {
            adapter::check_unchanged(decoder, lora, &read_json(&verified.dir, ADAPTER_CONFIG)?)?;
        }
        ensure!(
            has_adapter || self.options.lora.is_some() || record.frozen == frozen_hash(decoder),
            "other parameters were frozen, through --frozen_parameters or --unfrozen_parameters"
        );
        self.states(record.contents).try_for_each(|state| verified.tensors(state, decoder).map(drop))
    }
}

/// Fails unless this job's evaluations can be compared with those of the `saved` run.
fn check_comparable(saved: &Recipe, recipe: &Recipe) -> Result<()> {
    let changes = recipe.flags.changes_of_loss(&saved.flags);
    ensure!(changes.is_empty(), "the loss has changed, through {}", changes.join(", "));
    ensure!(
        saved.eval_fingerprint.is_none() || saved.eval_fingerprint == recipe.eval_fingerprint,
        "the evaluation data has changed"
    );
    Ok(())
}

/// The flags that decide which tensors are trained, and what they mean.
fn model_flags() -> impl Iterator<Item = &'static Flag> {
    let own: [&Flag; 5] = [
        key::use_peft,
        key::adapter_name_or_path,
        key::frozen_parameters,
        key::unfrozen_parameters,
        key::additional_special_tokens,
    ];
    own.into_iter().chain(peft::lora_flags().into_iter().filter(|flag| flag.name != key::lora_dropout.name))
}

/// Returns the checkpoint of `step`, which lies beside the one that is `resumed`, or beside what that is a link to.
fn find_best(
    world: &dyn Collectives,
    resumed: &VerifiedCheckpoint,
    record: &Record,
    step: u64,
) -> Result<Result<VerifiedCheckpoint>> {
    if step == record.progress.run.steps {
        return Ok(Ok(resumed.clone()));
    }
    let beside = |dir: &Path| dir.with_file_name(checkpoints::name(step));
    let dir = match resumed.dir.canonicalize() {
        Ok(target) if !beside(&resumed.dir).exists() => beside(&target),
        _ => beside(&resumed.dir),
    };
    let found = VerifiedCheckpoint::check(world, &dir)?.and_then(|verified| {
        ensure!(checkpoints::is_of_run(&dir, &record.run), "it is another run's");
        Ok(verified)
    });
    share_failure(world, found.with_context(|| format!("the best so far was {}", dir.display())))
}

fn cannot_resume(dir: &Path) -> String {
    format!("cannot resume from {}", dir.display())
}
