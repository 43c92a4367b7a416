//! One micro-batch, on the device.

use anyhow::Result;
use kernels::{Backend, RowGroups, Sequences, Tensor, fold_in};

use crate::kv_cache::KvCache;
use crate::mixer_states::MixerStates;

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
}

impl<'a> Sequence<'a> {
    /// Returns a whole document, with no dropout.
    pub fn new(tokens: &'a [u32], targets: Vec<(u32, u32)>) -> Self {
        Self { tokens, targets, dropout_key: None, document_len: tokens.len() }
    }
}

pub struct Batch {
    pub(crate) sequences: Sequences,
    pub(crate) tokens: RowIndices,
    /// The same tokens on the host, from which LoRA on the embedding derives its own indices.
    pub(crate) token_ids: Vec<u32>,
    padding_token: Option<u32>,
    /// The number of tokens in each sequence, and in its whole document.
    lengths: Vec<(usize, usize)>,
    /// Each token's position in its sequence.
    pub(crate) positions: Tensor,
    /// Each token's row in the tables of RoPE or of learned positions.
    pub(crate) position_rows: RowIndices,
    /// The rows of the tokens that have a target. Only these go through the head.
    pub(crate) target_rows: RowIndices,
    pub(crate) targets: Tensor,
    /// A dropout key for each token, U32 [tokens, 2], unless dropout is off.
    pub(crate) dropout_keys: Option<Tensor>,
    /// The dropout keys of the target rows alone.
    pub(crate) target_dropout_keys: Option<Tensor>,
    /// Only generation has these two.
    pub(crate) kv_cache: Option<KvCache>,
    pub(crate) mixer_states: Option<MixerStates>,
}

/// The rows that a gather reads, and the same grouped by row for the scatter of the backward pass.
pub(crate) struct RowIndices {
    pub(crate) rows: Tensor,
    pub(crate) groups: RowGroups,
}

impl RowIndices {
    /// The row `skip` gets no gradient.
    fn new(device: &dyn Backend, rows: &[u32], skip: Option<u32>) -> Result<Self> {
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
        let mut tokens = Vec::new();
        let mut positions = Vec::new();
        let mut position_rows = Vec::new();
        let mut target_rows = Vec::new();
        let mut targets = Vec::new();
        let mut keys = Vec::new();
        for sequence in sequences {
            let first_row = tokens.len() as u32;
            let len = sequence.tokens.len() as u32;
            tokens.extend(sequence.tokens);
            positions.extend(0..len);
            let first_position_row = first_position_row(sequence.document_len) as u32;
            position_rows.extend(first_position_row..first_position_row + len);
            target_rows.extend(sequence.targets.iter().map(|(position, _)| first_row + position));
            targets.extend(sequence.targets.iter().map(|(_, token)| token));
            if let Some(key) = sequence.dropout_key {
                keys.extend((0..len).map(|position| fold_in(key, position.into())));
            }
        }
        let target_keys: Vec<u64> =
            target_rows.iter().filter_map(|&row| keys.get(row as usize).copied()).collect();
        Ok(Self {
            sequences: Sequences::new(device, sequences.iter().map(|sequence| sequence.tokens.len()))?,
            dropout_keys: upload_keys(device, &keys)?,
            target_dropout_keys: upload_keys(device, &target_keys)?,
            tokens: RowIndices::new(device, &tokens, padding_token)?,
            positions: device.indices(&positions)?,
            position_rows: RowIndices::new(device, &position_rows, None)?,
            target_rows: RowIndices::new(device, &target_rows, None)?,
            targets: device.indices(&targets)?,
            token_ids: tokens,
            padding_token,
            lengths: sequences
                .iter()
                .map(|sequence| (sequence.tokens.len(), sequence.document_len))
                .collect(),
            kv_cache: None,
            mixer_states: None,
        })
    }

    /// Yields for each token the length of its document.
    pub(crate) fn document_lens(&self) -> impl Iterator<Item = usize> {
        self.lengths.iter().flat_map(|&(tokens, document_len)| std::iter::repeat_n(document_len, tokens))
    }

    /// Yields each token, or `None` where its embedding gets no gradient.
    pub(crate) fn tokens_with_gradient(&self) -> impl Iterator<Item = Option<u32>> {
        self.token_ids.iter().map(|&token| (Some(token) != self.padding_token).then_some(token))
    }
}

/// Each key becomes a row of its low and its high half.
fn upload_keys(device: &dyn Backend, keys: &[u64]) -> Result<Option<Tensor>> {
    if keys.is_empty() {
        return Ok(None);
    }
    let halves: Vec<u32> = keys.iter().flat_map(|&key| [key as u32, (key >> 32) as u32]).collect();
    Ok(Some(device.indices(&halves)?.reshape(keys.len(), 2)))
}
