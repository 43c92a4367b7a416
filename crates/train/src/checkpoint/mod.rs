//! Checkpoints: folders that `from_pretrained` loads, and that also hold all that it takes to go on.
//!
//! One is written under a hidden name, by all ranks at once, and is renamed when it is whole and on the disk.
//! Only then are older ones pruned. So whenever the job dies, each `checkpoint-N` is complete.

mod best;
mod folder;
mod format;
mod prepare;
mod read;
mod resume;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fsdp::State;
use hub::Dtype;
use report::Event;

pub(crate) use best::check_metric;
pub(crate) use folder::lock as lock_folder;
pub(crate) use format::Contents;
use format::{CHECKSUMS, Checksum, Checksums, MOMENTS, RECORD, Recipe, Record, VERSION};
pub(crate) use resume::Origin;

use crate::Options;
use crate::engine::Engine;
use crate::export::Exporter;
use crate::inputs::Inputs;
use crate::metrics::Progress;
use crate::options::Cadence;
use crate::plan::Plan;
use crate::steps::Step;
use crate::tensor_files::{TensorFiles, Written};
use crate::together::on_first;

pub(crate) struct Checkpoints<'a> {
    options: &'a Options,
    plan: &'a Plan,
    exporter: &'a Exporter<'a>,
    recipe: Recipe,
    /// Marks this run's checkpoints. Rank 0 sets it once the journal has begun.
    pub(crate) run: String,
}

/// Where the checkpoint of `step` lies.
pub(crate) fn path(options: &Options, step: u64) -> PathBuf {
    options.output_dir.join(folder::name(step))
}

impl<'a> Checkpoints<'a> {
    pub(crate) fn new(
        options: &'a Options,
        inputs: &Inputs,
        plan: &'a Plan,
        exporter: &'a Exporter,
    ) -> Result<Self> {
        Ok(Self { options, plan, exporter, recipe: Recipe::new(options, inputs, plan), run: String::new() })
    }

    /// What is to be saved after `step` and its evaluation. If that will be the best checkpoint, `progress` says so.
    pub(crate) fn due(&self, step: &Step, progress: &mut Progress) -> Option<Contents> {
        let (saving, total) = (&self.options.saving, self.plan.steps.total);
        let mut is_due = saving.cadence.is_due(step.number, total, step.ends_epoch)
            || saving.cadence != Cadence::Never && step.number == total;
        let judged_by = saving.best.as_ref().filter(|by| is_due || by.always_saved);
        if let Some(best) = judged_by.and_then(|by| best::challenger(by, progress)) {
            (progress.best, is_due) = (Some(best), true);
        }
        is_due.then(|| self.usual_contents())
    }

    /// All ranks call this. On rank 0, `emit` hears of the checkpoint before older ones are pruned.
    pub(crate) fn save(
        &self,
        engine: &Engine,
        progress: &Progress,
        contents: Contents,
        mut emit: impl FnMut(Event),
    ) -> Result<()> {
        let step = progress.run.steps;
        let partial = self.partial_path(step);
        let mut save = || {
            let mut written = Written::default();
            for files in self.tensor_files(contents) {
                let Written { files, checksums } = files.write(engine, &partial)?;
                written.files.extend(files);
                written.checksums.extend(checksums);
            }
            on_first(engine.world, || {
                let files = self.complete(&partial, written, progress, contents)?;
                self.publish(step, &files)?.into_iter().for_each(&mut emit);
                let checkpoint = Some(folder::name(step).into());
                let epoch = progress.epoch;
                emit(Event::Saved(report::Saved { step, epoch, checkpoint, files, weights_step: None }));
                if let Err(error) = self.prune(progress) {
                    emit(Event::warning(format!("An old checkpoint stays: {error:#}.")));
                }
                Ok(())
            })
        };
        save().inspect_err(|_| drop((engine.world.rank() == 0).then(|| folder::remove_partial(&partial))))
    }

