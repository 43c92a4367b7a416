//! Supervised fine-tuning: the mean cross-entropy over all targets.

use data::Row;

use super::{Metric, Objective, Sample, Scores, TargetStats};

pub(crate) struct Sft;

impl Objective for Sft {
    fn metrics(&self) -> &'static [Metric] {
        &[
            Metric { name: "entropy", checkpoint_key: "entropy" },
            Metric { name: "mean_token_accuracy", checkpoint_key: "accuracy" },
        ]
    }

    fn derived_metrics(&self, mean_loss: f64) -> Vec<(&'static str, f64)> {
        vec![("perplexity", mean_loss.exp())]
    }

    fn keeps_rows_whole(&self) -> bool {
        false
    }

    fn denominator(&self, row: &Row) -> u64 {
        row.target_count() as u64
    }

    fn needs_log_probs(&self) -> bool {
        false
    }

    fn target_weights(&self, sample: &Sample, _: &[TargetStats]) -> Vec<f32> {
        vec![1.0; sample.targets()]
    }

    fn score(&self, _: &Sample, stats: &[TargetStats]) -> Scores {
        let loss = stats.iter().map(|target| -f64::from(target.log_prob)).sum();
        let entropy = stats.iter().map(|target| f64::from(target.entropy)).sum();
        let correct = stats.iter().filter(|target| target.is_argmax).count() as f64;
        Scores { loss, metrics: vec![entropy, correct] }
    }
}
