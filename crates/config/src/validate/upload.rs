//! The options of `--push_to_hub`. They are apart from `Options`, so that the token never reaches a rank or a log.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::flags::{self, key};
use crate::layering::RawFlags;
use crate::values::FlagValues;

/// This type is not `Debug`, since it holds the token.
pub struct UploadOptions {
    pub output_dir: PathBuf,
    pub repo_id: String,
    pub revision: Option<String>,
    pub is_private: bool,
    pub token: Option<String>,
}

impl UploadOptions {
    /// Returns `None` without `--push_to_hub`.
    pub fn new(values: &FlagValues, raw: &RawFlags, output_dir: &Path) -> Result<Option<Self>> {
        if !values.get(key::push_to_hub) {
            return Ok(None);
        }
        let is_set = |text: &String| !flags::is_unset(&text.as_str().into());
        let output_dir = std::path::absolute(output_dir)?;
        let repo_id = values
            .get(key::hub_model_id)
            .filter(is_set)
            .or_else(|| Some(output_dir.file_name()?.to_str()?.to_owned()))
            .context("--push_to_hub cannot name a repository after this --output_dir; give --hub_model_id")?;
        let repo_id = match values.get(key::push_to_hub_organization).filter(is_set) {
            Some(owner) if !repo_id.contains('/') => format!("{owner}/{repo_id}"),
            _ => repo_id,
        };
        Ok(Some(Self {
            output_dir,
            repo_id,
            revision: values.get(key::hub_revision).filter(is_set),
            is_private: values.get(key::hub_private_repo) == Some(true),
            token: raw.text(key::hub_token).map(str::to_owned).filter(is_set),
        }))
    }
}
