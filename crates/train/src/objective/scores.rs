//! An objective's loss and metrics, as sums that can be added over samples and over ranks.

use std::ops::Add;

use super::Objective;

#[derive(Debug)]
pub(crate) struct Metric {
    /// TRL's name for it in the log.
    pub(crate) name: &'static str,
    /// The key of its running sum in a checkpoint.
    pub(crate) checkpoint_key: &'static str,
}

impl Metric {
    pub(crate) const ENTROPY: Self = Self::named("entropy");
    pub(crate) const TOKEN_ACCURACY: Self = Self { name: "mean_token_accuracy", checkpoint_key: "accuracy" };

    pub(crate) const fn named(name: &'static str) -> Self {
        Self { name, checkpoint_key: name }
    }
}

/// A sum of `count` values.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mean {
    pub(crate) sum: f64,
    pub(crate) count: f64,
}

impl Mean {
    pub(crate) fn of_one(value: f64) -> Self {
        Self { sum: value, count: 1.0 }
    }

    pub(crate) fn value(self) -> Option<f64> {
        (self.count > 0.0).then(|| self.sum / self.count)
    }

    /// Returns the numbers that ranks sum.
    pub(crate) fn flatten(means: &[Self]) -> impl Iterator<Item = f64> {
        means.iter().flat_map(|mean| [mean.sum, mean.count])
    }

    pub(crate) fn unflatten(numbers: &[f64]) -> Vec<Self> {
        numbers.as_chunks().0.iter().map(|&[sum, count]| Self { sum, count }).collect()
    }
}

impl Add for Mean {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sum: self.sum + other.sum, count: self.count + other.count }
    }
}

/// Sums over samples.
#[derive(Clone, Debug)]
pub(crate) struct Scores {
    pub(crate) loss: f64,
    pub(crate) metrics: Vec<Mean>,
}

impl Scores {
    pub(crate) fn zero(objective: &dyn Objective) -> Self {
        Self { loss: 0.0, metrics: vec![Mean::default(); objective.metrics().len()] }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.loss += other.loss;
        for (sum, &mean) in self.metrics.iter_mut().zip(&other.metrics) {
            *sum = *sum + mean;
        }
    }
}
