//! One micro-batch through the decoder under FSDP: where the `model` and `fsdp` crates meet.
//!
//! Training and evaluation run this on a real device, and the memory plan runs it on a dry one.

use std::rc::Rc;

use anyhow::Result;
use fsdp::{
    Gathered, GatheredGroups, Layout, Optimizer, ParamInfo, Pass, Purpose, ShardedParams, Table,
    TableGradients,
};
use kernels::{Backend, Tensor};
use model::{
    Activations, Batch, Decoder, Direction, ExpertGroups, Generation, Keep, Parameter, Recomputation,
    Runtime, ShardedTables, UnitWeights, VisitExperts, WeightProvider, WriteRows,
};

use super::microbatch::MicroBatch;
use crate::objective::{Loss, Objective, Sample, TargetStats};

pub(crate) struct ShardedModel<'a> {
    pub(crate) decoder: &'a Decoder,
    pub(crate) objective: &'a dyn Objective,
    pub(crate) device: Rc<dyn Backend>,
    pub(crate) runtime: Runtime,
    pub(crate) params: ShardedParams,
    pub(crate) recomputation: Recomputation,
}

/// A forward pass that has reached the head.
pub(crate) struct ForwardPass<'a> {
    model: &'a ShardedModel<'a>,
    weights: FsdpWeights<'a>,
    activations: Activations<'a>,
}

/// Lays the decoder's parameters out over `shards` ranks, with its experts in groups of up to `group_len` elements.
/// With no `optimizer`, all are frozen.
pub(crate) fn layout(
    decoder: &Decoder,
    optimizer: Option<&dyn Optimizer>,
    shards: usize,
    group_len: usize,
) -> Layout {
    let info = |(index, parameter): (usize, &Parameter)| {
        let is_head = index == decoder.head_parameter();
        let info = ParamInfo {
            unit: parameter.unit,
            len: parameter.elements(),
            trainable: parameter.trainable && optimizer.is_some(),
            decays: parameter.decays(),
            is_fused: parameter.is_fused,
            storage: parameter.storage,
            has_quantized_states: false,
            table: parameter.is_table().then(|| Table { cols: parameter.shape[1], is_head }),
            experts: parameter.experts(),
        };
        let quantizes = optimizer.is_some_and(|optimizer| optimizer.quantizes_states(&info));
        ParamInfo { has_quantized_states: info.trainable && quantizes, ..info }
    };
    let params: Vec<ParamInfo> = decoder.parameters.iter().enumerate().map(info).collect();
    Layout::new(&params, decoder.units(), shards, group_len)
}

impl ShardedModel<'_> {
    pub(crate) fn upload(&self, micro_batch: &MicroBatch) -> Result<Batch> {
        self.decoder.batch(&self.runtime, &micro_batch.sequences)
    }

    pub(crate) fn forward<'a>(&'a self, batch: &'a Batch, purpose: Purpose) -> Result<ForwardPass<'a>> {
        let keep = match purpose {
            Purpose::Evaluation => Keep::Nothing,
            Purpose::Training { .. } => Keep::ForBackward(self.recomputation),
        };
        let mut weights = FsdpWeights(self.params.pass(purpose));
        let activations = self.decoder.forward(&mut weights, &self.runtime, batch, keep)?;
        Ok(ForwardPass { model: self, weights, activations })
    }

    /// Runs the blocks only to see what their routers choose. Returns what [`ForwardPass::router_stats`] does.
    pub(crate) fn route(&self, batch: &Batch) -> Result<Option<Tensor>> {
        let mut forward = self.forward(batch, Purpose::Evaluation)?;
        self.decoder.skip_head(&mut forward.weights)?;
        Ok(forward.router_stats())
    }

    /// Runs one pass of `generation`. All ranks call this, whether or not their own texts have ended.
    pub(crate) fn decode(&self, generation: &mut Generation) -> Result<()> {
        generation.step(&mut FsdpWeights(self.params.pass(Purpose::Evaluation)))
    }

    /// Waits for the device, and splits the head's statistics by sample.
    pub(crate) fn read_stats(&self, samples: &[Sample], stats: &Tensor) -> Result<Vec<Vec<TargetStats>>> {
        let mut stats = TargetStats::parse(&self.device.read(stats)?).into_iter();
        Ok(samples.iter().map(|sample| stats.by_ref().take(sample.targets()).collect()).collect())
    }
}

