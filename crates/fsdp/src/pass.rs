//! The order of communication in one micro-batch.
//!
//! ```text
//! forward(u):   wait for gather u, start gather u + 1, compute, release u
//! backward(u):  wait for gather u, start gather u - 1, compute, release u,
//!               start reduce u, wait for reduce u + 1
//! ```
//!
//! The last unit has no forward visit in training: it computes the loss and its gradient in one. A tied first
//! unit stays gathered throughout, and is reduced once, after both of its uses.

use std::collections::BTreeMap;

use anyhow::Result;
use comm::Pending;
use kernels::{Gradient, Tensor};

use crate::ShardedParams;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Evaluation,
    /// A step's first micro-batch replaces the gradients, and later ones accumulate.
    Training {
        accumulate: bool,
    },
}

/// Flat views, by parameter, of what is gathered now. They must not be kept past the visit.
#[derive(Clone, Copy)]
pub struct Gathered<'a> {
    pub weights: &'a [Option<Tensor>],
    /// A backward visit must write each of its unit's gradients. Frozen parameters have none.
    pub gradients: &'a [Option<Gradient>],
}

pub struct Pass<'a> {
    sharded: &'a ShardedParams,
    purpose: Purpose,
    weights: Vec<Option<Tensor>>,
    gradients: Vec<Option<Gradient>>,
    /// By flat.
    gathering: BTreeMap<usize, Pending<'a, Tensor>>,
    unreduced: BTreeMap<usize, Tensor>,
    reducing: Option<Pending<'a, ()>>,
}

impl ShardedParams {
    pub fn pass(&self, purpose: Purpose) -> Pass<'_> {
        Pass {
            sharded: self,
            purpose,
            weights: vec![None; self.layout.parameters],
            gradients: vec![None; self.layout.parameters],
            gathering: BTreeMap::new(),
            unreduced: BTreeMap::new(),
            reducing: None,
        }
    }
}

impl<'a> Pass<'a> {
    /// Units are visited in order, from 0.
    pub fn forward<T>(&mut self, unit: usize, compute: impl FnOnce(Gathered) -> Result<T>) -> Result<T> {
        let ShardedParams { layout, mesh, .. } = self.sharded;
        self.gather(unit, Some(unit + 1))?;
        let result = compute(Gathered { weights: &self.weights, gradients: &self.gradients })?;
        // The unit before the last is needed again so soon that it would be gathered at once.
        let needed_again =
            self.purpose != Purpose::Evaluation && (!mesh.reshard_after_forward || unit + 2 == layout.units);
        if !(needed_again || layout.tied && unit == 0) {
            self.release(unit);
        }
        Ok(result)
    }

    /// Units are visited in reverse, from the last. The visit to the lowest that trains completes the pass.
    pub fn backward<T>(&mut self, unit: usize, compute: impl FnOnce(Gathered) -> Result<T>) -> Result<T> {
        let layout = &self.sharded.layout;
        let is_final = layout.flats.iter().all(|flat| !flat.trainable || flat.unit >= unit);
        self.gather(unit, (!is_final).then(|| unit - 1))?;
        if layout.tied && unit + 1 == layout.units {
            self.open_gradients(0)?;
        }
        self.open_gradients(unit)?;
        let result = compute(Gathered { weights: &self.weights, gradients: &self.gradients })?;
        self.release(unit);
        let started = self.start_reduction(unit)?;
        let earlier = std::mem::replace(&mut self.reducing, started);
        earlier.into_iter().chain(self.reducing.take_if(|_| is_final)).try_for_each(Pending::wait)?;
        Ok(result)
    }

    fn flats(&self, unit: usize) -> std::ops::Range<usize> {
        let flats = &self.sharded.layout.flats;
        flats.partition_point(|flat| flat.unit < unit)..flats.partition_point(|flat| flat.unit <= unit)
    }

    fn gather(&mut self, unit: usize, next: Option<usize>) -> Result<()> {
        let ShardedParams { layout, mesh, shards, .. } = self.sharded;
        for index in self.flats(unit).chain(next.map_or(0..0, |next| self.flats(next))) {
            let present = self.weights[layout.flats[index].slots[0].parameter].is_some();
            if !present && !self.gathering.contains_key(&index) {
                self.gathering.insert(index, mesh.shards.all_gather(&shards[index].compute)?);
            }
        }
        for index in self.flats(unit) {
            let Some(whole) = self.gathering.remove(&index).map(Pending::wait).transpose()? else { continue };
            for slot in &layout.flats[index].slots {
                self.weights[slot.parameter] = Some(whole.col_range(slot.range.clone()));
            }
        }
        Ok(())
    }

    fn release(&mut self, unit: usize) {
        for slot in self.sharded.layout.flats[self.flats(unit)].iter().flat_map(|flat| &flat.slots) {
            (self.weights[slot.parameter], self.gradients[slot.parameter]) = (None, None);
        }
    }

    /// Where this rank's part of a flat's gradient ends up, if it is trainable.
    fn gradient_shard(&self, index: usize) -> Option<Gradient> {
        let accumulate = self.purpose == Purpose::Training { accumulate: true };
        Some(Gradient { tensor: self.sharded.shards[index].training.as_ref()?.gradient.clone(), accumulate })
    }

    fn open_gradients(&mut self, unit: usize) -> Result<()> {
        let ShardedParams { layout, mesh, .. } = self.sharded;
        for index in self.flats(unit) {
            let flat = &layout.flats[index];
            let unopened = self.gradients[flat.slots[0].parameter].is_none();
            let Some(mut whole) = self.gradient_shard(index).filter(|_| unopened) else { continue };
            // A lone shard is the whole, and takes its gradients in place.
            if layout.shards > 1 {
                let tensor = mesh.shards.allocate_unsharded_grad(flat.shard_len * layout.shards)?;
                self.unreduced.insert(index, tensor.clone());
                whole = Gradient { tensor, accumulate: false };
            }
            for slot in &flat.slots {
                let tensor = whole.tensor.col_range(slot.range.clone());
                self.gradients[slot.parameter] = Some(Gradient { tensor, ..whole });
            }
        }
        Ok(())
    }

    fn start_reduction(&mut self, unit: usize) -> Result<Option<Pending<'a, ()>>> {
        let opened =
            self.flats(unit).find_map(|index| self.unreduced.remove(&index).zip(self.gradient_shard(index)));
        opened.map(|(whole, shard)| self.sharded.mesh.shards.reduce_scatter(whole, shard)).transpose()
    }
}
