//! The expressions that split text into words, and the two cases in which transformers corrects the one in
//! `tokenizer.json`.

use anyhow::Result;
use serde_json::{Map, Value};
use tokenizers::PreTokenizerWrapper;
use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

use super::{TokenizerClass, is_on};

pub(super) const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Unlike Qwen2's, this keeps combining marks, such as Hindi's and Thai's vowels, inside their words.
pub(super) const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) fn split(words: &str) -> Result<PreTokenizerWrapper> {
    let split = Split::new(SplitPattern::Regex(words.into()), Isolated, false);
    Ok(split.map_err(anyhow::Error::from_boxed)?.into())
}

/// Replaces an expression that the model was not trained with.
pub(super) fn correct(
    tokenizer: &mut tokenizers::Tokenizer,
    class: TokenizerClass,
    config: &Map<String, Value>,
    model: &Value,
) -> Result<()> {
    let Some(PreTokenizerWrapper::Sequence(steps)) = tokenizer.get_pre_tokenizer() else { return Ok(()) };
    let [PreTokenizerWrapper::Split(first), rest @ ..] = steps.as_ref() else { return Ok(()) };
    // A Qwen3.5 tokenizer that went through Qwen2's class was saved with that class's expression.
    let words =
        if class == TokenizerClass::Qwen3_5 && first.pattern == SplitPattern::Regex(QWEN2_WORDS.into()) {
            QWEN3_5_WORDS
        } else if is_on(config, "fix_mistral_regex") && is_mistral(model) {
            TEKKEN_WORDS
        } else {
            return Ok(());
        };
    let steps = [&[split(words)?], rest].concat();
    tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
    Ok(())
}

/// Many tokenizers of other families were saved with `fix_mistral_regex`, which transformers ignores for them.
fn is_mistral(model: &Value) -> bool {
    matches!(model["model_type"].as_str(), Some("mistral" | "mistral3"))
}
