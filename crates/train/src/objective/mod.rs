//! Objectives, that is, losses: the targets' log-probabilities go in, and a weight for each target and named metrics
//! come out. The model's backward pass then differentiates Σ weight · the target's loss, which is usually -log p(target).
//!
//! A new loss is a file in this folder that implements [`Objective`], and a case of [`choose`]. The engine, the loop,
//! evaluation and the memory plan have no branch on it. Only the data's options ask whether it is KTO.

pub(crate) mod answer;
pub(crate) mod dpo;
mod dual;
mod kto;
mod scores;
pub(crate) mod sft;
#[cfg(test)]
pub(crate) mod tests;

use config::options;
use data::{Row, Statistics};
use kernels::{TARGET_STATS, TokenLoss};

use answer::{Answer, LogProb};
pub(crate) use scores::{Mean, Metric, Scores};

pub(crate) trait Objective {
    /// Returns the loss that the head works out for each target.
    fn token_loss(&self) -> TokenLoss {
        TokenLoss::Nll
    }

    /// Lists what is logged beside the loss, in the order of [`Scores::metrics`].
    fn metrics(&self) -> &'static [Metric];

    /// Returns each metric's value, if it has one, from its sums over some rows.
    fn metric_values(&self, sums: &[Mean]) -> Vec<Option<f64>> {
        sums.iter().map(|mean| mean.value()).collect()
    }

    /// Returns metrics that follow from an evaluation's mean loss.
    fn derived_metrics(&self, _mean_loss: f64) -> Vec<(&'static str, f64)> {
        Vec::new()
    }

    /// Returns the documents of a row that train.
    fn trained(&self) -> Documents;

    /// Returns the documents that are scored, for all of a step's rows, before its first backward pass.
    fn scored_first(&self) -> Option<Documents> {
        None
    }

    /// Whether the loss compares the model with itself as it started. Such a loss is defined over a step's rows, so its
    /// metrics are means over the step, and evaluation takes as many rows at a time.
    fn has_reference(&self) -> bool;

    /// Returns what a row adds to the denominator of the loss.
    fn denominator(&self, row: &Row) -> u64;

    /// Whether a metric gets a value on this data.
    fn is_measured(&self, _metric: &Metric, _data: &Statistics) -> bool {
        true
    }

    /// Returns a warning if the training data does not suit the objective. `labels` are those of the rows that the
    /// reference is needed for.
    fn check_data(&self, _data: &Statistics, _labels: &[bool]) -> Option<String> {
        None
    }

    /// Returns the loss of a step that has these rows.
    fn loss(&self, rows: Vec<StepRow>) -> Box<dyn Loss + '_>;
}

/// An objective on the rows of one step.
pub(crate) trait Loss {
    /// Whether [`target_weights`](Self::target_weights) reads the log-probabilities, which costs one more forward pass
    /// through the head.
    fn needs_log_probs(&self) -> bool;

    /// Returns the derivative of the step's summed loss with respect to the loss of each of the sample's targets.
    /// `stats` is empty unless the loss [needs it](Self::needs_log_probs).
    fn target_weights(&self, sample: &Sample, stats: &[TargetStats]) -> Vec<f32>;

    /// Returns what the sample adds to the loss, before it is divided by the denominator, and to the metrics.
    fn score(&self, sample: &Sample, stats: &[TargetStats]) -> Scores;
}

/// Returns the job's objective.
pub(crate) fn choose(objective: &options::Objective) -> Box<dyn Objective> {
    match objective {
        options::Objective::Sft(options) => Box::new(sft::Sft::new(*options)),
        options::Objective::Dpo(options) => Box::new(dpo::Dpo(options.clone())),
        options::Objective::Kto(options) => Box::new(kto::Kto(*options)),
    }
}

/// Which of a row's documents run, and how they make samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Documents {
    /// Each is a sample.
    #[default]
    Each,
    /// Both are one sample, and so run in one micro-batch on one rank.
    Pair,
    First,
    Second,
}

impl Documents {
    pub(crate) fn includes(self, index: usize) -> bool {
        match self {
            Self::Each | Self::Pair => true,
            Self::First => index == 0,
            Self::Second => index == 1,
        }
    }
}

/// What every rank knows of one of a step's rows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StepRow {
    pub(crate) is_desirable: bool,
    /// The number of targets in its first document.
    pub(crate) first_targets: usize,
    /// Its two documents under the reference model, if the objective [has one](Objective::has_reference).
    pub(crate) reference: [LogProb; 2],
    /// Those of them that were [scored first](Objective::scored_first), under the model that trains.
    pub(crate) scored: [Answer; 2],
}

/// Documents of one row that the objective scores together.
#[derive(Clone, Debug)]
pub(crate) struct Sample {
    /// The index of the row among those that the engine was given.
    pub(crate) row_index: usize,
    /// The targets of the row's first document and of any other. Their statistics and weights lie end to end.
    pub(crate) target_counts: [usize; 2],
}

impl Sample {
    pub(crate) fn targets(&self) -> usize {
        self.target_counts.iter().sum()
    }
}

/// What the head computes for one target.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TargetStats {
    /// The [token loss](Objective::token_loss), which is -log p(target) unless the objective asks for another.
    pub(crate) loss: f32,
    /// Whether the target has the largest logit.
    pub(crate) is_argmax: bool,
    /// The entropy of the prediction, in nats.
    pub(crate) entropy: f32,
    pub(crate) mean_logit: f32,
    /// ln Σ p², over the vocabulary.
    pub(crate) log_sum_squares: f32,
}

impl TargetStats {
    /// Reads the rows that the cross-entropy kernel writes.
    pub(crate) fn parse(values: &[f32]) -> Vec<Self> {
        let parse = |&[loss, hit, entropy, mean_logit, log_sum_squares]: &[f32; TARGET_STATS]| Self {
            loss,
            is_argmax: hit > 0.0,
            entropy,
            mean_logit,
            log_sum_squares,
        };
        values.as_chunks().0.iter().map(parse).collect()
    }
}
