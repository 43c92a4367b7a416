//! What a preference loss needs of one answer: sums over its targets.

use super::{Mean, Sample, TargetStats};

/// The log-probability of an answer, given its prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct LogProb {
    pub(crate) whole: f64,
    /// The part of it that comes from the targets by which it is longer than the row's other answer.
    pub(crate) tail: f64,
}

impl LogProb {
    /// Returns the log-probability in which the tail counts `ld_alpha` times.
    pub(crate) fn weighted(self, ld_alpha: f64) -> f64 {
        self.whole - (1.0 - ld_alpha) * self.tail
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Answer {
    pub(crate) log_prob: LogProb,
    /// The mean over the targets of ln (p(target) / Σ p²), which is the logarithm of WPO's weight.
    pub(crate) log_weight: f64,
}

impl Answer {
    /// Returns the answers of a row's two documents. One that did not run has zeros.
    pub(crate) fn both(sample: &Sample, stats: &[TargetStats]) -> [Self; 2] {
        let [first, second] = sample.target_counts;
        let sum = |stats: &[TargetStats]| -mean(stats, |target| target.loss).sum;
        by_document(sample, stats).map(|stats| Self {
            log_prob: LogProb { whole: sum(stats), tail: sum(&stats[first.min(second)..]) },
            log_weight: mean(stats, |target| -target.loss - target.log_sum_squares).value().unwrap_or(0.0),
        })
    }

    /// Returns the numbers that ranks sum.
    pub(crate) fn flatten(self) -> [f64; 3] {
        [self.log_prob.whole, self.log_prob.tail, self.log_weight]
    }

    pub(crate) fn unflatten([whole, tail, log_weight]: [f64; 3]) -> Self {
        Self { log_prob: LogProb { whole, tail }, log_weight }
    }
}

pub(super) fn by_document<'a>(sample: &Sample, stats: &'a [TargetStats]) -> [&'a [TargetStats]; 2] {
    stats.split_at(sample.target_counts[0]).into()
}

pub(super) fn mean(stats: &[TargetStats], value: impl Fn(&TargetStats) -> f32) -> Mean {
    Mean { sum: stats.iter().map(|target| f64::from(value(target))).sum(), count: stats.len() as f64 }
}
