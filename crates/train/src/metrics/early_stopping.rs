//! Counts the evaluations that have not improved, by the rule of transformers' `EarlyStoppingCallback`.

use config::Options;
use config::options::BestModel;
use serde::{Deserialize, Serialize};

/// How long a metric has gone without improving. Its fields are part of the checkpoint format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Plateau {
    metric: String,
    greater_is_better: bool,
    threshold: f64,
    /// The best finite value so far. It also follows a gain that is too small to count as an improvement.
    best: Option<f64>,
    /// The evaluations since the last improvement.
    pub(crate) evaluations: u64,
}

impl Plateau {
    pub(crate) fn new(by: &BestModel, threshold: f64) -> Self {
        Self {
            metric: by.metric.clone(),
            greater_is_better: by.greater_is_better,
            threshold,
            best: None,
            evaluations: 0,
        }
    }

    /// Whether a job with these `options` counts by the same rule.
    pub(crate) fn is_of(&self, options: &Options) -> bool {
        let rule = options.saving.best.as_ref().zip(options.evaluation.early_stopping);
        rule.is_some_and(|(by, stopping)| {
            by.is(&self.metric, self.greater_is_better) && stopping.threshold == self.threshold
        })
    }

    /// Takes the metrics of one evaluation.
    pub(crate) fn add(&mut self, metrics: &[(String, f64)]) {
        let value = metrics.iter().find(|(key, _)| *key == self.metric).map(|&(_, value)| value);
        let value = value.filter(|value| value.is_finite());
        let gain = match (value, self.best) {
            (None, _) => f64::NEG_INFINITY,
            (Some(_), None) => f64::INFINITY,
            (Some(value), Some(best)) if self.greater_is_better => value - best,
            (Some(value), Some(best)) => best - value,
        };
        if gain > 0.0 {
            self.best = value;
        }
        self.evaluations = if gain > self.threshold { 0 } else { self.evaluations.saturating_add(1) };
    }

    /// Says why the run stops, if it does.
    pub(crate) fn reason_to_stop(&self, patience: u64) -> Option<String> {
        let threshold = self.threshold;
        let by = if threshold > 0.0 { format!(" by more than {threshold}") } else { String::new() };
        let evaluations = report::format_count(self.evaluations, "evaluation");
        (self.evaluations >= patience)
            .then(|| format!("{} has not improved{by} in {evaluations}", self.metric))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(greater_is_better: bool, threshold: f64, values: &[f64]) -> Vec<u64> {
        let by =
            BestModel { metric: "eval_x".into(), greater_is_better, always_saved: false, load_at_end: false };
        let mut plateau = Plateau::new(&by, threshold);
        let count = |&value: &f64| {
            plateau.add(&[("eval_x".into(), value)]);
            plateau.evaluations
        };
        values.iter().map(count).collect()
    }

    #[test]
    fn only_a_gain_over_the_best_and_above_the_threshold_starts_the_count_anew() {
        assert_eq!(counts(false, 0.0, &[3.0, 3.0, 4.0, 3.5, 2.0]), [0, 1, 2, 3, 0]);
        assert_eq!(counts(true, 0.0, &[3.0, 2.0, 4.0]), [0, 1, 0]);
        // Small gains move the best, so they never add up to an improvement.
        assert_eq!(counts(false, 0.5, &[3.0, 2.75, 2.25, 2.0, 1.0]), [0, 1, 2, 3, 0]);
        assert_eq!(counts(false, 0.0, &[f64::NAN, 3.0, f64::NEG_INFINITY, 2.0]), [1, 0, 1, 0]);
    }
}
