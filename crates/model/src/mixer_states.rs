//! What convolutions and recurrences remember of a text that is being generated. Unlike a KV cache, it does not grow.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dtype, Tensor};

/// One of its owner's parameters, by index, and a number that tells that owner's states apart.
type Key = (usize, usize);

/// A clone shares the states.
#[derive(Clone, Default)]
pub(crate) struct MixerStates(Rc<RefCell<BTreeMap<Key, Tensor>>>);

impl MixerStates {
    /// Returns a state for its owner to update in place. It starts as zeros.
    pub(crate) fn get(
        &self,
        device: &dyn Backend,
        key: Key,
        (rows, cols): (usize, usize),
        dtype: Dtype,
    ) -> Result<Tensor> {
        if let Some(state) = self.0.borrow().get(&key) {
            return Ok(state.clone());
        }
        let state = device.allocate(rows, cols, dtype)?;
        device.zero(&state)?;
        self.0.borrow_mut().insert(key, state.clone());
        Ok(state)
    }
}
