//! The initial values of a new adapter.

use kernels::{fold_in, fold_in_name};

use crate::params::Parameter;
use crate::params::adapters::{EMBEDDING_B, LINEAR_A};

impl Parameter {
    /// Fills the elements from `first` on of a new adapter's matrix, as PEFT draws them: A is uniform in ±1/√in and B
    /// is zero, but on the embedding A is zero and B is standard normal. Each depends only on the seed, the name and
    /// its index, so every way of sharding starts the same.
    pub fn init_adapter(&self, seed: u64, first: usize, values: &mut [f32]) {
        let key = fold_in_name(seed, &self.name);
        let uniform = |bits: u64| (bits & 0xff_ffff) as f32 / (1 << 24) as f32;
        let random = (first as u64..).map(|element| fold_in(key, element));
        if self.name.ends_with(LINEAR_A) {
            let bound = (self.shape[1] as f32).sqrt().recip();
            for (value, bits) in values.iter_mut().zip(random) {
                *value = (2.0 * uniform(bits >> 40) - 1.0) * bound;
            }
        } else if self.name.ends_with(EMBEDDING_B) {
            // This is the Box-Muller transform.
            for (value, bits) in values.iter_mut().zip(random) {
                let radius = (-2.0 * (1.0 - uniform(bits >> 40)).ln()).sqrt();
                *value = radius * (std::f32::consts::TAU * uniform(bits)).cos();
            }
        } else {
            values.fill(0.0);
        }
    }
}
