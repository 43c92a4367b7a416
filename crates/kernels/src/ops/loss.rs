//! Cross-entropy, fused with its gradient and with the metrics that are logged.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, get, index, log_sum_exp, set, soft_capped, sum};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Tensor};

/// The number of columns in [`CrossEntropy::stats`].
pub const TARGET_STATS: usize = 3;

/// The cross-entropy of each row of `logits` with its target.
#[derive(Clone, Copy)]
pub struct CrossEntropy<'a> {
    /// The logits, [rows, vocab_size], which the gradient may overwrite. They may be a range of columns.
    pub logits: &'a Tensor,
    /// With this cap c, each logit x counts as c · tanh(x / c).
    pub softcap: Option<f32>,
    /// Each row's token id: U32 [1, rows].
    pub targets: &'a Tensor,
    /// Each row's weight: fp32 [1, rows]. If it is given, `logits` becomes the gradient of Σ weight · loss.
    pub weights: Option<&'a Tensor>,
    /// The output, fp32 [rows, [`TARGET_STATS`]]: the unweighted loss, which is -log p(target); 1 if the target is
    /// the first largest logit, else 0; and the entropy of the prediction in nats.
    pub stats: &'a Tensor,
}

impl Operation for CrossEntropy<'_> {
    fn label(&self) -> &'static str {
        "loss"
    }

    fn check(&self) {
        let rows = self.logits.rows();
        check::strided_float("logits", self.logits, self.logits.shape());
        check::indices("targets", self.targets, rows);
        check::typed("weights", self.weights, (1, rows), Dtype::F32);
        check::typed("stats", self.stats, (rows, TARGET_STATS), Dtype::F32);
    }

    fn reference(&self) {
        let Self { logits, softcap, targets, weights, stats } = *self;
        for i in 0..logits.rows() {
            let (row, slopes): (Vec<f64>, Vec<f64>) =
                (0..logits.cols()).map(|j| soft_capped(get(logits, i, j), softcap)).unzip();
            let target = index(targets, i);
            let lse = log_sum_exp(&row);
            let probability = |j: usize| (row[j] - lse).exp();
            let argmax = (0..row.len()).fold(0, |best, j| if row[j] > row[best] { j } else { best });
            set(stats, i, 0, lse - row[target]);
            set(stats, i, 1, f64::from(argmax == target));
            set(stats, i, 2, sum(row.len(), |j| probability(j) * (lse - row[j])));
            if let Some(weights) = weights {
                fill(&logits.row_range(i..i + 1), |_, j| {
                    (probability(j) - f64::from(j == target)) * get(weights, 0, i) * slopes[j]
                });
            }
        }
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "cross-entropy", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    // The last row is longer than a GPU's shared memory.
    let shapes = [
        (60, 5, 5, false, None),
        (14, 5003, 5003, true, None),
        (14, 5003, 5008, true, None),
        (14, 5003, 5008, true, Some(5.0)),
        (2, 130_001, 130_008, true, None),
    ];
    for (rows, vocab_size, stride, with_gradient, softcap) in shapes {
        // The logits are whole numbers, so that some rows tie for the largest.
        let padded = fixture.filled(rows, stride, dtype, || (4.0 * fixture.uniform()).round())?;
        let logits = padded.col_range(0..vocab_size);
        let targets = &device.indices(&fixture.integers(rows, vocab_size))?;
        let weights = &fixture.random(1, rows, Dtype::F32)?;
        let weights = with_gradient.then_some(weights);
        let stats = fixture.output(rows, TARGET_STATS, Dtype::F32)?;
        device.run(CrossEntropy { logits: &logits, softcap, targets, weights, stats: &stats })?;
        results.extend([logits, stats]);
        results.extend((stride > vocab_size).then(|| padded.col_range(vocab_size..stride)));
    }
    Ok(results)
}
