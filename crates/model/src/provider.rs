//! How the model gets its weights and hands over its gradients. This is all that it sees of sharding.

use std::ops::Range;

use anyhow::Result;
use kernels::{Gradient, Tensor};

/// Makes a unit's weights available while `compute` runs. Under FSDP this is where they are all-gathered.
pub trait WeightProvider {
    /// Units are visited in order, from 0.
    fn forward<T>(&mut self, unit: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T>;

    /// Units are visited in reverse, from the head to the lowest that trains. `compute` writes all of the unit's
    /// gradients.
    fn backward<T>(&mut self, unit: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T>;
}

/// Flat views of parameters, by parameter index. Those of the unit that is running are present.
#[derive(Clone, Copy)]
pub struct UnitWeights<'a> {
    /// Each weight is in its [`Storage`](kernels::Storage) format.
    pub weights: &'a [Option<Tensor>],
    /// Only a backward pass has gradients, and only for trainable parameters.
    pub gradients: &'a [Option<Gradient>],
    /// A trainable table may have no gradient above, and is then written through this.
    pub tables: Option<&'a dyn ShardedTables>,
    /// The experts' stacked weights may be absent above, and then come through this.
    pub expert_groups: Option<&'a dyn ExpertGroups>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    /// The visit writes the group's gradients.
    Backward,
}

/// Takes some experts, and the unit's weights together with their parts of the stacked ones.
pub type VisitExperts<'a> = &'a mut dyn FnMut(Range<usize>, UnitWeights) -> Result<()>;

/// Gives a unit's experts a group at a time. Several ranks run the model, and must all make the same calls.
pub trait ExpertGroups {
    /// A unit's forward pass goes forward once. Its backward pass may do so too, and then goes backward once.
    fn for_each(&self, direction: Direction, visit: VisitExperts) -> Result<()>;
}

/// Writes the gradient of some of a table's rows. The tensor is flat.
pub type WriteRows<'a> = &'a mut dyn FnMut(Range<usize>, Gradient) -> Result<()>;

/// Takes a table's gradient some rows at a time. Several ranks run the model, and must all make the same calls.
pub trait ShardedTables {
    /// Whether each gradient crosses a network, so that few of them are worth more memory.
    fn is_over_network(&self) -> bool;

    /// Returns the largest `count` that any of them gives.
    fn largest(&self, count: usize) -> Result<usize>;

    /// Adds to the gradient of the parameter with this index. `write` is called for each of its rows once.
    fn add_gradient(&self, table: usize, write: WriteRows) -> Result<()>;
}

/// Whole parameters that stay on the device, by parameter index.
pub struct Resident {
    pub weights: Vec<Option<Tensor>>,
    /// This may be empty if there is no backward pass.
    pub gradients: Vec<Option<Gradient>>,
}

impl WeightProvider for Resident {
    fn forward<T>(&mut self, _: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
        compute(UnitWeights {
            weights: &self.weights,
            gradients: &self.gradients,
            tables: None,
            expert_groups: None,
        })
    }

    fn backward<T>(&mut self, unit: usize, compute: impl FnOnce(UnitWeights) -> Result<T>) -> Result<T> {
        self.forward(unit, compute)
    }
}
