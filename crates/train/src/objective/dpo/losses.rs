//! The loss of one pair, for each `--loss_type`. `docs/preferences.md` has the formulas.

use std::f64::consts::LN_2;

use config::options::{Dpo, DpoLoss, FDivergence};

use crate::objective::dual::Dual;

/// The α-divergence's exponent stops here, as TRL's does, short of what overflows in fp32.
const MAX_EXPONENT: f64 = 80.0;

pub(super) struct Pair {
    /// log π(answer) - log π_ref(answer), for the chosen answer and for the rejected one.
    pub(super) log_ratios: [Dual; 2],
    /// The number of targets in each.
    pub(super) lengths: [usize; 2],
    pub(super) matches: Matches,
}

/// AOT sorts a step's values, and compares those of equal rank. These are what one pair's values meet.
#[derive(Clone, Copy, Default)]
pub(super) struct Matches {
    /// The pair's own margin under the reference, less the reference's margin that has the rank of the policy's.
    pub(super) margin_shift: f64,
    /// The rejected log-ratio that has the rank of the pair's chosen one.
    pub(super) rejected: f64,
    /// The chosen log-ratio that has the rank of the pair's rejected one.
    pub(super) chosen: f64,
}

impl Pair {
    /// `sft` is no function of the log-ratios, and gives 0 here.
    pub(super) fn loss(&self, kind: DpoLoss, options: &Dpo) -> Dual {
        let Dpo { beta, label_smoothing: epsilon, .. } = *options;
        let [chosen, rejected] = self.log_ratios;
        let scores = self.log_ratios.map(|log_ratio| score(log_ratio, options.f_divergence));
        let logit = (scores[0] - scores[1]) * beta;
        let per_target = [0, 1].map(|i| scores[i] / self.lengths[i].max(1) as f64);
        let smoothed = |margin: Dual| {
            -(margin * beta).log_sigmoid() * (1.0 - epsilon) - (-margin * beta).log_sigmoid() * epsilon
        };
        match kind {
            DpoLoss::Sigmoid => -logit.log_sigmoid(),
            DpoLoss::SigmoidNorm => -((per_target[0] - per_target[1]) * beta).log_sigmoid(),
            DpoLoss::Hinge => (-logit + 1.0).relu(),
            DpoLoss::Ipo => (per_target[0] - per_target[1] - 0.5 / beta).squared(),
            DpoLoss::ExoPair => {
                // This is the KL divergence of the model's preference from the smoothed label.
                let term = |logit: Dual, label: f64| logit.sigmoid() * (logit.log_sigmoid() - label.ln());
                term(logit, 1.0 - epsilon) + term(-logit, epsilon)
            }
            DpoLoss::NcaPair => {
                let as_noise = (-chosen * beta).log_sigmoid() + (-rejected * beta).log_sigmoid();
                -(chosen * beta).log_sigmoid() - as_noise / 2.0
            }
            DpoLoss::Robust => {
                ((-logit).log_sigmoid() * epsilon - logit.log_sigmoid() * (1.0 - epsilon))
                    / (1.0 - 2.0 * epsilon)
            }
            DpoLoss::BcoPair => -(chosen * beta).log_sigmoid() - (-rejected * beta).log_sigmoid(),
            DpoLoss::SppoHard => (chosen - 0.5 / beta).squared() + (rejected + 0.5 / beta).squared(),
            DpoLoss::Aot => smoothed(chosen - rejected + self.matches.margin_shift),
            DpoLoss::AotUnpaired => {
                // The rejected answer is in another pair's term, which that pair counts. Only its slope belongs here.
                let of_another = smoothed(-rejected + self.matches.chosen);
                smoothed(chosen - self.matches.rejected) + (of_another - of_another.value)
            }
            DpoLoss::ApoZero => (-chosen * beta).sigmoid() + (rejected * beta).sigmoid(),
            DpoLoss::ApoDown => (chosen * beta).sigmoid() + ((rejected - chosen) * beta).sigmoid(),
            DpoLoss::Discopop => {
                let gate = logit / options.discopop_tau;
                // Adding the exponents keeps a large exp(-logit) from overflowing where its share is nothing.
                (gate.log_sigmoid() - logit).exp() - logit.log_sigmoid() * (-gate).sigmoid()
            }
            DpoLoss::Udpo => {
                let odds = epsilon / (1.0 - epsilon);
                let log_likelihood = logit.log_sigmoid().log_add_exp((-logit).log_sigmoid() + odds.ln());
                -log_likelihood * ((1.0 + odds.sqrt()) / (1.0 - odds.sqrt()))
            }
            DpoLoss::Sft => Dual::default(),
        }
    }
}

/// Returns f′(π / π_ref), shifted so that it is 0 where the two models agree.
fn score(log_ratio: Dual, divergence: FDivergence) -> Dual {
    match divergence {
        FDivergence::ReverseKl => log_ratio,
        FDivergence::ForwardKl => -(-log_ratio).exp() + 1.0,
        FDivergence::JensenShannon => log_ratio.log_sigmoid() + LN_2,
        FDivergence::Alpha(alpha) if (alpha - 1.0).abs() < 1e-6 => log_ratio,
        FDivergence::Alpha(alpha) => {
            ((log_ratio * (alpha - 1.0)).at_most(MAX_EXPONENT).exp() - 1.0) / (alpha - 1.0)
        }
    }
}
