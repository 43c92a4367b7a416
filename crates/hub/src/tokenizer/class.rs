//! The defaults that transformers' tokenizer classes supply when a model's files omit them.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Map, Value};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;

use super::is_on;
use super::words::{self, QWEN2_WORDS, QWEN3_5_WORDS};
use crate::disk::{read_json, read_text};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TokenizerClass {
    Gemma,
    Gpt2,
    GptNeoX,
    Llama,
    Qwen2,
    Qwen3_5,
    Other,
}

impl TokenizerClass {
    pub(super) fn of(config: &Map<String, Value>, model: &Value) -> Self {
        let model_type = model["model_type"].as_str();
        // Qwen3.5's files name Qwen2's class, and transformers overrules them.
        if model_type == Some("qwen3_5") {
            return Self::Qwen3_5;
        }
        let named =
            config.get("tokenizer_class").and_then(Value::as_str).or(model["tokenizer_class"].as_str());
        match named.map(|name| name.trim_end_matches("Fast")).or(model_type) {
            Some("GemmaTokenizer" | "gemma" | "gemma2" | "gemma3" | "gemma3_text") => Self::Gemma,
            Some("GPT2Tokenizer" | "gpt2" | "opt") => Self::Gpt2,
            Some("GPTNeoXTokenizer" | "gpt_neox") => Self::GptNeoX,
            Some("LlamaTokenizer" | "llama" | "mistral") => Self::Llama,
            Some("Qwen2Tokenizer" | "qwen2" | "qwen2_5_vl" | "qwen3" | "qwen3_vl") => Self::Qwen2,
            Some("Qwen3_5Tokenizer" | "qwen3_5_text") => Self::Qwen3_5,
            _ => Self::Other,
        }
    }

    /// The token for each role that the files do not mention.
    pub(super) fn default_roles(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("mask_token", "<mask>"),
                ("pad_token", "<pad>"),
                ("unk_token", "<unk>"),
            ],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::GptNeoX => {
                &[("bos_token", END), ("eos_token", END), ("pad_token", "<|padding|>"), ("unk_token", END)]
            }
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 | Self::Qwen3_5 => &[("eos_token", END), ("pad_token", END), ("unk_token", END)],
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
        let words = match self {
            Self::Gpt2 | Self::GptNeoX => None,
            Self::Qwen2 => Some(QWEN2_WORDS),
            Self::Qwen3_5 => Some(QWEN3_5_WORDS),
            Self::Gemma | Self::Llama | Self::Other => bail!(
                "it has no tokenizer.json, and its `tokenizer_class` is not GPT-2's, GPT-NeoX's or Qwen's. To get \
                 that file, load its tokenizer in transformers and call save_pretrained"
            ),
        };
        let model = BPE::builder()
            .vocab_and_merges(read_json::<Vocab>(vocab)?, read_merges(merges)?)
            .build()
            .map_err(|error| anyhow!("merges.txt does not fit vocab.json: {error}"))?;
        let mut tokenizer = tokenizers::Tokenizer::new(model);
        tokenizer.with_decoder(Some(ByteLevel::default()));
        let bytes = ByteLevel::default().add_prefix_space(is_on(config, "add_prefix_space"));
        match words {
            Some(words) => {
                let steps = vec![words::split(words)?, bytes.use_regex(false).into()];
                tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)))
            }
            None => tokenizer.with_pre_tokenizer(Some(bytes)),
        };
        if self != Self::Gpt2 {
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
