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
//!
//! A unit's experts are no part of those all-gathers. Its computation asks for them, and their groups then go by as units
//! do, but from the first to the last in both directions. The next unit's first group follows the last.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::Result;
use kernels::{Gradient, Tensor};

use crate::in_flight::InFlight;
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
    pub(crate) fn accumulates(self) -> bool {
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
    /// If the unit's experts come in groups, they are not above but come through this.
    pub groups: Option<&'a dyn GatheredGroups>,
}

/// Takes some experts, and the unit's views together with their parts of the stacked parameters.
type VisitGroup<'a> = &'a mut dyn FnMut(Range<usize>, Gathered) -> Result<()>;

/// A unit's experts, a group at a time. All ranks must make the same calls.
pub trait GatheredGroups {
    /// A forward call does this once. A backward call may, to recompute, before it goes back.
    fn forward(&self, visit: VisitGroup) -> Result<()>;

    /// A backward call does this once. `visit` must write each of the group's gradients.
    fn backward(&self, visit: VisitGroup) -> Result<()>;
}

pub struct Pass<'a> {
    params: &'a ShardedParams,
    purpose: Purpose,
    in_flight: RefCell<InFlight<'a>>,
    tables: TableGradients<'a>,
}

/// A visit to one unit.
struct Visit<'a, 'p> {
    pass: &'a Pass<'p>,
    unit: usize,
    is_backward: bool,
    /// The unit that is visited after this one.
    next: Option<usize>,
}

impl ShardedParams {
    pub fn pass(&self, purpose: Purpose) -> Pass<'_> {
        Pass {
            params: self,
            purpose,
            in_flight: RefCell::new(InFlight::new(self, purpose)),
            tables: TableGradients::new(self, purpose.accumulates()),
        }
    }
}

impl Pass<'_> {
    /// Units are visited in order, from 0.
    pub fn forward<T>(&mut self, unit: usize, compute: impl FnOnce(Gathered) -> Result<T>) -> Result<T> {
        let layout = &self.params.layout;
        let visit = Visit { pass: self, unit, is_backward: false, next: Some(unit + 1) };
        visit.all_gather(|_| true)?;
        let result = visit.lend(None, compute)?;
        // The backward pass begins with the last two units, so to reshard those would gain nothing.
        let is_needed_soon = self.purpose != Purpose::Evaluation && unit + 2 >= layout.units;
        let stays_for_backward = is_needed_soon || self.stays_gathered();
        let stays = |flat: &FlatParam| {
            layout.is_shared_with_head(flat) || stays_for_backward && flat.is_read_in_backward()
        };
        self.in_flight.borrow_mut().release(&layout.flats_of(unit, None, |flat| !stays(flat)));
        Ok(result)
    }

    /// Units are visited in reverse, from the last. The visit to the lowest that trains completes the pass.
    pub fn backward<T>(&mut self, unit: usize, compute: impl FnOnce(Gathered) -> Result<T>) -> Result<T> {
        let (params, layout) = (self.params, &self.params.layout);
        let is_final = layout.flats.iter().all(|flat| !flat.trainable || flat.unit >= unit);
        let visit = Visit { pass: self, unit, is_backward: true, next: (!is_final).then(|| unit - 1) };
        visit.all_gather(FlatParam::is_read_in_backward)?;
        let own = layout.flats_of(unit, None, |_| true);
        let mut in_flight = self.in_flight.borrow_mut();
        // Reductions are waited for in the order in which they start.
        if own.iter().any(|&index| params.is_reduced_in_pieces(&layout.flats[index])) {
            in_flight.finish_reduce_scatters()?;
        }
        if unit + 1 == layout.units {
            in_flight
                .allocate_gradients(&layout.flats_of(0, None, |flat| layout.is_shared_with_head(flat)))?;
        }
        in_flight.allocate_gradients(&own)?;
        drop(in_flight);
        let result = visit.lend(None, compute)?;

        let mut in_flight = self.in_flight.borrow_mut();
        in_flight.release(&own);
        in_flight.reduce_scatter(&own)?;
        // With one shard there is nothing to wait for, and the all-reduce can start at once.
        if is_final || layout.shards == 1 {
            in_flight.finish_reduce_scatters()?;
        }
        if is_final {
            in_flight.finish_all_reduce()?;
        }
        Ok(result)
    }

    /// Whether the strategy keeps all weights from the forward pass to the backward pass.
    fn stays_gathered(&self) -> bool {
        self.purpose != Purpose::Evaluation && !self.params.mesh.reshard_after_forward
    }
}

