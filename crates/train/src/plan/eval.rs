//! The plan for a model that is only evaluated. It holds no gradients, no master weights and no optimizer states.

use anyhow::Result;
use config::Options;
use cuda::ExpectedSequences;
use data::Prepared;
use fsdp::Layout;
use kernels::Dtype;
use model::Decoder;

use super::fit::{Fit, Workload};
use super::sharing::{self, Surveys};
use super::{batches_in_order, configure, eval_rows};
use crate::distributed::capacity::Capacity;
use crate::objective::{self, Objective};
use crate::weights::quantization::StoredQuantization;

pub(crate) struct EvalPlan {
    pub(crate) decoder: Decoder,
    pub(crate) objective: Box<dyn Objective>,
    pub(crate) layout: Layout,
    pub(crate) compute: Dtype,
    pub(crate) expected_sequences: ExpectedSequences,
    pub(crate) fit: Fit,
    /// The engine gets the rows in these batches.
    pub(crate) batches: Vec<Vec<u32>>,
    /// If documents share prefixes, the most tokens that a micro-batch then computes.
    pub(crate) shared_budget: Option<usize>,
}

impl EvalPlan {
    /// Only a loss that is defined over a step's rows reads `rows_per_step`. Fails if the model does not fit.
    pub(crate) fn new(
        options: &Options,
        (mut decoder, stored): (Decoder, &StoredQuantization),
        (data, rows_per_step): (&Prepared, usize),
        (ranks, local_ranks): (usize, usize),
        capacity: Capacity,
    ) -> Result<Self> {
        let objective = objective::choose(&options.loss.objective);
        configure(&mut decoder, options, &*objective, capacity)?;
        decoder.disable_dropout();
        let rows = eval_rows(&*objective, rows_per_step, ranks);
        let batches = (&data.statistics, rows);
        let workload =
            Workload::new(options, (&decoder, stored), &*objective, batches, (ranks, local_ranks), capacity);
        let surveys = options.share_prefixes.then(|| Surveys::of_eval_job(data, rows)).transpose()?;
        let (workload, fit, sharing) = sharing::fit(workload, surveys.unwrap_or_default())?;
        Ok(Self {
            layout: workload.layout(),
            compute: workload.compute,
            expected_sequences: workload.expected_sequences(fit.choices),
            fit,
            batches: batches_in_order(data.statistics.rows, rows),
            shared_budget: sharing.train_budget,
            decoder,
            objective,
        })
    }
}
