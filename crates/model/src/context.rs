//! What a layer works with: the device, the micro-batch, and the weights of its unit.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dropout, Dtype, Gradient, Tensor, fold_in};
use quant::Format;

use crate::batch::Batch;
use crate::params::ParamRef;

/// The device, the compute dtype and the tables that every micro-batch of a run uses.
pub struct Runtime {
    pub(crate) device: Rc<dyn Backend>,
    pub(crate) compute: Dtype,
    /// A table of cosines and sines for each of the spec's `ropes`.
    pub(crate) rope_tables: Vec<Tensor>,
    /// The format of each parameter that is held quantised.
    pub(crate) formats: Vec<Option<Format>>,
    pub(crate) has_dropout: bool,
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

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) runtime: &'a Runtime,
    pub(crate) batch: &'a Batch,
    pub(crate) unit: UnitWeights<'a>,
    /// The dropout keys of the rows that the layer is given, unless dropout is off.
    pub(crate) dropout_keys: Option<&'a Tensor>,
}

/// A place where dropout is applied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DropoutSite {
    rate: f32,
    pub(crate) key: u64,
}

impl DropoutSite {
    /// `module` is a full name, so it tells both the layer and the site. The masks depend on it.
    pub(crate) fn new(rate: f32, module: &str) -> Self {
        Self { rate, key: module.bytes().fold(0, |key, byte| fold_in(key, byte.into())) }
    }
}

impl Runtime {
    pub fn compute(&self) -> Dtype {
        self.compute
    }
}

impl<'a> Context<'a> {
    pub(crate) fn new(runtime: &'a Runtime, batch: &'a Batch, unit: UnitWeights<'a>) -> Self {
        Self { runtime, batch, unit, dropout_keys: batch.dropout_keys.as_ref() }
    }

    /// Returns the context of layers that are given only the targets' rows.
    pub(crate) fn on_target_rows(self) -> Self {
        Self { dropout_keys: self.batch.targets.dropout_keys.as_ref(), ..self }
    }

    pub(crate) fn device(self) -> &'a dyn Backend {
        &*self.runtime.device
    }

    pub(crate) fn compute(self) -> Dtype {
        self.runtime.compute
    }

    /// Returns the parameter as the vector that holds it.
    pub(crate) fn stored(self, param: ParamRef) -> &'a Tensor {
        self.unit.weights[param.index].as_ref().expect("a unit runs only while it is gathered")
    }

    /// Returns a parameter that is not quantised as a matrix of the compute dtype.
    pub(crate) fn weight(self, param: ParamRef) -> Result<Tensor> {
        Ok(self.device().cast(self.stored(param), self.compute())?.reshape(param.rows, param.cols))
    }

    /// Returns `None` if the parameter is frozen.
    pub(crate) fn gradient(self, param: ParamRef) -> Option<Gradient> {
        let flat = self.unit.gradients[param.index].as_ref()?;
        Some(Gradient { tensor: flat.tensor.reshape(param.rows, param.cols), ..*flat })
    }

    pub(crate) fn sharded_tables(self) -> &'a dyn ShardedTables {
        self.unit.tables.expect("a provider that withholds a table's gradient takes it in pieces")
    }

    /// Rounds a constant to the compute dtype.
    pub(crate) fn rounded(self, value: f32) -> f32 {
        if self.compute() == Dtype::Bf16 { half::bf16::from_f32(value).to_f32() } else { value }
    }

    /// Returns the gradient's tensor for an operation that can only add to it.
    pub(crate) fn zero_unless_accumulating(self, gradient: Gradient) -> Result<Tensor> {
        if !gradient.accumulate {
            self.device().zero(&gradient.tensor)?;
        }
        Ok(gradient.tensor)
    }

    /// Returns `None` in evaluation, if dropout is disabled, or at a rate of 0.
    pub(crate) fn dropout(self, site: DropoutSite) -> Option<Dropout<'a>> {
        let token_keys = self.dropout_keys.filter(|_| self.runtime.has_dropout && site.rate > 0.0)?;
        Some(Dropout { rate: site.rate, site: site.key, token_keys })
    }
}
