//! What a pass holds unsharded, and the collectives that it has started. Indices are those of flat parameters.

use std::collections::BTreeMap;

use anyhow::Result;
use comm::Pending;
use kernels::{Gradient, Tensor};

use crate::layout::FlatParam;
use crate::pass::Purpose;
use crate::sharded::ShardedParams;

pub(crate) struct InFlight<'a> {
    params: &'a ShardedParams,
    purpose: Purpose,
    all_gathers: BTreeMap<usize, Pending<'a, Tensor>>,
    weights: BTreeMap<usize, Tensor>,
    /// These await their reduce-scatter.
    gradients: BTreeMap<usize, Gradient>,
    /// The reduce-scatters of one unit or group, each with the gradient shard that it completes.
    reduce_scatters: Vec<(Pending<'a, ()>, Tensor)>,
    /// The one all-reduce over the replicas.
    all_reduce: Option<Pending<'a, ()>>,
}

impl<'a> InFlight<'a> {
    pub(crate) fn new(params: &'a ShardedParams, purpose: Purpose) -> Self {
        Self {
            params,
            purpose,
            all_gathers: BTreeMap::new(),
            weights: BTreeMap::new(),
            gradients: BTreeMap::new(),
            reduce_scatters: Vec::new(),
            all_reduce: None,
        }
    }

    /// Makes some weights `present`, and starts to gather others.
    pub(crate) fn all_gather(&mut self, present: &[usize], prefetched: &[usize]) -> Result<()> {
        let ShardedParams { mesh, shards, .. } = self.params;
        for &index in present.iter().chain(prefetched) {
            if !self.weights.contains_key(&index) && !self.all_gathers.contains_key(&index) {
                self.all_gathers.insert(index, shards[index].all_gather(&*mesh.shards)?);
            }
        }
        for &index in present {
            let Some(pending) = self.all_gathers.remove(&index) else { continue };
            self.weights.insert(index, pending.wait()?);
        }
        Ok(())
    }

    pub(crate) fn release(&mut self, flats: &[usize]) {
        self.weights.retain(|index, _| !flats.contains(index));
    }

    /// Returns the weights and the gradients that are present and `wanted`, by parameter index.
    pub(crate) fn views(
        &self,
        wanted: impl Fn(&FlatParam) -> bool,
    ) -> (Vec<Option<Tensor>>, Vec<Option<Gradient>>) {
        let layout = &self.params.layout;
        let slots =
            |index: usize| if wanted(&layout.flats[index]) { &layout.flats[index].slots[..] } else { &[] };
        let (mut weights, mut gradients) = (vec![None; layout.parameters], vec![None; layout.parameters]);
        for (&index, unsharded) in &self.weights {
            for slot in slots(index) {
                weights[slot.parameter] =
                    Some(layout.flats[index].storage.view(unsharded, slot.range.clone()));
            }
        }
        for (&index, unsharded) in &self.gradients {
            for slot in slots(index) {
                let tensor = unsharded.tensor.col_range(slot.range.clone());
                gradients[slot.parameter] = Some(Gradient { tensor, ..*unsharded });
            }
        }
        (weights, gradients)
    }

    /// Returns where this rank's shard of a gradient ends up, if there is one.
    fn gradient_shard(&self, index: usize) -> Option<Gradient> {
        let accumulate = self.purpose.accumulates();
        Some(Gradient { tensor: self.params.shards[index].training.as_ref()?.gradient.clone(), accumulate })
    }

    pub(crate) fn allocate_gradients(&mut self, flats: &[usize]) -> Result<()> {
        let ShardedParams { layout, mesh, .. } = self.params;
        for &index in flats {
            let flat = &layout.flats[index];
            let Some(shard) = self.gradient_shard(index) else { continue };
            if self.gradients.contains_key(&index) || self.params.is_reduced_in_pieces(flat) {
                continue;
            }
            // A lone shard is the whole gradient, and is written in place.
            let unsharded = if layout.shards == 1 {
                shard
            } else {
                let tensor = mesh.shards.allocate_unsharded_grad(flat.shard_len * layout.shards)?;
                Gradient { tensor, accumulate: false }
            };
            self.gradients.insert(index, unsharded);
        }
        Ok(())
    }

    /// These reduce-scatters overlap the next computation, so only the ones before them are waited for.
    pub(crate) fn reduce_scatter(&mut self, flats: &[usize]) -> Result<()> {
        let ShardedParams { layout, mesh, .. } = self.params;
        let mut started = Vec::new();
        for &index in flats {
            let Some(shard) = self.gradient_shard(index) else { continue };
            let pending = match self.gradients.remove(&index).filter(|_| layout.shards > 1) {
                Some(unsharded) => mesh.shards.reduce_scatter(unsharded.tensor, shard.clone())?,
                None => Pending::ready(()),
            };
            started.push((pending, shard.tensor));
        }
        self.finish_reduce_scatters()?;
        self.reduce_scatters = started;
        Ok(())
    }

    /// In a step's last pass, each shard then goes on to the replicas. That too overlaps the next computation.
    pub(crate) fn finish_reduce_scatters(&mut self) -> Result<()> {
        for (pending, shard) in std::mem::take(&mut self.reduce_scatters) {
            pending.wait()?;
            if matches!(self.purpose, Purpose::Training { is_last: true, .. }) {
                let started = self.params.mesh.replicas.all_reduce(&shard)?;
                self.finish_all_reduce()?;
                self.all_reduce = Some(started);
            }
        }
        Ok(())
    }

    pub(crate) fn finish_all_reduce(&mut self) -> Result<()> {
        self.all_reduce.take().map_or(Ok(()), Pending::wait)
    }
}
