//! The order of communication in one micro-batch.
//!
//! ```text
//! forward(u):   start all-gather u + 1, wait for all-gather u, compute, release u
//! backward(u):  start all-gather u - 1, wait for all-gather u, compute, release u,
//!               start reduce-scatter u, wait for reduce-scatter u + 1,
//!               and in a step's last pass: start the replicas' all-reduce u + 1, wait for all-reduce u + 2
//! ```
//!
//! In training the last unit needs no forward call: it computes the loss and its gradient in one. A tied first unit
//! stays gathered throughout, and is reduced once, after both of its uses. A table may instead be reduced in pieces,
//! during the computation that writes its gradient.

use std::collections::BTreeMap;

use anyhow::Result;
use comm::Pending;
use kernels::{Gradient, Tensor};

use crate::layout::FlatParam;
use crate::sharded::ShardedParams;
use crate::tables::TableGradients;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Evaluation,
    Training {
        /// A step's first micro-batch replaces the gradients, and later ones accumulate.
        accumulate: bool,
        /// A step's last micro-batch also sums the gradients over the replicas.
        is_last: bool,
    },
}

impl Purpose {
    fn accumulates(self) -> bool {
        matches!(self, Self::Training { accumulate: true, .. })
    }
}

/// Flat views of what is all-gathered now, by parameter index. They must not be kept past the call.
#[derive(Clone, Copy)]
pub struct Gathered<'a> {
    pub weights: &'a [Option<Tensor>],
    /// A backward call must write each of its unit's gradients. Frozen parameters have none.
    pub gradients: &'a [Option<Gradient>],
    /// A trainable table that has no gradient above is written through this.
    pub tables: &'a TableGradients<'a>,
}

pub struct Pass<'a> {
    params: &'a ShardedParams,
    purpose: Purpose,
    weights: Vec<Option<Tensor>>,
    gradients: Vec<Option<Gradient>>,
    /// All-gathers in flight, by flat parameter index.
    all_gathers: BTreeMap<usize, Pending<'a, Tensor>>,
    /// Unsharded gradients that await their reduce-scatter, by flat parameter index.
    unsharded_gradients: BTreeMap<usize, Tensor>,
    tables: TableGradients<'a>,
    /// One unit's reduce-scatters in flight, each with the gradient shard that it completes.
    reduce_scatters: Vec<(Pending<'a, ()>, Tensor)>,
    /// The one all-reduce over the replicas in flight.
    all_reduce: Option<Pending<'a, ()>>,
}

impl ShardedParams {
    pub fn pass(&self, purpose: Purpose) -> Pass<'_> {
        Pass {
            params: self,
            purpose,
            weights: vec![None; self.layout.parameters],
            gradients: vec![None; self.layout.parameters],
            all_gathers: BTreeMap::new(),
            unsharded_gradients: BTreeMap::new(),
            tables: TableGradients::new(self, purpose.accumulates()),
            reduce_scatters: Vec::new(),
            all_reduce: None,
        }
    }
}

impl<'a> Pass<'a> {
    /// Units are visited in order, from 0.
    pub fn forward<T>(&mut self, unit: usize, compute: impl FnOnce(Gathered) -> Result<T>) -> Result<T> {
        let ShardedParams { layout, mesh, .. } = self.params;
        self.all_gather(&self.flats(unit, |_| true), &self.flats(unit + 1, |_| true))?;
        let result = compute(self.gathered())?;
        // The backward pass begins with the last two units, so to reshard those would gain nothing.
        let is_needed_soon = unit + 2 >= layout.units;
        let stays_for_backward =
            self.purpose != Purpose::Evaluation && (is_needed_soon || !mesh.reshard_after_forward);
        let stays = |flat: &FlatParam| {
            layout.is_shared_with_head(flat) || stays_for_backward && flat.is_read_in_backward()
        };
        self.release(&self.flats(unit, |flat| !stays(flat)));
        Ok(result)
    }

    /// Units are visited in reverse, from the last. The visit to the lowest that trains completes the pass.
    pub fn backward<T>(&mut self, unit: usize, compute: impl FnOnce(Gathered) -> Result<T>) -> Result<T> {
        let (params, layout) = (self.params, &self.params.layout);
        let is_final = layout.flats.iter().all(|flat| !flat.trainable || flat.unit >= unit);
        let prefetched =
            if is_final { Vec::new() } else { self.flats(unit - 1, FlatParam::is_read_in_backward) };
        self.all_gather(&self.flats(unit, FlatParam::is_read_in_backward), &prefetched)?;
        let own = self.flats(unit, |_| true);
        // Collectives are waited for in the order in which they start.
        if own.iter().any(|&index| params.is_reduced_in_pieces(&layout.flats[index])) {
            self.finish_reduce_scatters()?;
        }
        if unit + 1 == layout.units {
            self.allocate_gradients(&self.flats(0, |flat| layout.is_shared_with_head(flat)))?;
        }
        self.allocate_gradients(&own)?;
        let result = compute(self.gathered())?;
        self.release(&own);

        // This unit's reduce-scatter overlaps the next unit's computation, so only the previous one is waited for.
        let started = self.start_reduce_scatters(&own)?;
        self.finish_reduce_scatters()?;
        self.reduce_scatters = started;
        // With one shard there is nothing to wait for, and the all-reduce can start at once.
        if is_final || layout.shards == 1 {
            self.finish_reduce_scatters()?;
        }
        if is_final && let Some(last) = self.all_reduce.take() {
            last.wait()?;
        }
        Ok(result)
    }

