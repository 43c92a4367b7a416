//! The preference objectives on made-up statistics, with no model.

use std::f64::consts::LN_2;

use config::options::{DpoLoss, FDivergence, KtoLoss};
use kernels::fold_in;

use super::*;

const ALL_LOSSES: [DpoLoss; 16] = {
    use DpoLoss::*;
    [
        Sigmoid,
        Hinge,
        Ipo,
        ExoPair,
        NcaPair,
        Robust,
        BcoPair,
        SppoHard,
        Aot,
        AotUnpaired,
        ApoZero,
        ApoDown,
        Discopop,
        Sft,
        SigmoidNorm,
        Udpo,
    ]
};
/// The targets of each row's two documents.
const LENGTHS: [[usize; 2]; 4] = [[3, 5], [4, 2], [1, 1], [2, 6]];

type Stats = Vec<Vec<TargetStats>>;

pub(crate) fn dpo(kind: DpoLoss) -> options::Dpo {
    options::Dpo {
        losses: vec![(kind, 1.0)],
        beta: 0.3,
        label_smoothing: 0.1,
        f_divergence: FDivergence::ReverseKl,
        ld_alpha: 1.0,
        use_weighting: false,
        discopop_tau: 0.5,
    }
}

fn kto(loss: KtoLoss) -> Box<dyn Objective> {
    choose(&options::Objective::Kto(options::Kto {
        loss,
        beta: 0.3,
        desirable_weight: 1.5,
        undesirable_weight: 0.5,
    }))
}

/// The losses are multiples of 1/64, so that adding a small power of two rounds nothing.
fn random_stats(seed: u64) -> Stats {
    let target = |row: usize, index: usize| {
        let loss = (fold_in(fold_in(seed, row as u64), index as u64) % 97) as f32 / 64.0;
        TargetStats { loss, log_sum_squares: -1.0, ..TargetStats::default() }
    };
    let row = |(row, lengths): (usize, &[usize; 2])| {
        (0..lengths.iter().sum()).map(|index| target(row, index)).collect()
    };
    LENGTHS.iter().enumerate().map(row).collect()
}

/// Runs a step as the engine does. Returns its scores, and the weights of each row's trained targets.
fn step(objective: &dyn Objective, policy: &Stats, reference: &Stats) -> (Scores, Vec<Vec<f32>>) {
    let sample = |row_index: usize| Sample { row_index, target_counts: LENGTHS[row_index] };
    let step_row = |row: usize| StepRow {
        is_desirable: row != 1,
        first_targets: LENGTHS[row][0],
        reference: Answer::both(&sample(row), &reference[row]).map(|answer| answer.log_prob),
        scored: objective
            .scored_first()
            .map(|_| Answer::both(&sample(row), &policy[row]))
            .unwrap_or_default(),
    };
    let loss = objective.loss((0..LENGTHS.len()).map(step_row).collect());
    let (mut scores, mut weights) = (Scores::zero(objective), Vec::new());
    for (row, stats) in policy.iter().enumerate() {
        let mut sample = sample(row);
        if objective.trained() == Documents::First {
            sample.target_counts[1] = 0;
        }
        scores.add(&loss.score(&sample, &stats[..sample.targets()]));
        weights.push(loss.target_weights(&sample, &stats[..sample.targets()]));
    }
    (scores, weights)
}

fn assert_weights_are_slopes(objective: &dyn Objective, what: &str) {
    const STEP: f32 = 1.0 / 4096.0;
    let (policy, reference) = (random_stats(1), random_stats(2));
    let (_, weights) = step(objective, &policy, &reference);
    assert!(weights.iter().flatten().any(|weight| weight.abs() > 1e-2), "{what} has no gradient");
    for (row, weights) in weights.iter().enumerate() {
        for (index, &weight) in weights.iter().enumerate() {
            let loss_at = |change: f32| {
                let mut moved = policy.clone();
                moved[row][index].loss += change;
                // WPO's weight counts as a constant, and this keeps it one.
                moved[row][index].log_sum_squares -= change;
                step(objective, &moved, &reference).0.loss
            };
            let slope = (loss_at(STEP) - loss_at(-STEP)) / f64::from(2.0 * STEP);
            let error = (slope - f64::from(weight)).abs();
            assert!(
                error < 1e-4 * slope.abs().max(0.1),
                "{what}, row {row}: the slope is {slope}, not {weight}"
            );
        }
    }
}

