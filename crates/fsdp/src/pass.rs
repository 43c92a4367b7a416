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
//! stays gathered throughout, and is reduced once, after both of its uses.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use comm::Pending;
use kernels::{Gradient, Tensor};

use crate::layout::FirstUnit;
use crate::sharded::ShardedParams;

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

/// Flat views of what is all-gathered now, by parameter index. They must not be kept past the call.
#[derive(Clone, Copy)]
pub struct Gathered<'a> {
    pub weights: &'a [Option<Tensor>],
    /// A backward call must write each of its unit's gradients. Frozen parameters have none.
    pub gradients: &'a [Option<Gradient>],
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
    /// The one reduce-scatter in flight, with the gradient shard that it completes.
    reduce_scatter: Option<(Pending<'a, ()>, Tensor)>,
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
            reduce_scatter: None,
            all_reduce: None,
        }
    }
}

impl<'a> Pass<'a> {
    /// Units are visited in order, from 0.
    pub fn forward<T>(&mut self, unit: usize, compute: impl FnOnce(Gathered) -> Result<T>) -> Result<T> {
        let ShardedParams { layout, mesh, .. } = self.params;
        self.all_gather(Some(unit), Some(unit + 1))?;
        let result = compute(Gathered { weights: &self.weights, gradients: &self.gradients })?;
        // The backward pass begins with the last two units, so to reshard those would gain nothing.
        let is_needed_soon = unit + 2 >= layout.units;
        let stays_for_backward = self.purpose != Purpose::Evaluation
            && self.is_read_in_backward(unit)
            && (is_needed_soon || !mesh.reshard_after_forward);
        let stays_for_head = layout.first_unit == FirstUnit::Tied && unit == 0;
        if !stays_for_backward && !stays_for_head {
            self.release(unit);
        }
        Ok(result)
    }

    /// Units are visited in reverse, from the last. The visit to the lowest that trains completes the pass.
    pub fn backward<T>(&mut self, unit: usize, compute: impl FnOnce(Gathered) -> Result<T>) -> Result<T> {
        let layout = &self.params.layout;
        let is_final = layout.flats.iter().all(|flat| !flat.trainable || flat.unit >= unit);
        let [present, prefetch] = [Some(unit), (!is_final).then(|| unit - 1)]
            .map(|unit| unit.filter(|&unit| self.is_read_in_backward(unit)));
        self.all_gather(present, prefetch)?;
        if layout.first_unit == FirstUnit::Tied && unit + 1 == layout.units {
            self.allocate_gradients(0)?;
        }
        self.allocate_gradients(unit)?;
        let result = compute(Gathered { weights: &self.weights, gradients: &self.gradients })?;
        self.release(unit);

        // This unit's reduce-scatter overlaps the next unit's computation, so only the previous one is waited for.
        let started = self.start_reduce_scatter(unit)?;
        self.finish_reduce_scatter()?;
        self.reduce_scatter = started;
        // With one shard there is nothing to wait for, and the all-reduce can start at once.
        if is_final || layout.shards == 1 {
            self.finish_reduce_scatter()?;
        }
        if is_final && let Some(last) = self.all_reduce.take() {
            last.wait()?;
        }
        Ok(result)
    }

    fn is_read_in_backward(&self, unit: usize) -> bool {
        unit > 0 || self.params.layout.first_unit != FirstUnit::Lookup
    }

    /// Returns the indices of a unit's flat parameters.
    fn flats(&self, unit: usize) -> Range<usize> {
        let flats = &self.params.layout.flats;
        flats.partition_point(|flat| flat.unit < unit)..flats.partition_point(|flat| flat.unit <= unit)
    }

    /// Makes the weights of `unit` present, and starts to gather those of `prefetch`.
    fn all_gather(&mut self, unit: Option<usize>, prefetch: Option<usize>) -> Result<()> {
        let ShardedParams { layout, mesh, shards, .. } = self.params;
        let [present, prefetched] = [unit, prefetch].map(|unit| unit.map_or(0..0, |unit| self.flats(unit)));
        for index in present.clone().chain(prefetched) {
            let is_present = self.weights[layout.flats[index].slots[0].parameter].is_some();
            if !is_present && !self.all_gathers.contains_key(&index) {
                self.all_gathers.insert(index, shards[index].all_gather(&*mesh.shards)?);
            }
        }
        for index in present {
            let Some(pending) = self.all_gathers.remove(&index) else { continue };
            let unsharded = pending.wait()?;
            let flat = &layout.flats[index];
            for slot in &flat.slots {
                self.weights[slot.parameter] = Some(flat.storage.view(&unsharded, slot.range.clone()));
            }
        }
        Ok(())
    }

    fn release(&mut self, unit: usize) {
        for slot in self.params.layout.flats[self.flats(unit)].iter().flat_map(|flat| &flat.slots) {
            self.weights[slot.parameter] = None;
            self.gradients[slot.parameter] = None;
        }
    }

    /// Returns where this rank's shard of a flat parameter's gradient ends up, if it is trainable.
    fn gradient_shard(&self, index: usize) -> Option<Gradient> {
        let accumulate = matches!(self.purpose, Purpose::Training { accumulate: true, .. });
        Some(Gradient { tensor: self.params.shards[index].training.as_ref()?.gradient.clone(), accumulate })
    }

    fn allocate_gradients(&mut self, unit: usize) -> Result<()> {
        let ShardedParams { layout, mesh, .. } = self.params;
        for index in self.flats(unit) {
            let flat = &layout.flats[index];
            let Some(shard) = self.gradient_shard(index) else { continue };
            if self.gradients[flat.slots[0].parameter].is_some() {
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

    /// A unit has at most one trainable flat parameter.
    fn start_reduce_scatter(&mut self, unit: usize) -> Result<Option<(Pending<'a, ()>, Tensor)>> {
        let trainable = self.flats(unit).find_map(|index| Some((index, self.gradient_shard(index)?)));
        let Some((index, shard)) = trainable else { return Ok(None) };
        let pending = match self.unsharded_gradients.remove(&index) {
            Some(unsharded) => self.params.mesh.shards.reduce_scatter(unsharded, shard.clone())?,
            None => Pending::ready(()),
        };
        Ok(Some((pending, shard.tensor)))
    }

    /// In a step's last pass, the shard then goes on to the replicas. That too overlaps the next unit's computation.
    fn finish_reduce_scatter(&mut self) -> Result<()> {
        let Some((pending, shard)) = self.reduce_scatter.take() else { return Ok(()) };
        pending.wait()?;
        if !matches!(self.purpose, Purpose::Training { is_last: true, .. }) {
            return Ok(());
        }
        let started = self.params.mesh.replicas.all_reduce(&shard)?;
        self.all_reduce.replace(started).map_or(Ok(()), Pending::wait)
    }
}
