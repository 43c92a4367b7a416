//! What flows from one block to the next. Its gradient is a [`Stream`] too.

use std::collections::BTreeMap;

use anyhow::Result;
use kernels::{Backend, Dtype, Tensor};

/// A clone shares the tensors, and is all that a block needs in order to be recomputed.
#[derive(Clone)]
pub(crate) struct Stream {
    /// The residual stream, fp32 [tokens, hidden_size].
    pub(crate) hidden: Tensor,
    /// In a gradient, `hidden` in the compute dtype, if the norm that wrote it has made that copy on the way.
    pub(crate) compute_copy: Option<Tensor>,
    pub(crate) side: SideValues,
}

/// Names a value that one sublayer makes and later ones read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SideKey {
    /// The keys of the attention in this layer, after their norm and RoPE.
    Keys(usize),
    /// The values of the attention in this layer.
    Values(usize),
    /// Every layer's per-layer embedding, side by side.
    PerLayerInputs,
    /// The input that two parallel sublayers share, while it goes from one to the other.
    ParallelInput,
    /// What the routers count, each in a row of its own. Its gradient is that of any token's probabilities.
    RouterStats,
}

/// In the forward pass, a writer calls [`insert`](Self::insert) and its readers call [`get`](Self::get). In the
/// backward pass, the readers call [`add_gradient`](Self::add_gradient) and the writer calls [`take`](Self::take).
#[derive(Clone, Default)]
pub(crate) struct SideValues(BTreeMap<SideKey, Tensor>);

impl Stream {
    pub(crate) fn new(hidden: Tensor) -> Self {
        Self { hidden, compute_copy: None, side: SideValues::default() }
    }
}

impl SideValues {
    /// Nothing may change `value` afterwards, since a recomputed block reads it again.
    pub(crate) fn insert(&mut self, key: SideKey, value: Tensor) {
        self.0.insert(key, value);
    }

    pub(crate) fn get(&self, key: SideKey) -> Tensor {
        self.find(key).expect("a spec puts the writer of a side value before its readers").clone()
    }

    pub(crate) fn find(&self, key: SideKey) -> Option<&Tensor> {
        self.0.get(&key)
    }

    /// The readers' gradients are summed in fp32.
    pub(crate) fn add_gradient(
        &mut self,
        device: &dyn Backend,
        key: SideKey,
        gradient: &Tensor,
    ) -> Result<()> {
        if let Some(sum) = self.find(key) {
            return device.add(gradient, sum);
        }
        let sum = device.allocate_like(gradient, Dtype::F32)?;
        device.copy(gradient, &sum)?;
        self.insert(key, sum);
        Ok(())
    }

    /// Returns the gradient of `value` for one of several readers, which each write columns of their own.
    pub(crate) fn shared_gradient(
        &mut self,
        device: &dyn Backend,
        key: SideKey,
        value: &Tensor,
    ) -> Result<Tensor> {
        if let Some(gradient) = self.0.get(&key) {
            return Ok(gradient.clone());
        }
        let gradient = device.allocate_like(value, value.dtype())?;
        self.insert(key, gradient.clone());
        Ok(gradient)
    }

    /// Returns the summed gradient, or `None` if nothing has read the value.
    pub(crate) fn take(&mut self, key: SideKey) -> Option<Tensor> {
        self.0.remove(&key)
    }
}
