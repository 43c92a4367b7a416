//! The file names that `from_pretrained` and other loaders look for. A name does not show who wrote the file.

use std::path::Path;

pub(crate) const TEMPLATE_FOLDER: &str = "additional_chat_templates";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";

const CONFIGS: [&str; 8] = [
    ADAPTER_CONFIG,
    "chat_template.jinja",
    // No export has this file, but a processor would prefer it to the exported template.
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    TEMPLATE_FOLDER,
];

/// The settings with which a multimodal model's processor prepares images, videos and sound.
pub(crate) const PROCESSOR_FILES: [&str; 4] = [
    "audio_tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
];

/// Whether an export beside this file would replace it, or be loaded together with it.
pub fn is_model_file(name: &str) -> bool {
    CONFIGS.contains(&name) || is_weights_file(name)
}

/// Whether a saved model, its tokenizer or its processor may have a file of this name.
pub fn is_model_or_tokenizer_file(name: &str) -> bool {
    is_model_file(name) || is_tokenizer_companion(name) || PROCESSOR_FILES.contains(&name)
}

/// Whether this is a file of weights, a shard, or the shards' index.
pub fn is_weights_file(name: impl AsRef<Path>) -> bool {
    let pattern = name.as_ref().to_string_lossy().replace(|c: char| c.is_ascii_digit(), "0");
    let rest = ["model", "adapter_model", "pytorch_model"].iter().find_map(|stem| pattern.strip_prefix(stem));
    let ending = rest.map(|rest| rest.trim_start_matches("-00000-of-00000").trim_end_matches(".index.json"));
    matches!(ending, Some(".safetensors" | ".bin"))
}

/// `NAME` of `additional_chat_templates/NAME.jinja`.
pub(crate) fn template_name(file: &str) -> Option<&str> {
    file.strip_prefix(TEMPLATE_FOLDER)?.strip_prefix('/')?.strip_suffix(".jinja")
}

/// Whether an export may have this file beside `tokenizer.json`.
pub fn is_tokenizer_companion(name: &str) -> bool {
    is_copied(name) || [SPECIAL_TOKENS_MAP, ADDED_TOKENS].contains(&name)
}

/// Whether the file goes into an export as it is.
pub(crate) fn is_copied(name: &str) -> bool {
    const VOCABULARIES: [&str; 5] =
        ["tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "merges.txt"];
    VOCABULARIES.contains(&name)
        || name.ends_with(".tiktoken") && !name.contains('/')
        || is_mistral_file(name)
}

/// Mistral's own tokenizer files also define the special tokens and the chat format, and no other file can
/// override them.
pub(crate) fn is_mistral_file(name: &str) -> bool {
    let version = name.strip_prefix("tokenizer.model.v");
    name == "tekken.json" || version.is_some_and(|version| version.chars().all(char::is_alphanumeric))
}
