//! Direct preference optimization: a row is a pair, and the loss is the mean over the pairs.

mod losses;

use std::iter::repeat_n;

use config::options::{self, DpoLoss};
use data::Row;
use losses::{Matches, Pair};

use super::answer::{Answer, LogProb, by_document, mean};
use super::dual::Dual;
use super::{Documents, Loss, Mean, Metric, Objective, Sample, Scores, StepRow, TargetStats};

const METRICS: &[Metric] = &[
    Metric::ENTROPY,
    Metric::named("logits/chosen"),
    Metric::named("logits/rejected"),
    Metric::TOKEN_ACCURACY,
    Metric::named("rewards/chosen"),
    Metric::named("rewards/rejected"),
    Metric::named("rewards/accuracies"),
    Metric::named("rewards/margins"),
    Metric::named("logps/chosen"),
    Metric::named("logps/rejected"),
];

pub(crate) struct Dpo(pub(crate) options::Dpo);

struct StepLoss<'a> {
    options: &'a options::Dpo,
    rows: Vec<StepRow>,
    matches: Vec<Matches>,
    /// The `sft` loss of a pair is this times -log π(chosen). Its mean over the pairs is a mean over the targets.
    sft_scale: f64,
}

impl Objective for Dpo {
    fn metrics(&self) -> &'static [Metric] {
        METRICS
    }

    fn trained(&self) -> Documents {
        Documents::Pair
    }

    fn scored_first(&self) -> Option<Documents> {
        let needs_other_pairs = |&(kind, _): &(DpoLoss, f64)| match kind {
            DpoLoss::Aot | DpoLoss::AotUnpaired => true,
            DpoLoss::Sft => self.0.use_weighting,
            _ => false,
        };
        self.0.losses.iter().any(needs_other_pairs).then_some(Documents::Pair)
    }

    fn has_reference(&self) -> bool {
        true
    }

    fn denominator(&self, _: &Row) -> u64 {
        1
    }

    fn loss(&self, rows: Vec<StepRow>) -> Box<dyn Loss + '_> {
        let options = &self.0;
        let of_sft = options.losses.iter().filter(|(kind, _)| *kind == DpoLoss::Sft);
        let sft_weight: f64 = of_sft.map(|(_, weight)| weight).sum();
        let pairs: f64 = rows.iter().map(|row| pair_weight(options, row.scored)).sum();
        let targets: usize = rows.iter().map(|row| row.first_targets).sum();
        let sft_scale = sft_weight * pairs / targets.max(1) as f64;
        Box::new(StepLoss { options, matches: match_by_rank(&rows, options.ld_alpha), rows, sft_scale })
    }
}

/// Returns WPO's weight, which counts as a constant, or else 1.
fn pair_weight(options: &options::Dpo, [chosen, rejected]: [Answer; 2]) -> f64 {
    if options.use_weighting { (chosen.log_weight + rejected.log_weight).exp() } else { 1.0 }
}

/// Only AOT reads the result, and it has all pairs scored first.
fn match_by_rank(rows: &[StepRow], ld_alpha: f64) -> Vec<Matches> {
    let column = |value: &dyn Fn([f64; 2], [f64; 2]) -> f64| -> Vec<f64> {
        let weighted = |log_probs: [LogProb; 2]| log_probs.map(|log_prob| log_prob.weighted(ld_alpha));
        let policy = |row: &StepRow| weighted(row.scored.map(|answer| answer.log_prob));
        rows.iter().map(|row| value(policy(row), weighted(row.reference))).collect()
    };
    let margins = column(&|policy, _| policy[0] - policy[1]);
    let reference_margins = column(&|_, reference| reference[0] - reference[1]);
    let [chosen, rejected] = [0, 1].map(|i| column(&|policy, reference| policy[i] - reference[i]));

    let met_margins = of_equal_rank(&margins, &reference_margins);
    let (met_rejected, met_chosen) = (of_equal_rank(&chosen, &rejected), of_equal_rank(&rejected, &chosen));
    let matches = |i: usize| Matches {
        margin_shift: reference_margins[i] - met_margins[i],
        rejected: met_rejected[i],
        chosen: met_chosen[i],
    };
    (0..rows.len()).map(matches).collect()
}

/// Returns, for each of `values`, the one of `others` that has its rank.
fn of_equal_rank(values: &[f64], others: &[f64]) -> Vec<f64> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
    let mut sorted = others.to_vec();
    sorted.sort_by(f64::total_cmp);
    let mut matched = vec![0.0; values.len()];
    for (index, other) in order.into_iter().zip(sorted) {
        matched[index] = other;
    }
    matched
}

impl StepLoss<'_> {
    fn pair(&self, sample: &Sample, answers: [Answer; 2]) -> Pair {
        let (reference, ld_alpha) = (self.rows[sample.row_index].reference, self.options.ld_alpha);
        let log_ratios =
            [0, 1].map(|i| answers[i].log_prob.weighted(ld_alpha) - reference[i].weighted(ld_alpha));
        Pair {
            log_ratios: Dual::variables(log_ratios),
            lengths: sample.target_counts,
            matches: self.matches[sample.row_index],
        }
    }

    /// Returns the weighted sum of all losses but `sft`.
    fn preference_loss(&self, pair: &Pair, answers: [Answer; 2]) -> Dual {
        let terms = self.options.losses.iter().map(|&(kind, weight)| pair.loss(kind, self.options) * weight);
        terms.fold(Dual::default(), |sum, term| sum + term) * pair_weight(self.options, answers)
    }
}

impl Loss for StepLoss<'_> {
    fn needs_log_probs(&self) -> bool {
        true
    }

    fn target_weights(&self, sample: &Sample, stats: &[TargetStats]) -> Vec<f32> {
        let answers = Answer::both(sample, stats);
        let slopes = self.preference_loss(&self.pair(sample, answers), answers).slopes;
        let lengths = sample.target_counts;
        let shared = lengths[0].min(lengths[1]);
        let mut weights = Vec::with_capacity(sample.targets());
        for (i, of_sft) in [self.sft_scale, 0.0].into_iter().enumerate() {
            // A target's loss is -log p, hence the sign.
            let [weight, in_tail] =
                [1.0, self.options.ld_alpha].map(|share| (of_sft - share * slopes[i]) as f32);
            weights.extend(repeat_n(weight, shared).chain(repeat_n(in_tail, lengths[i] - shared)));
        }
        weights
    }

    fn score(&self, sample: &Sample, stats: &[TargetStats]) -> Scores {
        let answers = Answer::both(sample, stats);
        let pair = self.pair(sample, answers);
        let loss = self.preference_loss(&pair, answers).value - self.sft_scale * answers[0].log_prob.whole;

        let documents = by_document(sample, stats);
        let [chosen, rejected] = pair.log_ratios.map(|log_ratio| self.options.beta * log_ratio.value);
        let mut metrics = vec![mean(stats, |target| target.entropy)];
        metrics.extend(documents.map(|stats| mean(stats, |target| target.mean_logit)));
        metrics.push(mean(documents[0], |target| target.is_argmax.into()));
        metrics.extend([chosen, rejected, (chosen > rejected).into(), chosen - rejected].map(Mean::of_one));
        metrics.extend(answers.map(|answer| Mean::of_one(answer.log_prob.weighted(self.options.ld_alpha))));
        Scores { loss, metrics }
    }
}
