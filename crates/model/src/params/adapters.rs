//! The parameters that LoRA adds: which are wanted, and where they lie once they are declared.

use std::collections::{BTreeMap, BTreeSet};

/// PEFT's names for the matrices of an adapter on a linear layer or on the experts.
pub(crate) const LINEAR_A: &str = "lora_A.weight";
pub(crate) const LINEAR_B: &str = "lora_B.weight";
/// The same for an adapter on the embedding.
pub(crate) const EMBEDDING_A: &str = "lora_embedding_A";
pub(crate) const EMBEDDING_B: &str = "lora_embedding_B";
/// The name of DoRA's vector in PEFT's files.
pub(crate) const MAGNITUDE: &str = "lora_magnitude_vector";

/// What LoRA does to each parameter of the base, by the parameter's name.
#[derive(Default)]
pub(crate) struct LoraPlan {
    pub(crate) adapters: BTreeMap<String, AdapterShape>,
    /// The parameters of `modules_to_save`, which train in full. All others of the base are frozen.
    pub(crate) trained: BTreeSet<String>,
    /// In these frozen tables, the rows of the listed tokens train.
    pub(crate) trainable_tokens: BTreeMap<String, Vec<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AdapterShape {
    pub(crate) rank: usize,
    pub(crate) scale: f32,
    pub(crate) dropout: f32,
    pub(crate) is_dora: bool,
}

/// The adapter of one weight. The first three fields are parameter indices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adapter {
    pub weight: usize,
    /// A is [rank, in], or for stacked experts [experts · rank, in].
    pub a: usize,
    /// B is [out, rank], or for stacked experts [out, rank · experts].
    pub b: usize,
    pub scale: f32,
    /// Whether the weight is stored [in, out].
    pub fan_in_fan_out: bool,
    pub dora: Option<Dora>,
}

/// The parameter indices of DoRA's two vectors, each with an element for each output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dora {
    /// These train. They start as the `base_norms`.
    pub magnitudes: usize,
    /// The norm of each output's frozen weights, which is worked out as they are loaded.
    pub base_norms: usize,
}

/// Rows that train in place of some of a frozen table's. The first two fields are parameter indices.
///
/// The layers expect the table's own rows for these tokens to be zero: see [`Self::clear`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrainableTokens {
    pub table: usize,
    /// The trainable rows are [ids, embedding_size].
    pub rows: usize,
    pub ids: Vec<u32>,
}

impl TrainableTokens {
    /// Zeroes these tokens' rows in `values`, the elements from `first` on of a table with `cols` columns.
    pub fn clear(&self, cols: usize, first: usize, values: &mut [f32]) {
        let len = values.len();
        let offset = |row: usize| (row * cols).saturating_sub(first).min(len);
        for &id in &self.ids {
            values[offset(id as usize)..offset(id as usize + 1)].fill(0.0);
        }
    }
}
