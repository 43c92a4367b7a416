//! One micro-batch, on the device.

use anyhow::Result;
use kernels::{RowGroups, Sequences, Tensor, fold_in};

use crate::Runtime;
use crate::kv_cache::KvCache;

/// Tokens that attend to each other. Positions count from 0.
#[derive(Clone, Debug)]
pub struct Sequence<'a> {
    /// Not empty.
    pub tokens: &'a [u32],
    /// Positions, ascending, each with the token that it should predict.
    pub targets: Vec<(u32, u32)>,
    /// With a token's position, this decides its dropout masks. `None`, in all sequences, turns dropout off.
    pub dropout_key: Option<u64>,
}

pub struct Batch {
    pub(crate) sequences: Sequences,
    pub(crate) tokens: Lookup,
    /// The same tokens on the host, for the lookups that adapters of the embedding derive from them.
    pub(crate) token_ids: Vec<u32>,
    padding_token: Option<u32>,
    pub(crate) positions: Lookup,
    /// The tokens that have a target. Only these go through the head.
    pub(crate) predictors: Lookup,
    pub(crate) targets: Tensor,
    pub(crate) token_keys: Option<Tensor>,
    pub(crate) predictor_keys: Option<Tensor>,
    /// While text is generated.
    pub(crate) cache: Option<KvCache>,
}

/// Row numbers, and their inverse for the backward pass.
pub(crate) struct Lookup {
    pub(crate) rows: Tensor,
    pub(crate) groups: RowGroups,
}

impl Batch {
    /// The sequences have at least one target among them. Lookups of `padding_token` get no gradient.
    pub(crate) fn new(runtime: &Runtime, sequences: &[Sequence], padding_token: Option<u32>) -> Result<Self> {
        let device = &*runtime.device;
        let (mut tokens, mut positions, mut predictors, mut targets, mut keys) =
            (vec![], vec![], vec![], vec![], vec![]);
        for sequence in sequences {
            let (first, len) = (tokens.len() as u32, sequence.tokens.len() as u32);
            tokens.extend(sequence.tokens);
            positions.extend(0..len);
            predictors.extend(sequence.targets.iter().map(|(position, _)| first + position));
            targets.extend(sequence.targets.iter().map(|(_, token)| token));
            if let Some(key) = sequence.dropout_key {
                let halves = |key: u64| [key as u32, (key >> 32) as u32];
                keys.extend((0..len).map(|position| halves(fold_in(key, position.into()))));
            }
        }
        let lookup = |rows: &[u32], skip| {
            anyhow::Ok(Lookup { rows: device.indices(rows)?, groups: RowGroups::new(device, rows, skip)? })
        };
        let upload = |keys: &[[u32; 2]]| {
            (!keys.is_empty())
                .then(|| anyhow::Ok(device.indices(keys.as_flattened())?.reshape(keys.len(), 2)))
                .transpose()
        };
        let predictor_keys: Vec<_> =
            predictors.iter().filter_map(|&row| keys.get(row as usize).copied()).collect();
        Ok(Self {
            sequences: Sequences::new(device, sequences.iter().map(|sequence| sequence.tokens.len()))?,
            token_keys: upload(&keys)?,
            predictor_keys: upload(&predictor_keys)?,
            tokens: lookup(&tokens, padding_token)?,
            positions: lookup(&positions, None)?,
            predictors: lookup(&predictors, None)?,
            targets: device.indices(&targets)?,
            token_ids: tokens,
            padding_token,
            cache: None,
        })
    }

    /// Each token, or `None` where its lookup gets no gradient.
    pub(crate) fn tokens_with_gradient(&self) -> impl Iterator<Item = Option<u32>> {
        self.token_ids.iter().map(|&token| Some(token).filter(|&token| Some(token) != self.padding_token))
    }
}
