//! Objectives, that is, losses: the targets' log-probabilities go in, and a weight for each target and named metrics
//! come out. The model's backward pass then differentiates Σ weight · the target's loss, which is usually -log p(target).
//!
//! A new loss is a file in this folder that implements [`Objective`], and a case of [`choose`]. The engine, the loop,
//! evaluation and the memory plan have no branch on it.

pub(crate) mod sft;

use config::Options;
use config::options::{self, SftLoss};
use data::Row;
use kernels::{TARGET_STATS, TokenLoss};

pub(crate) trait Objective {
    /// Returns the loss that the head works out for each target.
    fn token_loss(&self) -> TokenLoss;

    /// Lists what is logged beside the loss, in the order of [`Scores::metrics`].
    fn metrics(&self) -> &'static [Metric];

    /// Returns metrics that follow from an evaluation's mean loss.
    fn derived_metrics(&self, mean_loss: f64) -> Vec<(&'static str, f64)>;

    /// Whether a row's documents make one [`Sample`], and so run in one micro-batch on one rank. If not, each
    /// document is a sample.
    fn keeps_rows_whole(&self) -> bool;

    /// Returns what a row adds to the denominator of the loss and of each metric.
    fn denominator(&self, row: &Row) -> u64;

    /// Whether [`target_weights`](Self::target_weights) reads the log-probabilities, which costs one more forward pass
    /// through the head.
    fn needs_log_probs(&self) -> bool;

    /// Returns the derivative of the sample's loss with respect to that of each of its targets. `stats` is empty
    /// unless the objective [needs it](Self::needs_log_probs).
    fn target_weights(&self, sample: &Sample, stats: &[TargetStats]) -> Vec<f32>;

    /// Returns the sample's loss and metrics, before they are divided by the denominator.
    fn score(&self, sample: &Sample, stats: &[TargetStats]) -> Scores;
}

/// Returns the job's objective.
pub(crate) fn choose(options: &Options) -> Box<dyn Objective> {
    Box::new(sft::Sft(match options.loss.objective {
        options::Objective::Sft(sft) if sft.loss == SftLoss::Dft => TokenLoss::Dft,
        options::Objective::Sft(sft) if sft.label_smoothing > 0.0 => {
            TokenLoss::Smoothed(sft.label_smoothing as f32)
        }
        _ => TokenLoss::Nll,
    }))
}

#[derive(Debug)]
pub(crate) struct Metric {
    /// TRL's name for it in the log.
    pub(crate) name: &'static str,
    /// The key of its running sum in a checkpoint.
    pub(crate) checkpoint_key: &'static str,
}

/// Documents of one row that the objective scores together.
#[derive(Clone, Debug)]
pub(crate) struct Sample {
    /// The index of the row among those that the engine was given.
    pub(crate) row_index: usize,
    /// The number of targets in each document. Their statistics and weights lie end to end in this order.
    pub(crate) target_counts: Vec<usize>,
}

impl Sample {
    pub(crate) fn targets(&self) -> usize {
        self.target_counts.iter().sum()
    }
}

/// What the head computes for one target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TargetStats {
    /// The [token loss](Objective::token_loss), which is -log p(target) unless the objective asks for another.
    pub(crate) loss: f32,
    /// Whether the target has the largest logit.
    pub(crate) is_argmax: bool,
    /// The entropy of the prediction, in nats.
    pub(crate) entropy: f32,
}

impl TargetStats {
    /// Reads the rows that the cross-entropy kernel writes.
    pub(crate) fn parse(values: &[f32]) -> Vec<Self> {
        let rows = values.as_chunks::<TARGET_STATS>().0.iter();
        rows.map(|&[loss, hit, entropy]| Self { loss, is_argmax: hit > 0.0, entropy }).collect()
    }
}

/// Sums over samples.
#[derive(Clone, Debug)]
pub(crate) struct Scores {
    pub(crate) loss: f64,
    pub(crate) metrics: Vec<f64>,
}

impl Scores {
    pub(crate) fn zero(objective: &dyn Objective) -> Self {
        Self { loss: 0.0, metrics: vec![0.0; objective.metrics().len()] }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.loss += other.loss;
        for (sum, value) in self.metrics.iter_mut().zip(&other.metrics) {
            *sum += value;
        }
    }
}
