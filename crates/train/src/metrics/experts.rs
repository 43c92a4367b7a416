//! What is logged of a mixture of experts.

use anyhow::Result;
use comm::Collectives;
use model::{ExpertLoad, ModelSpec};

use crate::objective::{Metric, Objective};

const METRICS: &[Metric] =
    &[Metric::named("aux_loss"), Metric::named("expert_max_load"), Metric::named("expert_idle_share")];

/// Returns all metrics that a run averages: the objective's, and then those of any experts.
pub(crate) fn all_metrics(objective: &dyn Objective, spec: &ModelSpec) -> Vec<&'static Metric> {
    let of_experts = if spec.experts_and_top_k().is_some() { METRICS } else { &[] };
    objective.metrics().iter().chain(of_experts).collect()
}

/// The experts' load over all ranks.
#[derive(Default)]
pub(crate) struct Balance {
    /// What the auxiliary loss adds to the loss.
    pub(crate) loss: f64,
    pub(crate) metrics: Vec<(&'static Metric, f64)>,
}

impl Balance {
    /// All ranks call this, each with its own load, unless the model has no experts.
    pub(crate) fn of(world: &dyn Collectives, spec: &ModelSpec, own: Option<ExpertLoad>) -> Result<Self> {
        let Some(mut load) = own else { return Ok(Self::default()) };
        load.sums = world.all_reduce_f64(&load.sums)?;
        let values = [load.aux_loss(), load.max_load(), load.idle_share()];
        Ok(Self {
            loss: spec.router_aux_loss_coef * values[0],
            metrics: METRICS.iter().zip(values).collect(),
        })
    }
}
