//! Checkpoints: folders that `from_pretrained` loads, and that also hold all that resuming needs.
//!
//! One is written under a hidden name, by all ranks at once, and is renamed when it is whole and on the disk.
//! So whenever the job dies, each `checkpoint-N` is complete.

mod best;
mod prune;
mod read;
mod reference;
mod resume;

use std::path::{Path, PathBuf};

use anyhow::Result;
use config::Options;
use config::options::Cadence;
use fsdp::State;
use hub::Dtype;
use report::Event;

use crate::distributed::consensus::on_rank0;
use crate::engine::Engine;
use crate::engine::splits::Data;
use crate::export::Exporter;
use crate::export::tensor_files::TensorFiles;
use crate::metrics::Progress;
use crate::output::{self, checkpoints};
use crate::plan::Plan;
use crate::plan::steps::Step;
use crate::records::{
    CHECKPOINT_VERSION, CHECKSUMS, Contents, Provenance, RECORD, Record, WrittenFiles, frozen_hash,
    write_json,
};
use crate::weights::identity::BaseIdentity;

pub(crate) use best::check_metric;
pub(crate) use prune::Pruner;
pub(crate) use read::VerifiedCheckpoint;
pub(crate) use resume::ResumeFrom;

pub(crate) struct Checkpoints<'a> {
    pub(crate) options: &'a Options,
    pub(crate) plan: &'a Plan,
    pub(crate) exporter: &'a Exporter<'a>,
}

/// What a checkpoint holds, and the dtype of its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CheckpointKind {
    pub(crate) contents: Contents,
    pub(crate) dtype: Dtype,
}

impl CheckpointKind {
    /// The model's file holds the master weights themselves, which saves writing them twice.
    pub(crate) const RESUMABLE: Self = Self { contents: Contents::Everything, dtype: Dtype::F32 };
    pub(crate) const FP32_MODEL: Self = Self { contents: Contents::Model, dtype: Dtype::F32 };
}

impl Checkpoints<'_> {
    /// Returns what is to be saved after `step` and its evaluation. If that will be the best checkpoint, `progress`
    /// says so.
    pub(crate) fn due(&self, step: &Step, progress: &mut Progress) -> Option<CheckpointKind> {
        let (saving, total) = (&self.options.saving, self.plan.steps.total);
        let is_last = step.number == total || progress.reason_to_stop(self.options).is_some();
        let mut is_due = saving.cadence.is_due(step.number, total, step.ends_epoch)
            || saving.cadence != Cadence::Never && is_last;
        let best_by = saving.best.as_ref().filter(|by| is_due || by.always_saved);
        if let Some(best) = best_by.and_then(|by| best::new_best(by, progress)) {
            (progress.best, is_due) = (Some(best), true);
        }
        is_due.then(|| self.usual_kind())
    }

    pub(crate) fn usual_kind(&self) -> CheckpointKind {
        let saving = &self.options.saving;
        if !saving.only_model {
            CheckpointKind::RESUMABLE
        } else if saving.loads_best() {
            // Any of them may become the result, of which nothing must be rounded away yet.
            CheckpointKind::FP32_MODEL
        } else {
            CheckpointKind { contents: Contents::Model, dtype: self.exporter.dtype }
        }
    }

    /// All ranks call this. Rank 0 gets the events that report it.
    pub(crate) fn save(
        &self,
        engine: &Engine,
        provenance: &Provenance,
        progress: &Progress,
        data: &Data,
        kind: CheckpointKind,
    ) -> Result<Vec<Event>> {
        let (dir, step) = (&self.options.output_dir, progress.run.steps);
        let partial = checkpoints::partial_path(dir, step);
        let save = || {
            let mut written = WrittenFiles::default();
            for files in self.tensor_files(kind, Some(&provenance.base.identity)) {
                files.write(engine, &partial, &mut written)?;
            }
            on_rank0(engine.world, || {
                written.files.extend(reference::write(&partial, data)?);
                let files = self.complete(&partial, written, provenance, progress, kind)?;
                let notice = checkpoints::publish(dir, step, &files, &provenance.run)?;
                let (epoch, checkpoint) = (progress.epoch, Some(checkpoints::name(step).into()));
                let saved = report::Saved { step, epoch, checkpoint, files, weights_step: None };
                Ok(notice.into_iter().chain([Event::Saved(saved)]).collect())
            })
        };
        save().inspect_err(|_| {
            if engine.world.rank() == 0 {
                _ = output::remove_partial(&partial);
            }
        })
    }

    /// Writes all but the tensors, and returns the names of all files.
    fn complete(
        &self,
        dir: &Path,
        mut written: WrittenFiles,
        Provenance { run, base, recipe }: &Provenance,
        progress: &Progress,
        CheckpointKind { contents, dtype }: CheckpointKind,
    ) -> Result<Vec<PathBuf>> {
        written.files.extend(self.exporter.write_metadata(dir, dtype, None, progress)?);
        let (run, base, recipe) = (run.clone(), Some(base.clone()), recipe.clone());
        let frozen = frozen_hash(&self.plan.decoder);
        write_json(
            dir,
            RECORD,
            &Record { format_version: CHECKPOINT_VERSION, run, contents, base, frozen, recipe, progress },
        )?;
        written.files.push(RECORD.into());
        write_json(dir, CHECKSUMS, &written.checksums(dir)?)?;
        written.files.push(CHECKSUMS.into());
        Ok(written.files)
    }

    /// Returns the size of one checkpoint's tensors.
    pub(crate) fn tensor_bytes(&self, kind: CheckpointKind) -> u64 {
        self.tensor_files(kind, None).iter().map(TensorFiles::bytes).sum()
    }

    fn tensor_files(
        &self,
        CheckpointKind { contents, dtype }: CheckpointKind,
        base: Option<&BaseIdentity>,
    ) -> Vec<TensorFiles> {
        let files = |(state, stem)| self.exporter.tensor_files(state, stem, dtype, base);
        self.states(contents).map(files).collect()
    }

    /// Returns what is kept for each element, the weights first, each with the stem of its file.
    fn states(&self, contents: Contents) -> impl Iterator<Item = (State, &'static str)> {
        let declared = if contents == Contents::Everything { self.plan.optimizer.states() } else { &[] };
        let of_optimizer =
            declared.iter().enumerate().map(|(index, state)| (State::Optimizer(index), state.name));
        [(State::Weights, self.exporter.weights_stem())].into_iter().chain(of_optimizer)
    }

    /// Returns where the checkpoint of `step` lies.
    pub(crate) fn path(&self, step: u64) -> PathBuf {
        checkpoints::path(&self.options.output_dir, step)
    }
}