impl Visit<'_, '_> {
    /// Gathers the unit's flat parameters that are `wanted`. It prefetches the first group of experts that will be asked
    /// for, and then the next unit.
    fn all_gather(&self, wanted: impl Fn(&FlatParam) -> bool) -> Result<()> {
        let layout = &self.pass.params.layout;
        let mut prefetched =
            self.first_group(if self.groups().is_empty() { self.next } else { Some(self.unit) });
        prefetched.extend(self.next.iter().flat_map(|&next| layout.flats_of(next, None, &wanted)));
        self.pass.in_flight.borrow_mut().all_gather(&layout.flats_of(self.unit, None, &wanted), &prefetched)
    }

    fn groups(&self) -> &[Range<usize>] {
        &self.pass.params.layout.expert_groups[self.unit]
    }

    fn first_group(&self, unit: Option<usize>) -> Vec<usize> {
        unit.map_or(Vec::new(), |unit| self.pass.params.layout.flats_of(unit, Some(0), |_| true))
    }

    /// Gathers a group and prefetches the next, which after the last is the first of the unit `then`. Returns the group's
    /// flat parameters.
    fn all_gather_group(&self, group: usize, then: Option<usize>) -> Result<Vec<usize>> {
        let flats = |group| self.pass.params.layout.flats_of(self.unit, Some(group), |_| true);
        let prefetched =
            if group + 1 < self.groups().len() { flats(group + 1) } else { self.first_group(then) };
        let own = flats(group);
        self.pass.in_flight.borrow_mut().all_gather(&own, &prefetched).map(|()| own)
    }

    fn lend<T>(&self, group: Option<usize>, compute: impl FnOnce(Gathered) -> Result<T>) -> Result<T> {
        let is_lent =
            |flat: &FlatParam| flat.group.is_none() || (flat.unit, flat.group) == (self.unit, group);
        let (weights, gradients) = self.pass.in_flight.borrow().views(is_lent);
        let groups = (group.is_none() && !self.groups().is_empty()).then_some(self as &dyn GatheredGroups);
        compute(Gathered { weights: &weights, gradients: &gradients, tables: &self.pass.tables, groups })
    }
}

impl GatheredGroups for Visit<'_, '_> {
    fn forward(&self, visit: VisitGroup) -> Result<()> {
        let then = if self.is_backward { Some(self.unit) } else { self.next };
        for (group, experts) in self.groups().iter().enumerate() {
            let own = self.all_gather_group(group, then)?;
            self.lend(Some(group), |gathered| visit(experts.clone(), gathered))?;
            if !self.pass.stays_gathered() {
                self.pass.in_flight.borrow_mut().release(&own);
            }
        }
        Ok(())
    }

    fn backward(&self, visit: VisitGroup) -> Result<()> {
        for (group, experts) in self.groups().iter().enumerate() {
            let own = self.all_gather_group(group, self.next)?;
            self.pass.in_flight.borrow_mut().allocate_gradients(&own)?;
            self.lend(Some(group), |gathered| visit(experts.clone(), gathered))?;
            let mut in_flight = self.pass.in_flight.borrow_mut();
            in_flight.release(&own);
            in_flight.reduce_scatter(&own)?;
        }
        Ok(())
    }
}