#[test]
fn every_weight_is_the_slope_of_the_steps_loss() {
    let mut cases = Vec::new();
    for kind in ALL_LOSSES {
        cases.extend([dpo(kind), options::Dpo { ld_alpha: 0.25, ..dpo(kind) }]);
    }
    for f_divergence in [FDivergence::ForwardKl, FDivergence::JensenShannon, FDivergence::Alpha(0.4)] {
        cases.push(options::Dpo { f_divergence, ..dpo(DpoLoss::Sigmoid) });
    }
    let losses = vec![(DpoLoss::Sigmoid, 0.8), (DpoLoss::BcoPair, 0.2), (DpoLoss::Sft, 1.5)];
    cases.push(options::Dpo { losses, use_weighting: true, ..dpo(DpoLoss::Sigmoid) });
    cases.push(options::Dpo { label_smoothing: 0.0, ..dpo(DpoLoss::Udpo) });
    for case in cases {
        assert_weights_are_slopes(&dpo::Dpo(case.clone()), &format!("{case:?}"));
    }
    for loss in [KtoLoss::Kto, KtoLoss::ApoZeroUnpaired] {
        assert_weights_are_slopes(&*kto(loss), &format!("{loss:?}"));
    }
}

#[test]
fn a_model_that_equals_its_reference_has_each_losss_known_value() {
    use DpoLoss::*;
    let stats = random_stats(3);
    let known = [
        (Sigmoid, LN_2),
        (Hinge, 1.0),
        (Ipo, (0.5 / 0.3f64).powi(2)),
        (ExoPair, -LN_2 - 0.5 * (0.9f64 * 0.1).ln()),
        (NcaPair, 2.0 * LN_2),
        (Robust, LN_2),
        (SppoHard, 2.0 * (0.5 / 0.3f64).powi(2)),
        (Aot, LN_2),
        (AotUnpaired, LN_2),
        (ApoDown, 1.0),
        (Discopop, (1.0 + LN_2) / 2.0),
        (Udpo, -2.0 * (5.0f64 / 9.0).ln()),
    ];
    for (kind, wanted) in known {
        let mean = step(&dpo::Dpo(dpo(kind)), &stats, &stats).0.loss / LENGTHS.len() as f64;
        assert!((mean - wanted).abs() < 1e-12, "{kind:?} gives {mean}, not {wanted}");
    }
}

#[test]
fn a_pair_far_from_its_reference_keeps_a_finite_loss_and_gradient() {
    for far in [-3000.0, 3000.0] {
        let mut policy = random_stats(1);
        policy[0][0].loss += far;
        for kind in ALL_LOSSES {
            let (scores, weights) = step(&dpo::Dpo(dpo(kind)), &policy, &random_stats(2));
            assert!(
                scores.loss.is_finite() && weights[0].iter().all(|weight| weight.is_finite()),
                "{kind:?}"
            );
        }
    }
}

#[test]
fn ktos_kl_is_the_steps_mean_and_never_negative() {
    let metric = |objective: &dyn Objective, shift: f32, name: &str| {
        let (reference, mut policy) = (random_stats(1), random_stats(1));
        policy[0][LENGTHS[0][0]].loss -= shift;
        policy[1][0].loss += 2.0;
        let values = objective.metric_values(&step(objective, &policy, &reference).0.metrics);
        values[objective.metrics().iter().position(|metric| metric.name == name).unwrap()].unwrap()
    };
    assert_eq!([2.0, -2.0].map(|shift| metric(&*kto(KtoLoss::Kto), shift, "kl")), [0.5, 0.0]);
    assert_eq!(metric(&*kto(KtoLoss::ApoZeroUnpaired), 2.0, "kl"), 0.0);
    assert_eq!(metric(&*kto(KtoLoss::Kto), 0.0, "rewards/margins"), 0.6);
}

#[test]
fn kto_advises_a_weight_for_unbalanced_labels() {
    let data = |rows_undesirable| Statistics { rows: 100, rows_undesirable, ..Statistics::default() };
    let advice = |undesirable, labels: &[bool]| kto(KtoLoss::Kto).check_data(&data(undesirable), labels);
    assert_eq!([advice(50, &[true, false]), advice(72, &[true, false])], [None, None]);
    assert!(advice(20, &[true, false]).unwrap().ends_with("--desirable_weight from 0.125 to 0.167."));
    assert!(advice(50, &[true, true]).unwrap().starts_with("Every row that the run uses is desirable"));
}
