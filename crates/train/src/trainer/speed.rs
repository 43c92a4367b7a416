//! The speed of what is computed: tokens a second after sharing, and the share of the GPUs' peak (MFU).

use config::Options;

use crate::metrics::StepResult;
use crate::plan::Plan;

pub(crate) struct Speed {
    /// The peak FLOP/s of all ranks together, if the card's is known.
    peak: Option<f64>,
    shares_prefixes: bool,
    since_log: Sums,
}

#[derive(Default)]
struct Sums {
    tokens: u64,
    flops: f64,
    seconds: f64,
}

impl Speed {
    pub(crate) fn new(options: &Options, plan: &Plan) -> Self {
        let card = plan.capacity.hardware.card();
        Self {
            peak: card.map(|card| plan.ranks as f64 * card.peak_flops(plan.compute, options.tf32)),
            shares_prefixes: plan.sharing.in_training(),
            since_log: Sums::default(),
        }
    }

    /// Adds a step, and returns its own share of the peak.
    pub(super) fn add(&mut self, step: &StepResult, seconds: f64) -> Option<f64> {
        self.since_log.tokens += step.tokens_computed();
        self.since_log.flops += step.flops;
        self.since_log.seconds += seconds;
        self.peak.map(|peak| step.flops / (peak * seconds))
    }

    /// Adds the speeds of the steps since the last call to their log entry.
    pub(super) fn complete(&mut self, entry: report::Log) -> report::Log {
        let Sums { tokens, flops, seconds } = std::mem::take(&mut self.since_log);
        report::Log {
            tokens_computed_per_second: self.shares_prefixes.then(|| tokens as f64 / seconds),
            share_of_peak: self.peak.map(|peak| flops / (peak * seconds)),
            ..entry
        }
    }
}
