//! What a layer works with: the device, the micro-batch, and the parameters that are lent to it.

use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dropout, Dtype, Gradient, Tensor, fold_in};

use crate::params::ParamRef;
use crate::spec::Positions;
use crate::{Batch, ModelSpec};

/// What stays the same for a whole run.
pub struct Runtime {
    pub(crate) device: Rc<dyn Backend>,
    pub(crate) compute: Dtype,
    pub(crate) rope_table: Option<Tensor>,
}

impl Runtime {
    /// No sequence will have more than `longest` tokens.
    pub fn new(device: Rc<dyn Backend>, compute: Dtype, model: &ModelSpec, longest: usize) -> Result<Self> {
        let mut rope_table = None;
        if let Positions::Rope(rope) = &model.positions {
            let table = rope_table.insert(device.allocate(longest, model.heads.dim, Dtype::F32)?);
            device.write(&rope.table(longest), table)?;
        }
        Ok(Self { device, compute, rope_table })
    }
}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub runtime: &'a Runtime,
    pub batch: &'a Batch,
    /// Flat and of the compute type, by parameter. Those of the running unit must be present.
    pub weights: &'a [Option<Tensor>],
    /// Likewise in a backward pass, but for frozen parameters.
    pub gradients: &'a [Option<Gradient>],
}

/// A place where dropout is applied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DropoutSite {
    rate: f32,
    key: u64,
    /// Whether its rows are only the tokens that have a target.
    on_predictors: bool,
}

impl DropoutSite {
    /// `module` is a full name, so it tells both the layer and the site.
    pub(crate) fn new(rate: f32, module: &str) -> Self {
        Self {
            rate,
            key: module.bytes().fold(0, |key, byte| fold_in(key, byte.into())),
            on_predictors: false,
        }
    }

    pub(crate) fn on_predictors(self) -> Self {
        Self { on_predictors: true, ..self }
    }
}

impl<'a> Context<'a> {
    pub(crate) fn device(self) -> &'a dyn Backend {
        &*self.runtime.device
    }

    pub(crate) fn compute(self) -> Dtype {
        self.runtime.compute
    }

    pub(crate) fn weight(self, handle: ParamRef) -> Tensor {
        let flat = self.weights[handle.index].as_ref().expect("a unit runs only while its weights are lent");
        flat.reshape(handle.rows, handle.cols)
    }

    /// `None` if the parameter is frozen.
    pub(crate) fn gradient(self, handle: ParamRef) -> Option<Gradient> {
        let flat = self.gradients[handle.index].as_ref()?;
        Some(Gradient { tensor: flat.tensor.reshape(handle.rows, handle.cols), ..*flat })
    }

    /// The gradient's tensor, zeroed unless it accumulates.
    pub(crate) fn ready_to_add(self, gradient: Gradient) -> Result<Tensor> {
        if !gradient.accumulate {
            self.device().zero(&gradient.tensor)?;
        }
        Ok(gradient.tensor)
    }

    /// `None` in evaluation, or at a rate of 0.
    pub(crate) fn dropout(self, site: DropoutSite) -> Option<Dropout<'a>> {
        let keys = if site.on_predictors { &self.batch.predictor_keys } else { &self.batch.token_keys };
        let token_keys = keys.as_ref().filter(|_| site.rate > 0.0)?;
        Some(Dropout { rate: site.rate, site: site.key, token_keys })
    }
}
