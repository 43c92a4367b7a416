//! Which checkpoint is the best, by `--metric_for_best_model`.

use anyhow::{Context, Result, ensure};
use comm::Collectives;
use config::Options;
use config::options::BestModel;
use fsdp::State;

use super::Checkpoints;
use super::read::VerifiedCheckpoint;
use crate::distributed::consensus::agree;
use crate::engine::Engine;
use crate::inputs::Inputs;
use crate::metrics::{Best, Progress, experts};
use crate::objective::Objective;
use crate::weights::read_spec;

/// Speeds are left out: they differ from rank to rank, and say nothing of the model.
pub(crate) fn check_metric(options: &Options, inputs: &Inputs, objective: &dyn Objective) -> Result<()> {
    let Some((best, eval)) = options.saving.best.as_ref().zip(inputs.eval.as_ref()) else { return Ok(()) };
    let by_source =
        eval.sources.iter().filter(|_| eval.sources.len() > 1).map(|source| format!("{source}_loss"));
    let derived = objective.derived_metrics(0.0).into_iter().map(|(name, _)| name);
    let all = experts::all_metrics(objective, &read_spec(&inputs.files)?);
    let averaged = all
        .into_iter()
        .filter(|metric| objective.is_measured(metric, &eval.statistics))
        .map(|metric| metric.name);
    let overall = ["loss"].into_iter().chain(derived).chain(averaged).map(str::to_owned);
    let known: Vec<String> = overall.chain(by_source).map(|name| format!("eval_{name}")).collect();
    ensure!(
        known.contains(&best.metric),
        "--metric_for_best_model {} is not measured on this evaluation data; the choices are {}",
        best.metric,
        known.join(", ")
    );
    Ok(())
}

/// Returns the present step, if it has just been evaluated and beats the best so far.
pub(super) fn new_best(by: &BestModel, progress: &Progress) -> Option<Best> {
    let step = progress.run.steps;
    let latest = progress.log_history.last().filter(|entry| entry.get("step") == Some(&step.into()))?;
    let value = latest.get(&by.metric)?.as_f64()?;
    let beats = |best: &Best| if by.greater_is_better { value > best.value } else { value < best.value };
    let best = Best { step, metric: by.metric.clone(), greater_is_better: by.greater_is_better, value };
    progress.best.as_ref().is_none_or(beats).then_some(best)
}

impl Checkpoints<'_> {
    /// Returns the checkpoint whose weights `--load_best_model_at_end` exports.
    pub(crate) fn best_to_export<'a>(&self, progress: &'a Progress) -> Option<&'a Best> {
        progress.best.as_ref().filter(|_| self.options.saving.loads_best())
    }

    /// All ranks call this.
    pub(crate) fn check_best(&self, world: &dyn Collectives, best: &Best) -> Result<VerifiedCheckpoint> {
        let dir = self.path(best.step);
        let verified = VerifiedCheckpoint::check(world, &dir)?.with_context(|| {
            format!("cannot load the best checkpoint, {} (a resumed run will do without it)", dir.display())
        });
        agree(world, verified)
    }

    /// All ranks call this. It puts the checkpoint's weights in place of the present ones.
    pub(crate) fn load_weights(&self, engine: &Engine, checkpoint: &VerifiedCheckpoint) -> Result<()> {
        checkpoint.load(engine, State::Weights, self.exporter.weights_stem())
    }
}
