//! The KV cache of the texts that are being generated, and attention over it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use kernels::{
    Attention, AttentionParams, Backend, Dtype, KeyRanges, Qkv, RowGroups, ScatterAddRows, Tensor,
};

/// Rows are zeroed this many at a time.
const BLOCK_ROWS: usize = 64;

/// The tokens of one text that go through one pass. They are a sequence of its batch.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) text: usize,
    pub(crate) positions: Range<usize>,
}

pub(crate) struct KvCache {
    /// The keys and the values of each layer that makes them, [rows, kv_heads · head_dim]. A token is added to a row of
    /// zeros.
    layers: Rc<BTreeMap<usize, [Tensor; 2]>>,
    /// Each text's first row, and then the number of rows.
    starts: Vec<usize>,
    /// The number of each text's rows that have been zeroed. A CPU backs no page of the others with memory.
    zeroed: Vec<usize>,
}

/// The cache as one pass sees it.
pub(crate) struct PassCache {
    layers: Rc<BTreeMap<usize, [Tensor; 2]>>,
    /// The batch's tokens, by their rows in the cache.
    new_rows: RowGroups,
    /// The rows that each piece sees, by the layer's sliding window.
    keys: BTreeMap<Option<usize>, KeyRanges>,
}

impl KvCache {
    /// `kv_sizes` yields each layer with the size of one token's keys there, and `capacities` has each text's most tokens.
    pub(crate) fn new(
        device: &dyn Backend,
        dtype: Dtype,
        kv_sizes: impl Iterator<Item = (usize, usize)>,
        capacities: &[usize],
    ) -> Result<Self> {
        let mut starts = vec![0];
        for capacity in capacities {
            starts.push(starts[starts.len() - 1] + capacity);
        }
        let mut layers = BTreeMap::new();
        for (layer, kv_size) in kv_sizes {
            let allocate = || device.allocate(starts[capacities.len()], kv_size, dtype);
            layers.insert(layer, [allocate()?, allocate()?]);
        }
        Ok(Self { layers: Rc::new(layers), starts, zeroed: vec![0; capacities.len()] })
    }

    pub(crate) fn capacity(&self, text: usize) -> usize {
        self.starts[text + 1] - self.starts[text]
    }

    /// Forgets a text, so that it can run again from its start.
    pub(crate) fn clear(&mut self, text: usize) {
        self.zeroed[text] = 0;
    }

    /// Zeroes whole blocks of a text's rows, until there is room for `len` tokens.
    fn grow(&mut self, device: &dyn Backend, text: usize, len: usize) -> Result<()> {
        if len <= self.zeroed[text] {
            return Ok(());
        }
        let end = len.next_multiple_of(BLOCK_ROWS).min(self.capacity(text));
        let rows = self.starts[text] + self.zeroed[text]..self.starts[text] + end;
        self.zeroed[text] = end;
        self.layers.values().flatten().try_for_each(|tensor| device.zero(&tensor.row_range(rows.clone())))
    }

    /// The pieces are in the order of their texts. `windows` yields each layer's sliding window.
    pub(crate) fn for_pass(
        &mut self,
        device: &dyn Backend,
        pieces: &[Piece],
        windows: impl Iterator<Item = Option<usize>>,
    ) -> Result<PassCache> {
        pieces.iter().try_for_each(|piece| self.grow(device, piece.text, piece.positions.end))?;
        let rows = |text: usize, positions: Range<usize>| {
            self.starts[text] + positions.start..self.starts[text] + positions.end
        };
        let new_rows = pieces.iter().flat_map(|piece| rows(piece.text, piece.positions.clone()));
        let new_rows = RowGroups::new(device, &Vec::from_iter(new_rows.map(|row| row as u32)), None)?;
        let mut keys = BTreeMap::new();
        for window in BTreeSet::from_iter(windows) {
            let visible = |Piece { text, positions }: &Piece| {
                let first = window.map_or(0, |window| (positions.start + 1).saturating_sub(window));
                rows(*text, first..positions.end)
            };
            keys.insert(window, KeyRanges::new(device, pieces.iter().map(visible).collect())?);
        }
        Ok(PassCache { layers: self.layers.clone(), new_rows, keys })
    }
}

impl PassCache {
    /// Adds the batch's keys and values to the cache of the layer that made them.
    pub(crate) fn store(&self, device: &dyn Backend, layer: usize, Qkv { k, v, .. }: &Qkv) -> Result<()> {
        let mut pairs = [k, v].into_iter().zip(&self.layers[&layer]);
        pairs.try_for_each(|(x, table)| device.run(ScatterAddRows { x, groups: &self.new_rows, table }))
    }

    /// Attends to a layer's cache, in place of the operation's own keys and values.
    pub(crate) fn attend(&self, device: &dyn Backend, layer: usize, attention: Attention) -> Result<()> {
        let [k, v] = self.layers[&layer].clone();
        let params = AttentionParams { keys: Some(&self.keys[&attention.params.window]), ..attention.params };
        device.run(Attention { params, qkv: &Qkv { q: attention.qkv.q.clone(), k, v }, ..attention })
    }
}