    /// Writes all but the tensors, and returns the names of all files.
    fn complete(
        &self,
        dir: &Path,
        written: Written,
        progress: &Progress,
        contents: Contents,
    ) -> Result<Vec<PathBuf>> {
        let mut files = written.files;
        files.extend(self.exporter.describe(dir, self.dtype(contents), None, progress)?);
        let (run, recipe, progress) = (self.run.clone(), self.recipe.clone(), progress.clone());
        format::write_json(
            dir,
            RECORD,
            &Record { format_version: VERSION, run, contents, recipe, progress },
        )?;
        files.push(RECORD.into());

        let checksum = |name: &PathBuf| {
            let file = File::open(dir.join(name))?;
            let bytes = file.metadata()?.len();
            let known = written.checksums.iter().find(|(summed, _)| summed == name);
            let crc32 =
                known.map_or_else(|| hub::checksum_share(&file, 0..bytes, bytes), |&(_, sum)| Ok(sum))?;
            Ok((name.clone(), Checksum { bytes, crc32 }))
        };
        let checksums: std::io::Result<Checksums> = files.iter().map(checksum).collect();
        format::write_json(dir, CHECKSUMS, &checksums.context("cannot read back what was written")?)?;
        files.push(CHECKSUMS.into());
        Ok(files)
    }

    /// Gives the partial checkpoint of `step` its name. Returns a notice if something else had that name.
    fn publish(&self, step: u64, files: &[PathBuf]) -> Result<Option<Event>> {
        let (dir, name, path) = (&self.options.output_dir, folder::name(step), self.path(step));
        let (mut notice, mut replaced) = (None, None);
        if folder::is_of_run(&path, &self.run) {
            // It held only the model, and the run was then asked to stop.
            let old = replaced.insert(dir.join(folder::partial_name(&format!("{name}.old"))));
            std::fs::rename(&path, old).with_context(|| format!("cannot replace {}", path.display()))?;
        } else if path.symlink_metadata().is_ok() {
            let aside = folder::set_aside(dir, std::slice::from_ref(&name))?;
            notice =
                Some(Event::warning(format!("The {name} of another run is now in {}.", aside.display())));
        }
        folder::publish(&self.partial_path(step), files, &path)?;
        let _ = replaced.as_deref().map(folder::remove_partial);
        Ok(notice)
    }

    /// Removes this run's oldest checkpoints, but never the newest, the best, or the starting model.
    fn prune(&self, progress: &Progress) -> Result<()> {
        // After a step that was not finite, the newest weights may be worth less than the old ones.
        let Some(limit) = self.options.saving.total_limit.filter(|_| progress.skipped_in_a_row == 0) else {
            return Ok(());
        };
        let dir = &self.options.output_dir;
        let mut steps = folder::steps(dir)?;
        steps.retain(|&step| folder::is_of_run(&self.path(step), &self.run));
        let is_spared = |step: u64| {
            step == progress.run.steps
                || progress.best.as_ref().is_some_and(|best| best.step == step)
                || self.options.starting_points().any(|start| prepare::is_same(&self.path(step), start))
        };
        let doomed = steps.iter().filter(|&&step| !is_spared(step)).take(steps.len().saturating_sub(limit));
        doomed.into_iter().try_for_each(|&step| folder::remove(dir, &folder::name(step)))
    }

    fn usual_contents(&self) -> Contents {
        if self.options.saving.only_model { Contents::Model } else { Contents::Everything }
    }

    /// The model's file holds the master weights themselves, which saves writing them twice.
    fn dtype(&self, contents: Contents) -> Dtype {
        if contents == Contents::Everything { Dtype::F32 } else { self.exporter.dtype }
    }

    fn tensor_files(&self, contents: Contents) -> Vec<TensorFiles> {
        let count = if contents == Contents::Everything { usize::MAX } else { 1 };
        let files = |(state, stem)| TensorFiles::new(self.plan, state, stem, self.dtype(contents));
        self.states().take(count).map(files).collect()
    }

    /// What is kept for each element, the weights first, each with the stem of its file.
    fn states(&self) -> impl Iterator<Item = (State, &'static str)> {
        [(State::Weights, self.exporter.weights_stem())].into_iter().chain(MOMENTS)
    }

    fn path(&self, step: u64) -> PathBuf {
        path(self.options, step)
    }

    fn partial_path(&self, step: u64) -> PathBuf {
        self.options.output_dir.join(folder::partial_name(&folder::name(step)))
    }
}
