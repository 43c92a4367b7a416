//! The tokens that `--chat_template_path` and `--additional_special_tokens` add to the vocabulary.

use anyhow::Result;
use hub::Tokenizer;

use super::template_path::borrow_template;
use crate::options::{DataOptions, TemplateOverride};

/// TRL rounds a vocabulary that a borrowed template has grown up to a multiple of this.
const VOCABULARY_MULTIPLE: usize = 64;

/// Adds the tokens that `--chat_template_path` and `--additional_special_tokens` bring, for a model whose embedding
/// has `vocab_size` rows. The new tokens take the next free ids, which may lie past those rows.
///
/// Returns the value for [`DataOptions::template_override`], so that the other model's tokenizer is loaded only once.
pub fn add_tokens(
    options: &DataOptions,
    tokenizer: &mut Tokenizer,
    vocab_size: usize,
) -> Result<Option<TemplateOverride>> {
    let (loaded, template_tokenizer) =
        options.chat_template_path.as_deref().map(borrow_template).transpose()?.unzip();
    let is_needed = |template_tokenizer: &Tokenizer| {
        loaded.as_ref().is_some_and(|loaded| needs_new_token(&loaded.template, template_tokenizer, tokenizer))
    };
    let template_tokenizer = template_tokenizer.flatten().filter(is_needed);
    if let Some(template_tokenizer) = &template_tokenizer {
        tokenizer.borrow_tokens(template_tokenizer)?;
    }
    tokenizer.add_special_tokens(&options.additional_special_tokens)?;
    if template_tokenizer.is_some() && tokenizer.id_count() > vocab_size {
        tokenizer.pad_to_multiple_of(VOCABULARY_MULTIPLE)?;
    }
    Ok(loaded)
}

/// Whether the borrowed template, or its tokenizer's EOS, has a token that `ours` lacks.
fn needs_new_token(template: &str, template_tokenizer: &Tokenizer, ours: &Tokenizer) -> bool {
    let added =
        template_tokenizer.inner().get_added_tokens_decoder().into_values().map(|token| token.content);
    let used = added.filter(|token| template.contains(token) && !token.trim().is_empty());
    used.chain(template_tokenizer.eos().map(|token| token.text.clone()))
        .any(|token| ours.inner().token_to_id(&token).is_none())
}
