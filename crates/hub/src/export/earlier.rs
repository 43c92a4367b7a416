//! Recognises the files of a model that was saved in a folder earlier, by us or by transformers.

use std::path::Path;

use super::card::GENERATED;
use crate::model_files::TEMPLATE_FOLDER;

const BESIDE_THE_WEIGHTS: [&str; 12] = [
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "training_args.bin",
    "vocab.json",
    TEMPLATE_FOLDER,
];

/// Those of the `names` in `dir` that make up a model. Without weights there is none, and a README that a person
/// wrote is no part of one.
pub fn exported_files(dir: &Path, names: &[String]) -> Vec<String> {
    let is_weights = |name: &&String| {
        let pattern = name.replace(|c: char| c.is_ascii_digit(), "0");
        let rest = ["model", "adapter_model"].iter().find_map(|stem| pattern.strip_prefix(stem));
        matches!(rest, Some(".safetensors" | "-00000-of-00000.safetensors" | ".safetensors.index.json"))
    };
    let is_card = |name: &str| {
        name == "README.md"
            && std::fs::read_to_string(dir.join(name)).is_ok_and(|text| text.contains(GENERATED))
    };
    if !names.iter().any(|name| is_weights(&name)) {
        return Vec::new();
    }
    let beside = names.iter().filter(|name| BESIDE_THE_WEIGHTS.contains(&name.as_str()) || is_card(name));
    beside.chain(names.iter().filter(is_weights)).cloned().collect()
}
