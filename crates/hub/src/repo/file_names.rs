//! The names that `from_pretrained` gives a meaning to. They say nothing of who wrote a file.

use std::path::Path;

use crate::ModelCard;
use crate::is_tokenizer_companion;
use crate::repo::model_files::TEMPLATE_FOLDER;

const CONFIGS: [&str; 7] = [
    "adapter_config.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    TEMPLATE_FOLDER,
];
/// The record that transformers' trainer leaves with each model.
const TRAINING_ARGS: &str = "training_args.bin";
/// What else that trainer writes, besides the tokenizer's files.
const OF_TRANSFORMERS: [&str; 2] = ["trainer_state.json", TRAINING_ARGS];

/// Whether an export beside this file would replace it, or be loaded together with it.
pub fn is_model_file(name: &str) -> bool {
    CONFIGS.contains(&name) || is_weights_file(name)
}

/// Whether a saved model or its tokenizer may have a file of this name.
pub fn is_model_or_tokenizer_file(name: &str) -> bool {
    is_model_file(name) || is_tokenizer_companion(name)
}

/// Whether this is a file of weights, a shard, or the shards' index.
pub fn is_weights_file(name: impl AsRef<Path>) -> bool {
    let pattern = name.as_ref().to_string_lossy().replace(|c: char| c.is_ascii_digit(), "0");
    let rest = ["model", "adapter_model", "pytorch_model"].iter().find_map(|stem| pattern.strip_prefix(stem));
    let ending = rest.map(|rest| rest.trim_start_matches("-00000-of-00000").trim_end_matches(".index.json"));
    matches!(ending, Some(".safetensors" | ".bin"))
}

/// Those of the `names` in `dir` that make up a model saved by TRL or transformers' trainer, if there is one.
pub fn trainer_output(dir: &Path, names: &[String]) -> Vec<String> {
    if !names.iter().any(|name| name == TRAINING_ARGS) || !names.iter().any(is_weights_file) {
        return Vec::new();
    }
    let belongs = |name: &&String| {
        let is_card = *name == ModelCard::FILE && ModelCard::is_generated(dir);
        is_model_or_tokenizer_file(name) || OF_TRANSFORMERS.contains(&name.as_str()) || is_card
    };
    names.iter().filter(belongs).cloned().collect()
}
