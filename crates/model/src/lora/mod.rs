//! LoRA: the base is frozen, and chosen linear layers learn y = W x + scale · B A dropout(x).
//!
//! An adapter is described by PEFT's `adapter_config.json`, whether it comes from a file or from flags.

mod config;
mod selection;
#[cfg(test)]
mod tests;
mod tie;

use kernels::fold_in;
pub(crate) use selection::{AdapterShape, Selection};

/// What PEFT puts before the names of an adapter's tensors.
pub const PEFT_PREFIX: &str = "base_model.model.";
pub(crate) const EMBEDDING_A: &str = "lora_embedding_A";
pub(crate) const EMBEDDING_B: &str = "lora_embedding_B";
/// The head's module in every family.
const HEAD: &str = "lm_head";

/// The adapter of one weight. The first three fields are indices of parameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adapter {
    pub weight: usize,
    /// [rank, in]
    pub a: usize,
    /// [out, rank]
    pub b: usize,
    pub scale: f32,
    /// Whether the weight is stored [in, out].
    pub input_major: bool,
}

/// Rows that train in place of some of a frozen table's. The first two fields are indices of parameters.
///
/// The layers expect the table's own rows for these tokens to be zero: see [`Self::clear`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenRows {
    pub table: usize,
    /// [ids, width]
    pub rows: usize,
    pub ids: Vec<u32>,
}

impl TokenRows {
    /// Zeroes these tokens' rows in `values`, the elements from `first` on of a table that is `width` wide.
    pub fn clear(&self, width: usize, first: usize, values: &mut [f32]) {
        let len = values.len();
        let place = |row: usize| (row * width).saturating_sub(first).min(len);
        for &id in &self.ids {
            values[place(id as usize)..place(id as usize + 1)].fill(0.0);
        }
    }
}

/// Where an adapter's config comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoraSource {
    /// Every name in it must match a module.
    Flags,
    /// PEFT lets a list hold names that match nothing, and published adapters do.
    File,
}

impl crate::Parameter {
    /// The elements from `first` on of a new adapter's matrix, as PEFT draws them: A is uniform in ±1/√in and B is
    /// zero, but on the embedding A is zero and B is standard normal. Each depends only on the seed, the name and its
    /// place, so every way of sharding starts the same.
    pub fn draw(&self, seed: u64, first: usize, values: &mut [f32]) {
        let key = self.name.bytes().fold(seed, |key, byte| fold_in(key, byte.into()));
        let below_one = |bits: u64| (bits & 0xff_ffff) as f32 / (1 << 24) as f32;
        let random = (first as u64..).map(|element| fold_in(key, element));
        if self.name.ends_with(".lora_A.weight") {
            let bound = (self.shape[1] as f32).sqrt().recip();
            for (value, bits) in values.iter_mut().zip(random) {
                *value = (2.0 * below_one(bits >> 40) - 1.0) * bound;
            }
        } else if self.name.ends_with(EMBEDDING_B) {
            // The Box-Muller transform.
            for (value, bits) in values.iter_mut().zip(random) {
                let radius = (-2.0 * (1.0 - below_one(bits >> 40)).ln()).sqrt();
                *value = radius * (std::f32::consts::TAU * below_one(bits)).cos();
            }
        } else {
            values.fill(0.0);
        }
    }
}
