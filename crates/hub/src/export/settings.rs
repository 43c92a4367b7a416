//! How an export differs from its source, and the tokens and templates that follow from that.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::Value;

use super::ModelCard;
use super::configs::{Roles, generation_config};
use crate::repo::model_files::token_ids;
use crate::{Dtype, ModelFiles, SpecialToken, Tokenizer};

/// How the trained model differs from the one that it started as.
#[derive(Clone, Debug)]
pub struct ExportSettings {
    /// The type of the exported weights.
    pub dtype: Dtype,
    /// Further tokens that end generation, such as a chat template's end of turn.
    pub extra_eos_ids: Vec<u32>,
    /// The template that replaces the model's own.
    pub chat_template: Option<String>,
    /// Whether prompts were trained without the chat template. `None` keeps what the model says.
    pub raw_prompts: Option<bool>,
    /// The token that replaces the tokenizer's EOS. It must be in the vocabulary.
    pub eos_token: Option<String>,
    /// The token that replaces its pad token.
    pub pad_token: Option<String>,
    pub use_cache: bool,
    /// The rows of the embedding, if they are no longer as the config says.
    pub vocab_size: Option<usize>,
    /// The rows of the table of per-layer embeddings, if they have changed.
    pub per_layer_vocab_size: Option<usize>,
    /// Whether the head, which was tied to the embedding, has become a tensor of its own.
    pub unties_head: bool,
    /// `None` leaves out `README.md`, as a checkpoint does.
    pub card: Option<ModelCard>,
    /// PEFT's config, if this is an adapter. It is written in place of the model's config.
    pub adapter: Option<Value>,
}

impl ExportSettings {
    /// Changes only the type, and writes no card.
    pub fn new(dtype: Dtype) -> Self {
        Self {
            dtype,
            extra_eos_ids: Vec::new(),
            chat_template: None,
            raw_prompts: None,
            eos_token: None,
            pad_token: None,
            use_cache: false,
            vocab_size: None,
            per_layer_vocab_size: None,
            unties_head: false,
            card: None,
            adapter: None,
        }
    }

    /// Returns `tokenizer` with the special tokens and the chat templates that the export has.
    pub fn exported_tokenizer(&self, tokenizer: Tokenizer) -> Result<Tokenizer> {
        let (roles, templates) = (self.roles(&tokenizer)?, self.chat_templates(&tokenizer));
        Ok(tokenizer.with_roles_and_templates(roles, templates))
    }

    /// Returns the tokens that end generation in the export of the model in `files`.
    pub fn end_tokens(&self, files: &ModelFiles, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        Ok(token_ids(&generation_config(files, &self.roles(tokenizer)?, self)["eos_token_id"]))
    }

    /// Returns the special tokens as they were trained. EOS is the pad token if there is no other.
    pub(super) fn roles(&self, tokenizer: &Tokenizer) -> Result<Roles> {
        let mut roles = tokenizer.special_tokens().clone();
        for (role, text) in [("eos_token", &self.eos_token), ("pad_token", &self.pad_token)] {
            let Some(text) = text else { continue };
            let id =
                tokenizer.inner().token_to_id(text).with_context(|| format!("`{text}` is not one token"))?;
            roles.insert(role.to_owned(), SpecialToken { text: text.clone(), id });
        }
        if let Some(eos) = roles.get("eos_token").cloned() {
            roles.entry("pad_token".to_owned()).or_insert(eos);
        }
        Ok(roles)
    }

    pub(super) fn chat_templates(&self, tokenizer: &Tokenizer) -> BTreeMap<String, String> {
        let replaced = self.chat_template.clone().map(|template| [("default".to_owned(), template)].into());
        replaced.unwrap_or_else(|| tokenizer.chat_templates().clone())
    }
}
