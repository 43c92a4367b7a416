//! Where a model's weights come from: its stored tensors, an adapter's, and the identity of the base.

pub mod adapter;
pub(crate) mod experts;
pub mod identity;
pub mod initial;
pub mod norms;
pub mod pretrained;
pub mod quantization;
mod quantizer;
mod sharded;
pub(crate) mod stored_adapter;
pub mod stored_model;

use anyhow::{Context, Result};
use hub::{ModelFiles, Weights};
use model::ModelSpec;

/// The number of elements that are read at once.
const CHUNK: usize = 1 << 18;

/// Reads the model's `config.json`.
pub fn read_spec(files: &ModelFiles) -> Result<ModelSpec> {
    ModelSpec::from_config(files.config()).with_context(|| format!("in the config.json of {}", files.name()))
}

/// Whether two stored tensors have the same shape and values.
fn are_equal((a, a_name): (&Weights, &str), (b, b_name): (&Weights, &str)) -> Result<bool> {
    let Some(shape) = a.shape(a_name).filter(|&shape| b.shape(b_name) == Some(shape)) else {
        return Ok(false);
    };
    let elements: usize = shape.iter().product();
    for first in (0..elements).step_by(CHUNK) {
        let [mut of_a, mut of_b] = [0, 1].map(|_| vec![0.0; CHUNK.min(elements - first)]);
        a.read(a_name, first, &mut of_a)?;
        b.read(b_name, first, &mut of_b)?;
        if of_a.iter().zip(&of_b).any(|(a, b)| a.to_bits() != b.to_bits()) {
            return Ok(false);
        }
    }
    Ok(true)
}
