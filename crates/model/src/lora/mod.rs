//! LoRA: the base is frozen, and chosen linear layers learn y = W x + scale · B A dropout(x).
//!
//! An adapter is described by PEFT's `adapter_config.json`, whether it comes from a file or from flags.

mod selection;
mod settings;
#[cfg(test)]
mod tests;

use kernels::mix;
pub(crate) use selection::{AdapterShape, Selection};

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

/// Where an adapter's config comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Every name in it must match a module.
    Flags,
    /// PEFT lets a list hold names that match nothing, and published adapters do.
    File,
}

impl crate::Parameter {
    /// The elements from `first` on of a new adapter's matrix, as PEFT draws them: A is uniform in ±1/√in and B is
    /// zero. Each depends only on the seed, the name and its place, so every way of sharding starts the same.
    pub fn draw(&self, seed: u64, first: usize, values: &mut [f32]) {
        if !self.name.ends_with(".lora_A.weight") {
            return values.fill(0.0);
        }
        let key = self.name.bytes().fold(seed, |key, byte| mix(key, byte.into()));
        let bound = (self.shape[1] as f32).sqrt().recip();
        for (value, element) in values.iter_mut().zip(first as u64..) {
            let below_two = (mix(key, element) >> 40) as f32 / (1 << 23) as f32;
            *value = (below_two - 1.0) * bound;
        }
    }
}
