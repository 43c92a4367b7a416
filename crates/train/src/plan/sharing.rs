//! Decides from a sample of the steps whether a run shares prefixes, and says what that saves.
//!
//! Forks take some memory, so a run whose rows have nothing in common is planned, and runs, without them.

use anyhow::Result;
use data::{Dataset, Prepared};
use model::Noise;
use serde::Serialize;

use super::batches_in_order;
use super::fit::{Fit, TokenBounds, Workload};
use super::steps::Steps;
use crate::engine::microbatch::{self, Batching, DocumentGroup, Needs};
use crate::inputs::Inputs;

/// The sample has up to this many steps, evenly spaced, and no more of them than hold this many rows.
const SAMPLED_STEPS: usize = 100;
const SAMPLED_ROWS: usize = 20_000;
/// Every micro-batch computes a common prefix again, so it should have room for this many times as much.
const PREFIXES_PER_MICRO_BATCH: usize = 16;

/// Fits a job that is given as if it shared nothing. It shares where its `surveys` show a gain that the memory for forks
/// does not cancel. The workload that is returned describes the job as it will run.
pub(super) fn fit(separate: Workload, surveys: Surveys) -> Result<(Workload, Fit, Sharing)> {
    let at_best = |survey: &Survey| {
        Some(survey.savings(&separate, usize::MAX, usize::MAX)).filter(|savings| savings.shared > 0)
    };
    let [train_savings, eval_savings] =
        [&surveys.train, &surveys.eval].map(|survey| survey.as_ref().and_then(at_best));
    if train_savings.or(eval_savings).is_none() {
        let fit = separate.fit()?;
        return Ok((Workload { offloaded_units: fit.offloaded_units, ..separate }, fit, Sharing::default()));
    }
    // Under noise only the reference pass shares, and a forward pass with forks fits wherever training does.
    let noise = separate.decoder.noise();
    let in_training = train_savings.filter(|_| noise.is_none());
    let computed = |savings: Savings| in_training.map_or(1.0, |_| savings.computed());
    let shared = Workload {
        train: separate.train.sharing(in_training.is_some()),
        eval: separate.eval.map(|eval| eval.sharing(eval_savings.is_some())),
        typical: separate.typical.computing(computed(train_savings.unwrap_or_default())),
        useful_for_sharing: in_training.map_or(0, Savings::useful_budget),
        ..separate
    };
    let without = |surveys| {
        let (workload, fit, sharing) = fit(separate, surveys)?;
        Ok((workload, fit, Sharing { lacks_room: in_training.is_some(), ..sharing }))
    };
    if !shared.can_fit()? {
        return without(Surveys::default());
    }

    let fit = shared.fit()?;
    let budget = fit.choices.micro_batch_tokens;
    let shared_budget = |bounds: TokenBounds| bounds.per_micro_batch(budget).min(budget);
    let train_budget = train_savings.map(|_| shared_budget(shared.train));
    let eval_budget = eval_savings.and(shared.eval).map(shared_budget);
    let savings = surveys
        .train
        .as_ref()
        .zip(train_budget)
        .map(|(survey, within)| survey.savings(&separate, budget, within));
    let savings = savings.unwrap_or_default();
    if in_training.is_some() && savings.shared == 0 {
        return without(Surveys { train: None, ..surveys });
    }
    // A block that is recomputed takes a third longer.
    let time =
        |fit: Fit| 1.0 + fit.choices.recomputed_blocks as f64 / (3 * separate.decoder.num_blocks()) as f64;
    if fit.choices.recomputed_blocks > 0 && time(separate.fit()?) < computed(savings) * time(fit) {
        return without(Surveys::default());
    }
    let typical = separate.typical.computing(computed(savings));
    let workload = Workload { offloaded_units: fit.offloaded_units, typical, ..shared };
    Ok((workload, fit, Sharing { train_budget, eval_budget, savings, noise, lacks_room: false }))
}

/// A split without one does not share.
#[derive(Default)]
pub(super) struct Surveys {
    train: Option<Survey>,
    eval: Option<Survey>,
}

/// Some of the batches of rows that the engine will get of one split.
struct Survey {
    dataset: Dataset,
    batches: Vec<Vec<u32>>,
}

/// Sums over a [`Survey`]'s micro-batches.
#[derive(Clone, Copy, Debug, Default)]
struct Savings {
    tokens: usize,
    shared: usize,
    groups: usize,
    /// The most tokens that one micro-batch computes.
    largest: usize,
}

