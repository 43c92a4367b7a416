//! The training loop. Whatever it decides, it decides from values that all ranks share.

mod evaluate;
mod finish;
mod histograms;
pub(crate) mod phase;
mod reference_pass;
mod samples;
pub(crate) mod speed;
mod step;

use std::time::Instant;

use anyhow::{Result, bail};
use config::Options;
use kernels::profile;
use report::{Event, Journal, Watch};

use crate::checkpoint::{CheckpointKind, Checkpoints, Pruner};
use crate::distributed::consensus::on_rank0;
use crate::distributed::devices::Devices;
use crate::distributed::stop::{StopRequests, Stopped};
use crate::engine::Engine;
use crate::engine::splits::Data;
use crate::inputs::Inputs;
use crate::metrics::{Progress, StepResult};
use crate::output::InputFiles;
use crate::plan::Plan;
use crate::plan::steps::Step;
use crate::records::Provenance;
use crate::trainer::phase::Phase;
use crate::trainer::speed::Speed;

/// The run fails after this many steps in a row whose loss or gradient is not finite.
const MAX_SKIPPED_IN_A_ROW: u64 = 5;

pub(crate) struct Trainer<'a> {
    pub(crate) options: &'a Options,
    pub(crate) inputs: &'a Inputs,
    pub(crate) devices: &'a Devices,
    pub(crate) plan: &'a Plan,
    pub(crate) engine: Engine<'a>,
    pub(crate) input_files: &'a InputFiles,
    pub(crate) provenance: Provenance,
    pub(crate) checkpoints: &'a Checkpoints<'a>,
    /// The step and the kind of the newest checkpoint in the output folder.
    pub(crate) newest: Option<(u64, CheckpointKind)>,
    /// The step of the newest checkpoint that can be resumed, and that a finite step has followed.
    pub(crate) last_good_step: Option<u64>,
    /// Only rank 0 has a pruner, and only under `--save_total_limit`.
    pub(crate) pruner: Option<Pruner<'a>>,
    pub(crate) data: Data,
    /// Only rank 0 writes the journal.
    pub(crate) journal: Option<Journal>,
    pub(crate) progress: Progress,
    pub(crate) speed: Speed,
    /// Under `--profile`, the table of the latest step.
    pub(crate) profile: Option<String>,
    pub(crate) stop_requests: StopRequests,
    pub(crate) phase: &'a Phase<'a>,
}

