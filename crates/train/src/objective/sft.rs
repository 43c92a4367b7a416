//! Supervised fine-tuning: the mean loss over all targets.

use config::options::{self, SftLoss};
use data::Row;
use kernels::TokenLoss;

use super::answer::mean;
use super::{Documents, Loss, Metric, Objective, Sample, Scores, StepRow, TargetStats};

#[derive(Clone, Copy)]
pub(crate) struct Sft(pub(crate) TokenLoss);

impl Sft {
    pub(super) fn new(options::Sft { loss, label_smoothing }: options::Sft) -> Self {
        Self(match loss {
            SftLoss::Dft => TokenLoss::Dft,
            SftLoss::Nll if label_smoothing > 0.0 => TokenLoss::Smoothed(label_smoothing as f32),
            SftLoss::Nll => TokenLoss::Nll,
        })
    }
}

impl Objective for Sft {
    fn token_loss(&self) -> TokenLoss {
        self.0
    }

    fn metrics(&self) -> &'static [Metric] {
        &[Metric::ENTROPY, Metric::TOKEN_ACCURACY]
    }

    fn derived_metrics(&self, mean_loss: f64) -> Vec<(&'static str, f64)> {
        Vec::from_iter((self.0 == TokenLoss::Nll).then(|| ("perplexity", mean_loss.exp())))
    }

    fn trained(&self) -> Documents {
        Documents::Each
    }

    fn has_reference(&self) -> bool {
        false
    }

    fn denominator(&self, row: &Row) -> u64 {
        row.target_count() as u64
    }

    fn loss(&self, _: Vec<StepRow>) -> Box<dyn Loss + '_> {
        Box::new(*self)
    }
}

impl Loss for Sft {
    fn needs_log_probs(&self) -> bool {
        false
    }

    fn target_weights(&self, sample: &Sample, _: &[TargetStats]) -> Vec<f32> {
        vec![1.0; sample.targets()]
    }

    fn score(&self, _: &Sample, stats: &[TargetStats]) -> Scores {
        let metrics =
            vec![mean(stats, |target| target.entropy), mean(stats, |target| target.is_argmax.into())];
        Scores { loss: mean(stats, |target| target.loss).sum, metrics }
    }
}
