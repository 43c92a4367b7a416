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
    let (loaded, donor) = options.chat_template_path.as_deref().map(borrow_template).transpose()?.unzip();
    let is_needed = |donor: &Tokenizer| {
        loaded.as_ref().is_some_and(|loaded| needs_new_token(&loaded.template, donor, tokenizer))
    };
    let donor = donor.flatten().filter(is_needed);
    if let Some(donor) = &donor {
        tokenizer.borrow_tokens(donor)?;
    }
    tokenizer.add_special_tokens(&options.additional_special_tokens)?;
    if donor.is_some() && tokenizer.id_count() > vocab_size {
        tokenizer.pad_to_multiple_of(VOCABULARY_MULTIPLE)?;
    }
    Ok(loaded)
}

/// Whether the donor's template, or its EOS, has a token that `ours` lacks.
fn needs_new_token(template: &str, donor: &Tokenizer, ours: &Tokenizer) -> bool {
    let added = donor.inner().get_added_tokens_decoder().into_values().map(|token| token.content);
    let used = added.filter(|token| template.contains(token) && !token.trim().is_empty());
    used.chain(donor.eos().map(|token| token.text.clone()))
        .any(|token| ours.inner().token_to_id(&token).is_none())
}