impl Surveys {
    /// Samples the whole first epoch however short the run is, so that a run that is extended keeps its plan. An
    /// evaluation takes `eval_rows` at a time.
    pub(super) fn new(inputs: &Inputs, steps: Steps, eval_rows: usize) -> Result<Self> {
        let sampled = steps.first_epoch().step_by(stride(steps.rows_per_epoch, steps.rows_per_step));
        let train =
            Survey { dataset: inputs.train.open()?, batches: sampled.map(|step| step.rows).collect() };
        let eval = inputs.eval.as_ref().map(|eval| Survey::in_order(eval, eval_rows)).transpose()?;
        Ok(Self { train: Some(train), eval })
    }

    /// This is for a job that only evaluates, `rows` at a time.
    pub(super) fn of_eval_job(data: &Prepared, rows: usize) -> Result<Self> {
        Ok(Self { train: Some(Survey::in_order(data, rows)?), eval: None })
    }
}

fn stride(rows: usize, batch_size: usize) -> usize {
    let wanted = (SAMPLED_ROWS / batch_size).clamp(1, SAMPLED_STEPS);
    rows.div_ceil(batch_size).div_ceil(wanted).max(1)
}

impl Survey {
    fn in_order(data: &Prepared, batch_size: usize) -> Result<Self> {
        let rows = data.statistics.rows;
        let sampled = batches_in_order(rows, batch_size).into_iter().step_by(stride(rows, batch_size));
        Ok(Self { dataset: data.open()?, batches: sampled.collect() })
    }

    fn savings(&self, job: &Workload, budget: usize, shared_budget: usize) -> Savings {
        let (spec, needs) = (&job.decoder.spec, Needs::of(job.objective, &job.decoder.spec));
        let batching = Batching { ranks: job.ranks, budget, shared_budget: Some(shared_budget) };
        let assign = |rows: &Vec<u32>| microbatch::assign(&self.dataset, rows, (needs, spec), batching);
        let mut sums = Savings::default();
        for groups in self.batches.iter().flat_map(assign).flatten() {
            let tokens: usize = groups.iter().map(DocumentGroup::tokens).sum();
            let shared: usize = groups.iter().map(DocumentGroup::shared_tokens).sum();
            sums.tokens += tokens;
            sums.shared += shared;
            sums.groups += groups.len();
            sums.largest = sums.largest.max(tokens - shared);
        }
        sums
    }
}

impl Savings {
    /// Returns the share of the tokens that are computed.
    fn computed(self) -> f64 {
        1.0 - self.shared as f64 / self.tokens.max(1) as f64
    }

    /// Returns the budget up to which larger micro-batches save more. It allows for steps that were not sampled.
    fn useful_budget(self) -> usize {
        (self.largest + self.largest / 8).min(PREFIXES_PER_MICRO_BATCH * self.shared / self.groups)
    }
}

/// What a plan has decided.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sharing {
    /// For each split that shares, the most tokens that a micro-batch then computes.
    pub(crate) train_budget: Option<usize>,
    pub(crate) eval_budget: Option<usize>,
    /// What the training rows save, or would if they had no `noise`.
    savings: Savings,
    noise: Option<Noise>,
    /// Whether the training rows would share in larger micro-batches, or with more memory.
    lacks_room: bool,
}

/// The figures of `shardtune plan --json`.
#[derive(Serialize)]
pub(crate) struct Summary {
    /// The share of the training tokens that are not computed again.
    tokens_saved: f64,
    /// The same, if the run had no dropout or NEFTune.
    tokens_saved_without_noise: f64,
}

impl Sharing {
    pub(crate) fn in_training(&self) -> bool {
        self.train_budget.is_some() && self.noise.is_none()
    }

    pub(crate) fn summary(&self) -> Summary {
        let possible = 1.0 - self.savings.computed();
        Summary {
            tokens_saved: if self.in_training() { possible } else { 0.0 },
            tokens_saved_without_noise: possible,
        }
    }

    /// Returns the plan's line, unless there is nothing to save. The data has `tokens`.
    pub(super) fn describe(&self, tokens: u64) -> Option<String> {
        if self.lacks_room {
            return Some("none; rows have prefixes in common, but it takes more memory or larger micro-batches to gain".to_owned());
        }
        let computed = self.savings.computed();
        let saved = report::format_count(((1.0 - computed) * tokens as f64).round() as u64, "token");
        let saving = format!("about {saved} an epoch, or {:.0}%", 100.0 * (1.0 - computed));
        let text = match self.noise {
            None => format!("shared prefixes save {saving}"),
            Some(Noise::LoraDropout) => {
                format!(
                    "none, since each row has its own dropout; with --lora_dropout 0, shared prefixes would save {saving}"
                )
            }
            Some(Noise::Neftune) => {
                format!(
                    "none, since each row has its own noise; without NEFTune or dropout, shared prefixes would save {saving}"
                )
            }
            Some(Noise::Dropout) => {
                format!(
                    "none, since config.json has dropout; without any, shared prefixes would save {saving}"
                )
            }
        };
        (self.savings.shared > 0).then_some(text)
    }
}
