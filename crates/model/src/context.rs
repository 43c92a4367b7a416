//! What a layer works with: the device, the micro-batch, and the weights of its unit.

use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dropout, Dtype, Gradient, Tensor, fold_in_name};
use quant::Format;

use crate::batch::Batch;
use crate::params::ParamRef;
use crate::provider::{ShardedTables, UnitWeights};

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
    key: u64,
}

impl DropoutSite {
    /// `module` is a full name, so it tells both the layer and the site. The masks depend on it.
    pub(crate) fn new(rate: f32, module: &str) -> Self {
        Self { rate, key: fold_in_name(0, module) }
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

    pub(crate) fn optional_weight(self, param: Option<ParamRef>) -> Result<Option<Tensor>> {
        param.map(|param| self.weight(param)).transpose()
    }

    /// Returns `None` if the parameter is frozen.
    pub(crate) fn gradient(self, param: ParamRef) -> Option<Gradient> {
        let flat = self.unit.gradients[param.index].as_ref()?;
        Some(Gradient { tensor: flat.tensor.reshape(param.rows, param.cols), ..*flat })
    }

    /// Returns the gradient of a parameter that LoRA adds. `is_written` says that this micro-batch has written it once
    /// already.
    pub(crate) fn adapter_gradient(self, param: ParamRef, is_written: bool) -> Gradient {
        let gradient = self.gradient(param).expect("an adapter always trains");
        Gradient { accumulate: gradient.accumulate || is_written, ..gradient }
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
