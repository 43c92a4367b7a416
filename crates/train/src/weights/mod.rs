//! Where a model's weights come from: its stored tensors, an adapter's, and the identity of the base.

pub mod adapter;
pub mod identity;
pub mod initial;
pub(crate) mod stored_adapter;

use anyhow::{Context, Result};
use hub::ModelFiles;
use model::ModelSpec;

/// Reads the model's `config.json`.
pub fn read_spec(files: &ModelFiles) -> Result<ModelSpec> {
    ModelSpec::from_config(files.config()).with_context(|| format!("in the config.json of {}", files.name()))
}
