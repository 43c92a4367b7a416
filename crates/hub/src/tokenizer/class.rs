//! The defaults that transformers' tokenizer classes supply when a model's files omit them.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Map, Value};
use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

use super::is_on;
use crate::disk::{read_json, read_text};

const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TokenizerClass {
    Gpt2,
    Qwen2,
    Llama,
    Other,
}

impl TokenizerClass {
    pub(super) fn of(config: &Map<String, Value>, model: &Value) -> Self {
        let named =
            config.get("tokenizer_class").and_then(Value::as_str).or(model["tokenizer_class"].as_str());
        match named.map(|name| name.trim_end_matches("Fast")).or(model["model_type"].as_str()) {
            Some("GPT2Tokenizer" | "gpt2" | "opt") => Self::Gpt2,
            Some("Qwen2Tokenizer" | "qwen2" | "qwen3") => Self::Qwen2,
            Some("LlamaTokenizer" | "llama" | "mistral") => Self::Llama,
            _ => Self::Other,
        }
    }

    /// The token for each role that the files do not mention.
    pub(super) fn default_roles(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Qwen2 => &[("eos_token", END), ("pad_token", END), ("unk_token", END)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Other => &[],
        }
    }

    /// Builds the tokenizer from `vocab.json` and `merges.txt`.
    pub(super) fn byte_level_bpe(
        self,
        vocab: &Path,
        merges: &Path,
        config: &Map<String, Value>,
    ) -> Result<tokenizers::Tokenizer> {
        if !matches!(self, Self::Gpt2 | Self::Qwen2) {
            bail!(
                "it has no tokenizer.json, and its `tokenizer_class` is neither GPT2Tokenizer nor Qwen2Tokenizer"
            );
        }
        let model = BPE::builder()
            .vocab_and_merges(read_json::<Vocab>(vocab)?, read_merges(merges)?)
            .build()
            .map_err(|error| anyhow!("merges.txt does not fit vocab.json: {error}"))?;
        let mut tokenizer = tokenizers::Tokenizer::new(model);
        tokenizer.with_decoder(Some(ByteLevel::default()));
        let bytes = ByteLevel::default().add_prefix_space(is_on(config, "add_prefix_space"));
        if self == Self::Gpt2 {
            tokenizer.with_pre_tokenizer(Some(bytes));
        } else {
            let words = Split::new(SplitPattern::Regex(QWEN_WORDS.into()), Isolated, false);
            let steps = vec![words.map_err(anyhow::Error::from_boxed)?.into(), bytes.use_regex(false).into()];
            tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
            tokenizer.with_normalizer(Some(NFC)).map_err(anyhow::Error::from_boxed)?;
        }
        Ok(tokenizer)
    }
}

fn read_merges(path: &Path) -> Result<Vec<(String, String)>> {
    let text = read_text(path)?;
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with("#version"));
    lines
        .map(|(line, number)| {
            let pair = line.split_once(' ').map(|(left, right)| (left.to_owned(), right.to_owned()));
            pair.with_context(|| format!("line {number} of {} is not a pair of tokens", path.display()))
        })
        .collect()
}
