//! The mixers: what a sublayer applies between its norms.

pub(crate) mod attention;
pub(crate) mod mlp;