impl Trainer<'_> {
    pub(crate) fn run(mut self) -> Result<()> {
        let started = Instant::now();
        let before = self.progress.run.clone();
        if self.options.evaluation.on_start && before.steps == 0 {
            self.generate_samples()?;
            self.evaluate()?;
        }
        for step in self.plan.steps.after(before.steps) {
            if let Some(reason) = self.progress.reason_to_stop(self.options) {
                self.emit(Event::info(format!("Stopped early after step {}: {reason}.", step.number - 1)));
                break;
            }
            self.phase.enter(format!("in step {}", step.number));
            let step_started = Instant::now();
            let result = self.forward_backward(&step)?;
            self.log_histograms(&step)?;
            if result.applies() {
                self.optimizer_step(&result)?;
            }
            self.record(&step, &result, step_started)?;
            // Only a finite step shows that the newest checkpoint is good enough to replace older ones.
            if result.applies() {
                let resumable = self.newest.filter(|&(_, kind)| kind == CheckpointKind::RESUMABLE);
                self.last_good_step = resumable.map(|(step, _)| step).or(self.last_good_step);
                self.prune();
            }
            if self.logs_after(&step) {
                self.log(&result)?;
            }
            let has_evaluated = self.evaluate_if_due(&step)?;
            let due = self.checkpoints.due(&step, &mut self.progress);
            if let Some(kind) = due {
                self.save(kind)?;
            }
            // The stop flag is all-reduced with the loss. It is polled again after evaluating or saving.
            if result.asked_to_stop || has_evaluated || due.is_some() {
                self.stop_if_asked()?;
            }
        }
        if let Some(table) = self.profile.take() {
            self.emit(Event::info(table));
        }
        self.finish(&before, started)
    }

    fn record(
        &mut self,
        &Step { number: step, epoch, .. }: &Step,
        result: &StepResult,
        started: Instant,
    ) -> Result<()> {
        let StepResult { loss, grad_norm, tokens, .. } = *result;
        let on_device = self.devices.device.take_profile()?;
        let seconds = started.elapsed().as_secs_f64();
        self.progress.add(result, epoch, seconds);
        let share_of_peak = self.speed.add(result, seconds);
        let tokens_computed = Some(result.tokens_computed());
        self.emit(Event::Step(report::Step {
            step,
            epoch,
            loss,
            tokens,
            tokens_computed,
            seconds,
            share_of_peak,
        }));
        if !result.is_finite() {
            self.emit(Event::Skipped(report::Skipped { step, loss, grad_norm }));
        } else if result.denominator == 0 {
            self.emit(Event::warning(format!("Step {step} was skipped: none of its rows has a target.")));
        }
        if result.has_warnings {
            self.devices
                .gather_warnings()?
                .into_iter()
                .for_each(|warning| self.emit(Event::warning(warning)));
        }
        let spans = [profile::take(), on_device].concat();
        if self.options.profile {
            self.profile =
                Some(format!("Where rank 0 spent step {step}:\n{}", profile::table(spans, seconds)));
        }
        if self.progress.skipped_in_a_row < MAX_SKIPPED_IN_A_ROW {
            return Ok(());
        }
        // No rank ends the job before rank 0 has recorded the step.
        on_rank0(self.engine.world, || {
            bail!(
                "the loss or its gradient was not finite in {MAX_SKIPPED_IN_A_ROW} steps in a row; check the starting \
                 weights, or {}",
                self.divergence_remedy()
            )
        })
    }

    /// The newest checkpoint may hold diverged weights, so resuming from that would not help.
    pub(crate) fn divergence_remedy(&self) -> String {
        match self.last_good_step.map(|step| self.checkpoints.path(step)) {
            Some(path) => {
                format!("lower --learning_rate and go back with --resume_from_checkpoint {}", path.display())
            }
            None => "lower --learning_rate and start afresh in another --output_dir".to_owned(),
        }
    }

    fn logs_after(&self, step: &Step) -> bool {
        let logging = self.options.logging;
        logging.cadence.is_due(step.number, self.plan.steps.total, step.ends_epoch)
            || logging.first_step && step.number == 1
    }

    fn log(&mut self, latest: &StepResult) -> Result<()> {
        let peak_memory = self.engine.world.all_gather_u64(&[self.devices.peak_bytes() as u64])?.concat();
        let entry = self.speed.complete(self.progress.training_entry(latest));
        self.emit(Event::Log(report::Log { peak_memory, ..entry }));
        Ok(())
    }

    fn log_histograms(&mut self, step: &Step) -> Result<()> {
        let Some(watch) = self.options.sinks.watch().filter(|_| self.logs_after(step)) else { return Ok(()) };
        let interval = self.options.logging.cadence.interval(self.plan.steps.total).unwrap_or(1);
        if Watch::is_due(
            step.number,
            self.progress.last_watched,
            interval,
            self.options.batch.accumulation as u64,
        ) {
            let tensors = histograms::histograms(&self.engine, watch)?;
            self.progress.last_watched = Some(step.number);
            self.emit(Event::Histograms(report::Histograms { step: step.number, tensors }));
        }
        Ok(())
    }

    /// What has run since the last step is no part of the next one's profile.
    pub(crate) fn discard_profile(&self) -> Result<()> {
        profile::take();
        self.devices.device.take_profile().map(drop)
    }

    pub(crate) fn save(&mut self, kind: CheckpointKind) -> Result<()> {
        let step = self.progress.run.steps;
        self.phase.enter(format!("while saving the checkpoint of step {step}"));
        let events =
            self.checkpoints.save(&self.engine, &self.provenance, &self.progress, &self.data, kind)?;
        events.into_iter().for_each(|event| self.emit(event));
        self.newest = Some((step, kind));
        if let Some(pruner) = &mut self.pruner {
            pruner.add(step);
        }
        Ok(())
    }

    /// Returns what has been saved of the present step.
    pub(crate) fn saved(&self) -> Option<CheckpointKind> {
        self.newest.filter(|&(step, _)| step == self.progress.run.steps).map(|(_, kind)| kind)
    }

    pub(crate) fn prune(&mut self) {
        let warnings = self.pruner.as_mut().map(|pruner| pruner.prune(&self.progress));
        warnings.into_iter().flatten().for_each(|warning| self.emit(warning));
    }

    /// If any rank has had a signal, this saves and fails with [`Stopped`]. After the last step, the run just finishes.
    fn stop_if_asked(&mut self) -> Result<()> {
        let step = self.progress.run.steps;
        let signal = self.stop_requests.agreed(self.engine.world)?;
        let goes_on = step < self.plan.steps.total && self.progress.reason_to_stop(self.options).is_none();
        let Some(signal) = signal.filter(|_| goes_on) else { return Ok(()) };
        if self.saved() != Some(CheckpointKind::RESUMABLE) {
            self.save(CheckpointKind::RESUMABLE)?;
        }
        if self.progress.skipped_in_a_row == 0 {
            self.prune();
        }
        // The launcher stops all ranks when one exits, so each waits until the others are done.
        self.engine.world.barrier()?;
        Err(Stopped { signal, saved: Some((step, self.checkpoints.path(step))) }.into())
    }

    pub(crate) fn emit(&mut self, event: Event) {
        if let Some(journal) = &mut self.journal {
            journal.append(event);
        }
    }
}
