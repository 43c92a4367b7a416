//! What convolutions and recurrences remember of the texts that are being generated. Unlike a KV cache, it does not grow.

use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dtype, Slots, StateSlots, Tensor};

use super::conv_inputs::{ConvInputs, ConvRows};
use super::kv_cache::Piece;
use super::memo::Memo;

/// One of its owner's parameters, by index, and a number that tells that owner's states apart.
type Key = (usize, usize);

/// A clone shares the states.
#[derive(Clone)]
pub(crate) struct MixerStates {
    texts: usize,
    tensors: Rc<Memo<Key, Tensor>>,
}

/// The states as one pass sees them. A piece at position 0 reads none.
pub(crate) struct PassStates {
    states: MixerStates,
    pieces: Vec<Piece>,
    /// A text's slot is its index.
    pub(crate) slots: StateSlots,
    /// The key is a convolution's width.
    history_tables: Memo<usize, HistoryTables>,
}

/// A convolution's history is each text's last `width - 1` inputs. These tables index that with the batch's rows below it.
pub(crate) struct HistoryTables {
    pub(crate) inputs: ConvInputs,
    /// The rows of the history after the pass, as a U32 vector.
    pub(crate) next_history: Tensor,
}

impl MixerStates {
    pub(crate) fn new(texts: usize) -> Self {
        Self { texts, tensors: Rc::new(Memo::new()) }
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
            history_tables: Memo::new(),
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
    ) -> Result<Rc<Tensor>> {
        let MixerStates { texts, tensors } = &self.states;
        tensors.get_or_make(key, || device.zeros(texts * rows, cols, dtype))
    }

    pub(crate) fn history_tables(&self, device: &dyn Backend, width: usize) -> Result<Rc<HistoryTables>> {
        self.history_tables
            .get_or_make(width, || HistoryTables::new(device, self.states.texts, &self.pieces, width))
    }
}

impl HistoryTables {
    fn new(device: &dyn Backend, texts: usize, pieces: &[Piece], width: usize) -> Result<Self> {
        let (kept, mut rows) = (width - 1, ConvRows::default());
        let mut next_history = Vec::from_iter(0..(texts * kept) as u32);
        let mut first = next_history.len();
        for Piece { text, positions } in pieces {
            let (history, own) = (text * kept..(text + 1) * kept, first..first + positions.len());
            rows.push(history.end - kept.min(positions.start)..history.end, own.clone());
            let latest = history.clone().chain(own.clone()).skip(own.len());
            next_history.splice(history, latest.map(|row| row as u32));
            first = own.end;
        }
        Ok(Self { inputs: rows.upload(device)?, next_history: device.indices(&next_history)? })
    }
}
