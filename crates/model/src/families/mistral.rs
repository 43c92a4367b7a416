//! Mistral: Llama with no biases and a sliding window.

use anyhow::Result;

use super::llama::{self, Defaults};
use crate::ModelSpec;
use crate::families::config::Config;

const DEFAULTS: Defaults =
    Defaults { intermediate_size: 14336, max_positions: 131_072, kv_heads: Some(8), ..llama::DEFAULTS };

pub(super) fn describe(config: Config) -> Result<ModelSpec> {
    let mut model = llama::base(config, DEFAULTS)?;
    llama::set_windows(config, &mut model.attention, config.nullable_size("sliding_window", Some(4096))?, 0)?;
    Ok(model)
}
