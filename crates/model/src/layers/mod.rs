//! The layers from which mixers, blocks and the decoder are built. None asks which family it serves.

pub(crate) mod conv;
mod dora_linear;
pub(crate) mod embedding;
pub(crate) mod head;
pub(crate) mod linear;
mod lora_embedding;
mod lora_linear;
mod magnitude;
pub(crate) mod norm;
pub(crate) mod per_layer_embedding;
mod table;
mod trainable_tokens;
pub(crate) mod weight;

use kernels::Tensor;

/// Where a result goes: `tensor = result + addend`. The two may be the same tensor.
#[derive(Clone, Copy)]
pub(crate) struct Destination<'a> {
    pub(crate) tensor: &'a Tensor,
    pub(crate) addend: Option<&'a Tensor>,
}

impl<'a> Destination<'a> {
    pub(crate) fn replacing(tensor: &'a Tensor) -> Self {
        Self { tensor, addend: None }
    }

    pub(crate) fn adding_to(tensor: &'a Tensor) -> Self {
        Self { tensor, addend: Some(tensor) }
    }
}
