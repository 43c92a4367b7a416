//! Cross-entropy, fused with its gradient and with the metrics that are logged.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, get, index, log_sum_exp, set, soft_capped, sum};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Tensor};

/// The number of columns in [`CrossEntropy::stats`].
pub const TARGET_STATS: usize = 5;

/// What a target adds to the loss, given the predicted probabilities p.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TokenLoss {
    /// -log p(target)
    #[default]
    Nll,
    /// With ε of label smoothing: (1 - ε) · -log p(target) + ε · the mean of -log p over the vocabulary.
    Smoothed(f32),
    /// p(target) · -log p(target), where the first factor counts as a constant.
    Dft,
}

impl TokenLoss {
    pub fn smoothing(self) -> f32 {
        if let Self::Smoothed(smoothing) = self { smoothing } else { 0.0 }
    }
}

/// The cross-entropy of each row of `logits` with its target.
#[derive(Clone, Copy)]
pub struct CrossEntropy<'a> {
    /// The logits, [rows, vocab_size], which the gradient may overwrite. They may be a range of columns.
    pub logits: &'a Tensor,
    /// With this cap c, each logit x counts as c · tanh(x / c).
    pub softcap: Option<f32>,
    pub loss: TokenLoss,
    /// Each row's token id: U32 [1, rows].
    pub targets: &'a Tensor,
    /// Each row's weight: fp32 [1, rows]. If it is given, `logits` becomes the gradient of Σ weight · loss.
    pub weights: Option<&'a Tensor>,
    /// The output, fp32 [rows, [`TARGET_STATS`]]: the unweighted loss; 1 if the target is the first largest logit,
    /// else 0; the entropy of the prediction in nats; the mean logit; and ln Σ p².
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
        let Self { logits, softcap, loss, targets, weights, stats } = *self;
        let smoothing = f64::from(loss.smoothing());
        for i in 0..logits.rows() {
            let (row, slopes): (Vec<f64>, Vec<f64>) =
                (0..logits.cols()).map(|j| soft_capped(get(logits, i, j), softcap)).unzip();
            let target = index(targets, i);
            let lse = log_sum_exp(&row);
            let probability = |j: usize| (row[j] - lse).exp();
            let argmax = (0..row.len()).fold(0, |best, j| if row[j] > row[best] { j } else { best });
            set(stats, i, 1, f64::from(argmax == target));
            set(stats, i, 2, sum(row.len(), |j| probability(j) * (lse - row[j])));
            set(stats, i, 3, sum(row.len(), |j| row[j]) / row.len() as f64);
            set(stats, i, 4, sum(row.len(), |j| probability(j).powi(2)).ln());
            let wanted = |j: usize| (1.0 - smoothing) * f64::from(j == target) + smoothing / row.len() as f64;
            let factor = if loss == TokenLoss::Dft { probability(target) } else { 1.0 };
            set(stats, i, 0, factor * sum(row.len(), |j| wanted(j) * (lse - row[j])));
            if let Some(weights) = weights {
                fill(&logits.row_range(i..i + 1), |_, j| {
                    (probability(j) - wanted(j)) * factor * get(weights, 0, i) * slopes[j]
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
        (60, 5, 5, false, None, TokenLoss::Nll),
        (60, 5, 5, true, None, TokenLoss::Dft),
        (14, 5003, 5003, true, None, TokenLoss::Nll),
        (14, 5003, 5008, true, None, TokenLoss::Nll),
        (14, 5003, 5008, true, Some(5.0), TokenLoss::Nll),
        (14, 43, 48, true, None, TokenLoss::Smoothed(0.3)),
        (14, 5003, 5008, true, Some(5.0), TokenLoss::Smoothed(0.3)),
        (2, 130_001, 130_008, true, None, TokenLoss::Nll),
    ];
    for (rows, vocab_size, stride, with_gradient, softcap, loss) in shapes {
        // The logits are whole numbers, so that some rows tie for the largest.
        let padded = fixture.filled(rows, stride, dtype, || (4.0 * fixture.uniform()).round())?;
        let logits = padded.col_range(0..vocab_size);
        let targets = &device.indices(&fixture.integers(rows, vocab_size))?;
        let weights = &fixture.random(1, rows, Dtype::F32)?;
        let weights = with_gradient.then_some(weights);
        let stats = fixture.output(rows, TARGET_STATS, Dtype::F32)?;
        device.run(CrossEntropy { logits: &logits, softcap, loss, targets, weights, stats: &stats })?;
        results.extend([logits, stats]);
        results.extend((stride > vocab_size).then(|| padded.col_range(vocab_size..stride)));
    }
    Ok(results)
}
