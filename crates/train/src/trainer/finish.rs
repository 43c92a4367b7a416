//! The end of a run: which weights are exported, whether they are finite, and what is kept if the export fails.

use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use hub::Dtype;
use report::Event;

use crate::checkpoint::{CheckpointKind, VerifiedCheckpoint};
use crate::distributed::consensus::{SharedFailure, agree};
use crate::export::Rounding;
use crate::metrics::Totals;
use crate::output::delete_overwritten;
use crate::plan::steps::Step;
use crate::trainer::Trainer;

impl Trainer<'_> {
    /// `before` is what had been done when this process `started` to train.
    pub(crate) fn finish(mut self, before: &Totals, started: Instant) -> Result<()> {
        let run = self.progress.run.clone();
        self.enter_export();
        ensure!(
            run.applied > 0,
            "no step could be applied, so there is no model to save; see the warnings above"
        );
        let total_flos = self.plan.flops(run.tokens);
        self.emit(Event::Log(self.progress.final_entry(before, started.elapsed().as_secs_f64(), total_flos)));

        let earlier_best = self.choose_weights().map_err(|error| self.save_after_failure(error))?;
        let Some((step, checkpoint)) = earlier_best else {
            return self.export(run.steps).map_err(|error| self.save_after_failure(error));
        };
        self.checkpoints.load_weights(&self.engine, &checkpoint)?;
        self.export(step)
    }

    fn enter_export(&self) {
        self.phase.enter(format!("while saving the model after step {}", self.progress.run.steps));
    }

    /// Returns the checkpoint to export in place of the last weights, with its step. Fails if the last are wanted and
    /// have diverged.
    fn choose_weights(&mut self) -> Result<Option<(u64, VerifiedCheckpoint)>> {
        let best = self.checkpoints.best_to_export(&self.progress).cloned();
        if let Some(best) = &best {
            let (dir, metric, value) = (self.checkpoints.path(best.step), &best.metric, best.value);
            self.emit(Event::info(format!(
                "The best model is that of {}, with {metric} {value:.4}.",
                dir.display()
            )));
        } else if self.options.saving.loads_best() {
            self.emit(Event::warning("No checkpoint was evaluated, so the last weights are exported."));
        }
        match best.filter(|best| best.step < self.progress.run.steps) {
            Some(best) => Ok(Some((best.step, self.checkpoints.check_best(self.engine.world, &best)?))),
            None => self.check_finite().map(|()| None),
        }
    }

    fn check_finite(&self) -> Result<()> {
        let symptom = match self.progress.skipped_in_a_row {
            0 if self.is_finite_on_a_row()? => return Ok(()),
            0 => "after its last step the loss or its gradient is not finite".to_owned(),
            1 => "its last step was not finite".to_owned(),
            skipped => format!("its last {skipped} steps were not finite"),
        };
        let diverged = anyhow!(
            "the run seems to have diverged, so no model was exported: {symptom}; {}",
            self.divergence_remedy()
        );
        agree(self.engine.world, Err(diverged))
    }

    /// No step has run on the weights of the last update, so this runs one row of the last step on them.
    fn is_finite_on_a_row(&self) -> Result<bool> {
        let Some(last) = self.plan.steps.after(self.progress.run.steps - 1).next() else {
            return Ok(true);
        };
        let dataset = &self.data.train.dataset;
        let with_targets = last.rows.iter().filter(|&&row| dataset.row(row as usize).target_count() > 0);
        let shortest = with_targets.min_by_key(|&&row| dataset.row(row as usize).tokens().len());
        let rows = shortest.or(last.rows.first()).into_iter().copied().collect();
        Ok(self.forward_backward(&Step { rows, ..last })?.is_finite())
    }

    /// Exports the present weights, which are those of `weights_step`.
    fn export(&mut self, weights_step: u64) -> Result<()> {
        self.account_for_rounding(weights_step)?;
        self.prune();
        let (files, warning) =
            self.checkpoints.exporter.export(&self.engine, &self.provenance, &self.progress)?;
        let (step, epoch) = (self.progress.run.steps, self.progress.epoch);
        self.emit(Event::Saved(report::Saved {
            step,
            epoch,
            checkpoint: None,
            files,
            weights_step: Some(weights_step),
        }));
        warning.into_iter().for_each(|warning| self.emit(warning));
        if self.engine.world.rank() == 0 {
            self.delete_overwritten_model();
        }
        Ok(())
    }

    /// Says how much of the update a 16-bit export loses, and keeps the fp32 weights unless that is little.
    fn account_for_rounding(&mut self, weights_step: u64) -> Result<()> {
        let dtype = self.checkpoints.exporter.dtype;
        if dtype == Dtype::F32 {
            return Ok(());
        }
        let base = &self.provenance.base.identity;
        let finding = match Rounding::measure(&self.engine, dtype, base)? {
            Some(rounding) if !rounding.is_large() => {
                self.emit(Event::info(format!("The export's {rounding}.")));
                return Ok(());
            }
            Some(rounding) => format!("The export's {rounding}"),
            None => format!(
                "Without the starting weights, what {} rounds away of the update is not known",
                dtype.name()
            ),
        };
        // An earlier best was loaded from fp32.
        let is_kept = weights_step < self.progress.run.steps
            || self.saved().is_some_and(|kind| kind.dtype == Dtype::F32);
        let kept = if is_kept { Ok(()) } else { self.save(CheckpointKind::FP32_MODEL) };
        self.enter_export();
        let fp32 = match kept {
            Ok(()) => format!("are in {}", self.checkpoints.path(weights_step).display()),
            // The export is half the size, and may still fit.
            Err(error) if error.is::<SharedFailure>() => format!("could not be kept: {error:#}"),
            Err(error) => return Err(error),
        };
        self.emit(Event::warning(format!("{finding}. The fp32 weights {fp32}.")));
        Ok(())
    }

    fn delete_overwritten_model(&mut self) {
        match delete_overwritten(&self.options.output_dir, self.input_files) {
            Ok(kept) => {
                for folder in kept {
                    let text = format!(
                        "Files of the overwritten model that were edited or are in use stay in {}.",
                        folder.display()
                    );
                    self.emit(Event::info(text));
                }
            }
            Err(error) => self.emit(Event::warning(format!("The overwritten model stays: {error:#}."))),
        }
    }

    /// Tries to keep the last weights of a run that ends in `error`, and adds to the error where they are.
    fn save_after_failure(&mut self, error: anyhow::Error) -> anyhow::Error {
        // After any other failure, the ranks may be in different collectives.
        if !error.is::<SharedFailure>() {
            return error;
        }
        let wanted = if self.options.saving.only_model {
            &[CheckpointKind::FP32_MODEL][..]
        } else {
            &[CheckpointKind::RESUMABLE, CheckpointKind::FP32_MODEL]
        };
        for &kind in wanted {
            if self.saved() == Some(kind) || self.saved() == Some(CheckpointKind::RESUMABLE) {
                break;
            }
            if !self.save(kind).is_err_and(|error| error.is::<SharedFailure>()) {
                break;
            }
        }
        self.enter_export();
        match self.saved() {
            Some(_) => error.context(format!(
                "the last weights are in {}",
                self.checkpoints.path(self.progress.run.steps).display()
            )),
            None => error,
        }
    }
}