    fn gathered(&self) -> Gathered<'_> {
        Gathered { weights: &self.weights, gradients: &self.gradients, tables: &self.tables }
    }

    /// Returns the indices of a unit's flat parameters that are `wanted`.
    fn flats(&self, unit: usize, wanted: impl Fn(&FlatParam) -> bool) -> Vec<usize> {
        let flats = &self.params.layout.flats;
        let own =
            flats.partition_point(|flat| flat.unit < unit)..flats.partition_point(|flat| flat.unit <= unit);
        own.filter(|&index| wanted(&flats[index])).collect()
    }

    /// Makes some flat parameters' weights `present`, and starts to gather others.
    fn all_gather(&mut self, present: &[usize], prefetched: &[usize]) -> Result<()> {
        let ShardedParams { layout, mesh, shards, .. } = self.params;
        for &index in present.iter().chain(prefetched) {
            let is_present = self.weights[layout.flats[index].slots[0].parameter].is_some();
            if !is_present && !self.all_gathers.contains_key(&index) {
                self.all_gathers.insert(index, shards[index].all_gather(&*mesh.shards)?);
            }
        }
        for &index in present {
            let Some(pending) = self.all_gathers.remove(&index) else { continue };
            let unsharded = pending.wait()?;
            let flat = &layout.flats[index];
            for slot in &flat.slots {
                self.weights[slot.parameter] = Some(flat.storage.view(&unsharded, slot.range.clone()));
            }
        }
        Ok(())
    }

    fn release(&mut self, flats: &[usize]) {
        for slot in flats.iter().flat_map(|&index| &self.params.layout.flats[index].slots) {
            self.weights[slot.parameter] = None;
            self.gradients[slot.parameter] = None;
        }
    }

    /// Returns where this rank's shard of a flat parameter's gradient ends up, if it is trainable.
    fn gradient_shard(&self, index: usize) -> Option<Gradient> {
        let accumulate = self.purpose.accumulates();
        Some(Gradient { tensor: self.params.shards[index].training.as_ref()?.gradient.clone(), accumulate })
    }

    fn allocate_gradients(&mut self, flats: &[usize]) -> Result<()> {
        let ShardedParams { layout, mesh, .. } = self.params;
        for &index in flats {
            let flat = &layout.flats[index];
            let Some(shard) = self.gradient_shard(index) else { continue };
            if self.gradients[flat.slots[0].parameter].is_some() || self.params.is_reduced_in_pieces(flat) {
                continue;
            }
            // A lone shard is the whole gradient, and is written in place.
            let unsharded = if layout.shards == 1 {
                shard
            } else {
                let tensor = mesh.shards.allocate_unsharded_grad(flat.shard_len * layout.shards)?;
                self.unsharded_gradients.insert(index, tensor.clone());
                Gradient { tensor, accumulate: false }
            };
            for slot in &flat.slots {
                let tensor = unsharded.tensor.col_range(slot.range.clone());
                self.gradients[slot.parameter] = Some(Gradient { tensor, ..unsharded });
            }
        }
        Ok(())
    }

    fn start_reduce_scatters(&mut self, flats: &[usize]) -> Result<Vec<(Pending<'a, ()>, Tensor)>> {
        let mut started = Vec::new();
        for &index in flats {
            let Some(shard) = self.gradient_shard(index) else { continue };
            let pending = match self.unsharded_gradients.remove(&index) {
                Some(unsharded) => self.params.mesh.shards.reduce_scatter(unsharded, shard.clone())?,
                None => Pending::ready(()),
            };
            started.push((pending, shard.tensor));
        }
        Ok(started)
    }

    /// In a step's last pass, each shard then goes on to the replicas. That too overlaps the next unit's computation.
    fn finish_reduce_scatters(&mut self) -> Result<()> {
        for (pending, shard) in std::mem::take(&mut self.reduce_scatters) {
            pending.wait()?;
            if matches!(self.purpose, Purpose::Training { is_last: true, .. }) {
                let started = self.params.mesh.replicas.all_reduce(&shard)?;
                self.all_reduce.replace(started).map_or(Ok(()), Pending::wait)?;
            }
        }
        Ok(())
    }
}
