//! The tokens that `--chat_template_path` and `--additional_special_tokens` add to the vocabulary.

use anyhow::Result;
use hub::Tokenizer;

use super::template_path::borrow_template;
use crate::options::DataOptions;

/// TRL rounds a vocabulary that a borrowed template has grown up to a multiple of this.
const VOCABULARY_MULTIPLE: usize = 64;

/// Adds the tokens that `--chat_template_path` and `--additional_special_tokens` bring, for a model whose embedding
/// has `vocab_size` rows. The new tokens take the next free ids, which may lie past those rows.
pub fn add_tokens(options: &DataOptions, tokenizer: &mut Tokenizer, vocab_size: usize) -> Result<()> {
    let borrowed = options.chat_template_path.as_deref().map(borrow_template).transpose()?;
    let donor = borrowed
        .and_then(|(template, donor)| donor.filter(|donor| needs_new_token(&template, donor, tokenizer)));
    if let Some(donor) = &donor {
        tokenizer.borrow_tokens(donor)?;
    }
    tokenizer.add_special_tokens(&options.additional_special_tokens)?;
    if donor.is_some() && tokenizer.id_count() > vocab_size {
        tokenizer.pad_to_multiple_of(VOCABULARY_MULTIPLE)?;
    }
    Ok(())
}

/// Whether the donor's template, or its EOS, has a token that `ours` lacks.
fn needs_new_token(template: &str, donor: &Tokenizer, ours: &Tokenizer) -> bool {
    let added = donor.inner().get_added_tokens_decoder().into_values().map(|token| token.content);
    let used = added.filter(|token| template.contains(token) && !token.trim().is_empty());
    used.chain(donor.eos().map(|token| token.text.clone()))
        .any(|token| ours.inner().token_to_id(&token).is_none())
}
