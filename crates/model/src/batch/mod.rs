//! One micro-batch, on the device: its tokens and targets, and what its mixers need in order to see earlier tokens.
//!
//! In training those lie across the forks of a tree of prefixes. In generation they come from earlier passes, through
//! the KV cache and the mixers' states.

pub(crate) mod conv_inputs;
pub(crate) mod forks;
pub(crate) mod kv_cache;
mod memo;
pub(crate) mod mixer_states;
mod prefix_tree;
mod targets;

use std::ops::Range;

use anyhow::Result;
use kernels::{Backend, RowGroups, Sequences, Tensor, fold_in};

use forks::Forks;
use kv_cache::PassCache;
use mixer_states::PassStates;
use prefix_tree::{Node, PrefixTree, Segment};
use targets::Targets;

/// Tokens that attend to each other. Positions count from 0.
#[derive(Clone, Debug)]
pub struct Sequence<'a> {
    /// There is at least one token.
    pub tokens: &'a [u32],
    /// The positions that have a target, ascending and each once, each with the token that it should predict.
    pub targets: Vec<(u32, u32)>,
    /// With a token's position, this decides its dropout masks. `None`, in all sequences, turns dropout off.
    pub dropout_key: Option<u64>,
    /// The tokens of its whole document, by which LongRoPE chooses its frequencies. It may go on past `tokens`.
    pub document_len: usize,
    /// This many of its first tokens are also those of the sequence before it, and are computed once for both. The two
    /// then have no dropout, and the same [`first_position_row`](crate::ModelSpec::first_position_row).
    pub shared: usize,
}

impl<'a> Sequence<'a> {
    /// Returns a whole document, with no dropout.
    pub fn new(tokens: &'a [u32], targets: Vec<(u32, u32)>) -> Self {
        Self { tokens, targets, dropout_key: None, document_len: tokens.len(), shared: 0 }
    }
}

/// [`Decoder::batch`](crate::Decoder::batch) makes one from its sequences.
pub struct Batch {
    /// The segments of its [`PrefixTree`]. Without `forks`, each starts at position 0.
    pub(crate) sequences: Sequences,

    pub(crate) forks: Option<Forks>,
    /// If any token is shared, the number of documents that have each: fp32 [1, tokens].
    pub(crate) multiplicities: Option<Tensor>,
    pub(crate) tokens: RowIndices,
    /// The same tokens on the host, from which LoRA on the embedding derives its own indices.
    pub(crate) token_ids: Vec<u32>,
    padding_token: Option<u32>,
    /// For each token, the length of its document.
    pub(crate) document_lens: Vec<u32>,
    /// Each token's position in its document.
    pub(crate) positions: Tensor,
    /// Each token's row in the tables of RoPE or of learned positions.
    pub(crate) position_rows: RowIndices,
    pub(crate) targets: Targets,
    /// A dropout key for each token, U32 [tokens, 2], unless dropout is off.
    pub(crate) dropout_keys: Option<Tensor>,
    /// Only generation has these two.
    pub(crate) kv_cache: Option<PassCache>,
    pub(crate) mixer_states: Option<PassStates>,
}

/// The rows that a gather reads, and the same grouped by row for the scatter of the backward pass.
pub(crate) struct RowIndices {
    pub(crate) rows: Tensor,
    pub(crate) groups: RowGroups,
}

impl RowIndices {
    /// The row `skip` gets no gradient.
    pub(crate) fn new(device: &dyn Backend, rows: &[u32], skip: Option<u32>) -> Result<Self> {
        Ok(Self { rows: device.indices(rows)?, groups: RowGroups::new(device, rows, skip)? })
    }
}

impl Batch {
    /// The sequences have at least one target among them. The embedding of `padding_token` gets no gradient.
    /// `first_position_row` takes a document's length.
    pub(crate) fn new(
        device: &dyn Backend,
        sequences: &[Sequence],
        padding_token: Option<u32>,
        first_position_row: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let tree = PrefixTree::new(sequences);
        let of_rows = |value: &dyn Fn(&Sequence, usize) -> u32| {
            Vec::from_iter(tree.nodes.iter().map(|node| value(&sequences[node.document], node.position)))
        };
        let tokens = of_rows(&|sequence, position| sequence.tokens[position]);
        let positions = of_rows(&|_, position| position as u32);
        let position_rows =
            of_rows(&|sequence, position| (first_position_row(sequence.document_len) + position) as u32);
        let key = |node: &Node| Some(fold_in(sequences[node.document].dropout_key?, node.position as u64));
        let keys: Vec<u64> = tree.nodes.iter().filter_map(key).collect();
        let is_shared = tree.nodes.iter().any(|node| node.multiplicity > 1);
        assert!(!is_shared || keys.is_empty(), "under dropout, each document needs rows of its own");
        let multiplicities =
            || device.floats(&Vec::from_iter(tree.nodes.iter().map(|node| node.multiplicity as f32)));
        Ok(Self {
            sequences: Sequences::new(device, tree.segments.iter().map(|segment| segment.rows.len()))?,

            forks: tree.has_forks().then(|| Forks::new(device, &tree.segments)).transpose()?,
            multiplicities: is_shared.then(multiplicities).transpose()?,
            dropout_keys: upload_keys(device, &keys)?,
            tokens: RowIndices::new(device, &tokens, padding_token)?,
            positions: device.indices(&positions)?,
            position_rows: RowIndices::new(device, &position_rows, None)?,
            targets: Targets::new(device, &tree.targets, tokens.len(), &keys)?,
            token_ids: tokens,
            padding_token,
            document_lens: of_rows(&|sequence, _| sequence.document_len as u32),
            kv_cache: None,
            mixer_states: None,
        })
    }

    /// Returns the positions of each segment's tokens.
    pub(crate) fn segment_positions(&self) -> Vec<Range<usize>> {
        match &self.forks {
            Some(forks) => forks.segments.iter().map(Segment::positions).collect(),
            None => self.sequences.ranges().map(|rows| 0..rows.len()).collect(),
        }
    }

    /// Yields each token, or `None` where its embedding gets no gradient.
    pub(crate) fn tokens_with_gradient(&self) -> impl Iterator<Item = Option<u32>> {
        self.token_ids.iter().map(|&token| (Some(token) != self.padding_token).then_some(token))
    }
}

/// Each key becomes a row of its low and its high half.
pub(crate) fn upload_keys(device: &dyn Backend, keys: &[u64]) -> Result<Option<Tensor>> {
    if keys.is_empty() {
        return Ok(None);
    }
    let halves: Vec<u32> = keys.iter().flat_map(|&key| [key as u32, (key >> 32) as u32]).collect();
    Ok(Some(device.indices(&halves)?.reshape(keys.len(), 2)))
}
