//! What convolutions and recurrences remember of the texts that are being generated. Unlike a KV cache, it does not grow.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dtype, Slots, StateSlots, Tensor};

use crate::conv_inputs::{ConvInputs, ConvRows};
use crate::kv_cache::Piece;

/// One of its owner's parameters, by index, and a number that tells that owner's states apart.
type Key = (usize, usize);

/// A clone shares the states.
#[derive(Clone)]
pub(crate) struct MixerStates {
    texts: usize,
    tensors: Rc<RefCell<BTreeMap<Key, Tensor>>>,
}

/// The states as one pass sees them. A piece at position 0 reads none.
pub(crate) struct PassStates {
    states: MixerStates,
    pieces: Vec<Piece>,
    /// A text's slot is its index.
    pub(crate) slots: StateSlots,
    /// The key is a convolution's width.
    history_tables: RefCell<BTreeMap<usize, Rc<HistoryTables>>>,
}

/// A convolution's history is each text's last `width - 1` inputs. These tables index that with the batch's rows below it.
pub(crate) struct HistoryTables {
    pub(crate) inputs: ConvInputs,
    /// The rows of the history after the pass, as a U32 vector.
    pub(crate) next_history: Tensor,
}

impl MixerStates {
    pub(crate) fn new(texts: usize) -> Self {
        Self { texts, tensors: Rc::default() }
    }

    pub(crate) fn for_pass(&self, device: &dyn Backend, pieces: &[Piece]) -> Result<PassStates> {
        let slots = |piece: &Piece| Slots {
            initial: (piece.positions.start > 0).then_some(piece.text),
            last: Some(piece.text),
        };
        Ok(PassStates {
            states: self.clone(),
            pieces: pieces.to_vec(),
            slots: StateSlots::independent(device, pieces.iter().map(slots).collect())?,
            history_tables: RefCell::default(),
        })
    }
}

impl PassStates {
    /// Returns a state of this shape for each text, one below another, for their owner to update in place. They start as
    /// zeros.
    pub(crate) fn get(
        &self,
        device: &dyn Backend,
        key: Key,
        (rows, cols): (usize, usize),
        dtype: Dtype,
    ) -> Result<Tensor> {
        let MixerStates { texts, tensors } = &self.states;
        if let Some(states) = tensors.borrow().get(&key) {
            return Ok(states.clone());
        }
        let states = device.allocate(texts * rows, cols, dtype)?;
        device.zero(&states)?;
        tensors.borrow_mut().insert(key, states.clone());
        Ok(states)
    }

    pub(crate) fn history_tables(&self, device: &dyn Backend, width: usize) -> Result<Rc<HistoryTables>> {
        if let Some(tables) = self.history_tables.borrow().get(&width) {
            return Ok(tables.clone());
        }
        let (kept, mut rows) = (width - 1, ConvRows::default());
        let mut next_history = Vec::from_iter(0..(self.states.texts * kept) as u32);
        let mut first = next_history.len();
        for Piece { text, positions } in &self.pieces {
            let (history, own) = (text * kept..(text + 1) * kept, first..first + positions.len());
            rows.push(history.end - kept.min(positions.start)..history.end, own.clone());
            let latest = history.clone().chain(own.clone()).skip(own.len());
            next_history.splice(history, latest.map(|row| row as u32));
            first = own.end;
        }
        let tables =
            HistoryTables { inputs: rows.upload(device)?, next_history: device.indices(&next_history)? };
        Ok(self.history_tables.borrow_mut().entry(width).or_insert(Rc::new(tables)).clone())
    }
}
