//! The layers. None asks which family it serves.

pub(crate) mod block;
mod embedding;
mod head;
pub(crate) mod linear;
mod lora_embedding;
mod lora_linear;
pub(crate) mod norm;
mod trainable_tokens;

pub(crate) use block::Block;
pub(crate) use embedding::Embedding;
pub(crate) use head::Head;
