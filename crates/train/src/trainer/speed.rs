//! The share of the GPUs' peak that training reaches (MFU).

use config::Options;
use data::Dataset;
use model::Flops;

use crate::engine::microbatch;
use crate::objective::Documents;
use crate::plan::Plan;

pub(crate) struct Speed {
    model: Flops,
    trained: Documents,
    /// The peak FLOP/s of all ranks together.
    peak: f64,
    /// The sums since the last log entry.
    flops: f64,
    seconds: f64,
}

impl Speed {
    /// Returns `None` unless the card's peak is known.
    pub(crate) fn new(options: &Options, plan: &Plan) -> Option<Self> {
        let peak = plan.ranks as f64 * plan.capacity.hardware.card()?.peak_flops(plan.compute, options.tf32);
        Some(Self {
            model: plan.decoder.flops(),
            trained: plan.objective.trained(),
            peak,
            flops: 0.0,
            seconds: 0.0,
        })
    }

    /// Adds a step of these `rows`, and returns its own share.
    pub(super) fn add(&mut self, dataset: &Dataset, rows: &[u32], seconds: f64) -> f64 {
        let sizes = microbatch::tokens_and_targets(dataset, rows, self.trained);
        let flops: f64 = sizes.into_iter().map(|(tokens, targets)| self.model.of(tokens, targets)).sum();
        self.flops += flops;
        self.seconds += seconds;
        flops / (self.peak * seconds)
    }

    /// Returns the share over the steps since the last call.
    pub(super) fn take(&mut self) -> f64 {
        std::mem::take(&mut self.flops) / (self.peak * std::mem::take(&mut self.seconds))
    }
}
