//! Supervised fine-tuning: the mean loss over all targets.

use data::Row;
use kernels::TokenLoss;

use super::{Metric, Objective, Sample, Scores, TargetStats};

pub(crate) struct Sft(pub(crate) TokenLoss);

impl Objective for Sft {
    fn token_loss(&self) -> TokenLoss {
        self.0
    }

    fn metrics(&self) -> &'static [Metric] {
        &[
            Metric { name: "entropy", checkpoint_key: "entropy" },
            Metric { name: "mean_token_accuracy", checkpoint_key: "accuracy" },
        ]
    }

    fn derived_metrics(&self, mean_loss: f64) -> Vec<(&'static str, f64)> {
        Vec::from_iter((self.0 == TokenLoss::Nll).then(|| ("perplexity", mean_loss.exp())))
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
        let loss = stats.iter().map(|target| f64::from(target.loss)).sum();
        let entropy = stats.iter().map(|target| f64::from(target.entropy)).sum();
        let correct = stats.iter().filter(|target| target.is_argmax).count() as f64;
        Scores { loss, metrics: vec![entropy, correct] }
    }
}
