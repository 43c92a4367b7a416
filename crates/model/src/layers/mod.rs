//! The layers. None asks which family it serves.

mod adapter;
mod attention;
mod block;
mod embedding;
mod embedding_adapter;
mod head;
mod linear;
mod mlp;
mod norm;
mod token_rows;

pub(crate) use block::Block;
pub(crate) use embedding::Embedding;
pub(crate) use head::Head;
