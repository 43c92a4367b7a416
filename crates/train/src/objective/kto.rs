//! Kahneman-Tversky optimization: a row is one answer, desirable or not, and the loss is the mean over the rows.
//!
//! With r = log π(answer) - log π_ref(answer), a desirable row costs σ(β (KL - r)) and another σ(β (r - KL)). KL counts
//! as a constant. It is the step's mean r of mismatched answers, which are the rows' second documents, or 0 if that is more.

use config::options::{self, KtoLoss};
use data::{Row, Statistics};

use super::answer::{Answer, mean};
use super::dual::Dual;
use super::{Documents, Loss, Mean, Metric, Objective, Sample, Scores, StepRow, TargetStats};

const METRICS: &[Metric] = &[
    Metric::named("kl"),
    Metric::ENTROPY,
    Metric::named("logits/chosen"),
    Metric::named("logits/rejected"),
    Metric::named("rewards/chosen"),
    Metric::named("logps/chosen"),
    Metric::named("rewards/rejected"),
    Metric::named("logps/rejected"),
    Metric::named("rewards/margins"),
];

pub(super) struct Kto(pub(super) options::Kto);

struct StepLoss {
    options: options::Kto,
    rows: Vec<StepRow>,
    kl: f64,
}

impl Objective for Kto {
    fn metrics(&self) -> &'static [Metric] {
        METRICS
    }

    fn metric_values(&self, sums: &[Mean]) -> Vec<Option<f64>> {
        let mut values: Vec<Option<f64>> = sums.iter().map(|mean| mean.value()).collect();
        if let [.., Some(chosen), _, Some(rejected), _, margin] = &mut values[..] {
            *margin = Some(*chosen - *rejected);
        }
        values
    }

    fn trained(&self) -> Documents {
        Documents::First
    }

    fn scored_first(&self) -> Option<Documents> {
        (self.0.loss == KtoLoss::Kto).then_some(Documents::Second)
    }

    fn has_reference(&self) -> bool {
        true
    }

    fn denominator(&self, _: &Row) -> u64 {
        1
    }

    fn is_measured(&self, metric: &Metric, data: &Statistics) -> bool {
        let (has_desirable, has_undesirable) = (data.rows_undesirable < data.rows, data.rows_undesirable > 0);
        match metric.name.split_once('/') {
            Some((_, "chosen")) => has_desirable,
            Some((_, "rejected")) => has_undesirable,
            Some((_, "margins")) => has_desirable && has_undesirable,
            _ => true,
        }
    }

    /// The paper advises that the desirable rows weigh from 1 to 4/3 times as much as the others, all together.
    fn check_data(&self, data: &Statistics, labels: &[bool]) -> Option<String> {
        let (desirable, undesirable) = (data.rows - data.rows_undesirable, data.rows_undesirable);
        if labels.iter().all(|&label| label == labels[0]) {
            let kind = if labels.contains(&true) { "desirable" } else { "undesirable" };
            return Some(format!(
                "Every row that the run uses is {kind}, so KTO has no contrast to learn from. Check the labels and their order."
            ));
        }
        let balanced = self.0.undesirable_weight * undesirable as f64 / desirable as f64;
        let (least, most) = (balanced, balanced * 4.0 / 3.0);
        // The advice is rounded, and must hold when it is followed.
        let is_advised = (0.99 * least..=1.01 * most).contains(&self.0.desirable_weight);
        (desirable != undesirable && !is_advised).then(|| {
            let digits = (2.0 - least.log10().floor()).clamp(0.0, 9.0) as usize;
            format!(
                "There are {desirable} desirable rows and {undesirable} undesirable. To balance them, KTO's authors \
                 advise a --desirable_weight from {least:.digits$} to {most:.digits$}."
            )
        })
    }

    fn loss(&self, rows: Vec<StepRow>) -> Box<dyn Loss + '_> {
        let mismatched = rows.iter().map(|row| row.scored[1].log_prob.whole - row.reference[1].whole);
        let estimate = mismatched.sum::<f64>() / rows.len() as f64;
        // Unlike `max`, this keeps a NaN, by which the step is skipped.
        let kl = if self.0.loss != KtoLoss::Kto || estimate < 0.0 { 0.0 } else { estimate };
        Box::new(StepLoss { options: self.0, rows, kl })
    }
}

impl StepLoss {
    /// Returns log π(answer), r and the row's loss.
    fn row(&self, sample: &Sample, stats: &[TargetStats]) -> (f64, f64, Dual) {
        let (row, options) = (&self.rows[sample.row_index], self.options);
        let log_prob = Answer::both(sample, stats)[0].log_prob.whole;
        let [log_ratio, _] = Dual::variables([log_prob - row.reference[0].whole, 0.0]);
        let gain = (log_ratio - self.kl) * options.beta;
        let loss = match row.is_desirable {
            true => (-gain).sigmoid() * options.desirable_weight,
            false => gain.sigmoid() * options.undesirable_weight,
        };
        (log_prob, log_ratio.value, loss)
    }
}

impl Loss for StepLoss {
    fn needs_log_probs(&self) -> bool {
        true
    }

    fn target_weights(&self, sample: &Sample, stats: &[TargetStats]) -> Vec<f32> {
        let (_, _, loss) = self.row(sample, stats);
        vec![-loss.slopes[0] as f32; sample.targets()]
    }

    fn score(&self, sample: &Sample, stats: &[TargetStats]) -> Scores {
        let (log_prob, log_ratio, loss) = self.row(sample, stats);
        let logits = mean(stats, |target| target.mean_logit);
        let own = [logits, Mean::of_one(self.options.beta * log_ratio), Mean::of_one(log_prob)];
        let none = [Mean::default(); 3];
        let (chosen, rejected) =
            if self.rows[sample.row_index].is_desirable { (own, none) } else { (none, own) };
        let mut metrics =
            vec![Mean::of_one(self.kl), mean(stats, |target| target.entropy), chosen[0], rejected[0]];
        metrics.extend([chosen[1], chosen[2], rejected[1], rejected[2], Mean::default()]);
        Scores { loss: loss.value, metrics }
    }
}
