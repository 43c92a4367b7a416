//! The special tokens, chat templates and loss masks that apply after the user's overrides.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use hub::Tokenizer;
use serde::Serialize;

use super::template_path::borrow_template;
use crate::chat::TemplateTime;
use crate::options::{DataOptions, RowKind, TemplateOverride};

/// Everything besides the example itself that decides its tokens and labels. It is part of the cache key.
#[derive(Serialize)]
pub(crate) struct TokenizeConfig {
    tokenizer: String,
    pub row_kind: RowKind,
    /// The special tokens, keyed by the names that templates use, such as `eos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub templates: BTreeMap<String, String>,
    pub replaces_template: bool,
    pub replaces_eos: bool,
    pub completion_only_loss: Option<bool>,
    pub assistant_only_loss: bool,
    pub allow_lost_content: bool,
    pub vocab_size: usize,
    /// The time for `strftime_now`, if a template calls it.
    pub time: Option<TemplateTime>,
}

impl TokenizeConfig {
    pub(crate) fn new(options: &DataOptions, tokenizer: &Tokenizer, vocab_size: usize) -> Result<Self> {
        let (mut templates, mut eos) = (tokenizer.chat_templates().clone(), None);
        if let Some(template) = &options.chat_template {
            templates = [("default".into(), template.clone())].into();
        } else if let Some(path) = &options.chat_template_path {
            let TemplateOverride { template, eos_token } = match &options.template_override {
                Some(loaded) => loaded.clone(),
                None => borrow_template(path)?.0,
            };
            eos = eos_token;
            templates = [("default".into(), template)].into();
        }
        eos = options.eos_token.clone().or(eos);
        let roles = tokenizer.special_tokens().iter();
        let mut special_tokens: BTreeMap<_, _> =
            roles.map(|(role, token)| (role.clone(), token.text.clone())).collect();
        for (role, token) in [("eos_token", &eos), ("pad_token", &options.pad_token)] {
            let Some(token) = token else { continue };
            ensure!(
                tokenizer.inner().token_to_id(token).is_some(),
                "--{role} {token:?} is not a token of the model's vocabulary; name one that is, or add it \
                 with --additional_special_tokens"
            );
            special_tokens.insert(role.into(), token.clone());
        }
        if let Some(eos) = special_tokens.get("eos_token").cloned() {
            special_tokens.entry("pad_token".into()).or_insert(eos);
        }
        let reads_clock = templates.values().any(|template| template.contains("strftime_now"));
        Ok(Self {
            tokenizer: tokenizer.fingerprint().to_owned(),
            row_kind: options.row_kind,
            special_tokens,
            templates,
            replaces_template: options.chat_template.is_some() || options.chat_template_path.is_some(),
            replaces_eos: eos.is_some(),
            completion_only_loss: options.completion_only_loss,
            assistant_only_loss: options.assistant_only_loss,
            allow_lost_content: options.allow_lost_content,
            vocab_size,
            time: reads_clock.then(|| TemplateTime::choose(options.template_time)).transpose()?,
        })
    }

    pub(crate) fn token(&self, role: &str) -> Option<&str> {
        self.special_tokens.get(role).map(String::as_str)
    }
}