impl ForwardPass<'_> {
    /// Returns what the routers have counted, still on the device, if the model has any.
    pub(crate) fn router_stats(&self) -> Option<Tensor> {
        self.activations.router_stats.clone()
    }

    /// Has the backward pass add an auxiliary loss, given its gradient for any token's probabilities of the experts.
    pub(crate) fn with_aux_loss(mut self, gradient: Option<Tensor>) -> Self {
        self.activations.d_router_probabilities = gradient;
        self
    }

    /// Returns the head's statistics for each target, still on the device.
    pub(crate) fn score(&mut self) -> Result<Tensor> {
        self.model.decoder.score(&mut self.weights, &self.activations)
    }

    /// Leaves the gradient of `loss_scale` times the samples' summed loss, and returns what [`Self::score`] does.
    pub(crate) fn backward(
        mut self,
        micro_batch: &MicroBatch,
        loss: &dyn Loss,
        loss_scale: f32,
    ) -> Result<Tensor> {
        let (decoder, samples) = (self.model.decoder, &micro_batch.samples);
        let scored = loss.needs_log_probs().then(|| self.score()).transpose()?;
        let stats = match &scored {
            Some(scored) => self.model.read_stats(samples, scored)?,
            None => vec![Vec::new(); samples.len()],
        };
        let mut target_weights = Vec::new();
        for (sample, stats) in samples.iter().zip(&stats) {
            target_weights
                .extend(loss.target_weights(sample, stats).iter().map(|weight| weight * loss_scale));
        }
        // Targets that belong to no sample, such as an idle rank's, have zero weight.
        target_weights.resize(micro_batch.targets(), 0.0);
        let on_the_way = decoder.backward(&mut self.weights, self.activations, &target_weights)?;
        // The backward pass may sum a row's logits in another order, and only `score` rounds as the reference did.
        Ok(scored.unwrap_or(on_the_way))
    }
}

/// Gives the decoder the weights that an FSDP pass all-gathers.
struct FsdpWeights<'a>(Pass<'a>);

impl WeightProvider for FsdpWeights<'_> {
    fn forward<T>(&mut self, unit: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
        self.0.forward(unit, |gathered| lend(gathered, compute))
    }

    fn backward<T>(&mut self, unit: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
        self.0.backward(unit, |gathered| lend(gathered, compute))
    }
}

fn lend<T>(gathered: Gathered, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
    let Gathered { weights, gradients, tables, groups } = gathered;
    let groups = groups.map(FsdpGroups);
    let expert_groups = groups.as_ref().map(|groups| groups as &dyn ExpertGroups);
    compute(UnitWeights { weights, gradients, tables: Some(&FsdpTables(tables)), expert_groups })
}

struct FsdpGroups<'a>(&'a dyn GatheredGroups);

impl ExpertGroups for FsdpGroups<'_> {
    fn for_each(&self, direction: Direction, visit: VisitExperts) -> Result<()> {
        let mut visit = |experts, gathered: Gathered| lend(gathered, |weights| visit(experts, weights));
        match direction {
            Direction::Forward => self.0.forward(&mut visit),
            Direction::Backward => self.0.backward(&mut visit),
        }
    }
}

struct FsdpTables<'a>(&'a TableGradients<'a>);

impl ShardedTables for FsdpTables<'_> {
    fn is_over_network(&self) -> bool {
        self.0.is_over_network()
    }

    fn largest(&self, count: usize) -> Result<usize> {
        self.0.largest(count)
    }

    fn add_gradient(&self, table: usize, write: WriteRows) -> Result<()> {
        self.0.add(table, write)
    }
}
