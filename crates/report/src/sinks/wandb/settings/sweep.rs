//! The values that `wandb agent` chose for a run.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;

use super::WandbSettings;
use crate::sinks::wandb::python_json::Object;

/// Reads the parameters from the file that `WANDB_SWEEP_PARAM_PATH` names.
///
/// They only label the run, whose flags come from the command line, so an unreadable file is just a warning.
pub(crate) fn parameters(settings: &WandbSettings, warnings: &mut Vec<String>) -> Object {
    let Some(path) = settings.var("WANDB_SWEEP_PARAM_PATH") else { return Object::new() };
    read(path).unwrap_or_else(|error| {
        warnings.push(format!(
            "cannot read WANDB_SWEEP_PARAM_PATH={path}: {error:#}; W&B gets the flags' values in place of the \
             sweep's. Start shardtune in the agent's folder, or give the agent an absolute WANDB_DIR"
        ));
        Object::new()
    })
}

fn read(path: &str) -> Result<Object> {
    // Booleans are strict because PyYAML leaves the string `y` unquoted. An error's snippet could show a token.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let mut entries: Object = serde_saphyr::from_str_with_options(&fs::read_to_string(path)?, options)?;
    entries.retain(|name, _| name != "wandb_version" && !is_secret(name));
    let unwrap = |(name, entry): (String, Value)| {
        let value = entry.get("value").with_context(|| format!("{name:?} has no value"))?.clone();
        Ok((name, value))
    };
    entries.into_iter().map(unwrap).collect()
}

/// The parameters are recorded in the journal, which must hold no secret.
fn is_secret(name: &str) -> bool {
    let last_word = name.rsplit(['_', '-']).next().unwrap_or(name);
    !["eos_token", "pad_token"].contains(&name) && ["token", "key", "env", "commands"].contains(&last_word)
}
