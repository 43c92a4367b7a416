//! Recognizes a model that TRL or transformers' `Trainer` saved in a folder.

use std::path::Path;

use super::ModelCard;
use crate::repo::file_names::{is_model_or_tokenizer_file, is_weights_file};

/// The record that transformers' trainer leaves with each model.
const TRAINING_ARGS: &str = "training_args.bin";

/// What else that trainer writes, besides the tokenizer's files.
const OF_TRANSFORMERS: [&str; 2] = ["trainer_state.json", TRAINING_ARGS];

/// Returns the `names` in `dir` that belong to a model saved by TRL or transformers' trainer, if there is one.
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
