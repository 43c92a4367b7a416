//! The contents of an export's JSON configs: the source's, with what training has changed.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::ExportSettings;
use crate::repo::model_files::{QUANTIZATION_CONFIG, RAW_PROMPTS, TEXT_CONFIG};
use crate::tokenizer::USUAL_ROLES;
use crate::{ModelFiles, SpecialToken, Tokenizer};

/// The special tokens, by names such as `eos_token`.
pub(super) type Roles = BTreeMap<String, SpecialToken>;

pub(super) fn model_config(files: &ModelFiles, roles: &Roles, settings: &ExportSettings) -> Value {
    let edited = |config| edited_config(config, embedding_rows(files, settings), roles, settings);
    let source = files.config();
    let mut config = edited(source);
    if source[TEXT_CONFIG].is_object() {
        config[TEXT_CONFIG] = edited(&source[TEXT_CONFIG]);
        // transformers reads these two at both levels. Other fields stay at the top only if the source repeats them there.
        let is_read_at_top = |key: &str| key.ends_with("dtype") || key == "tie_word_embeddings";
        if let Some(fields) = config.as_object_mut() {
            fields.retain(|key, _| is_read_at_top(key) || source.get(key).is_some());
        }
    }
    config
}

fn edited_config(source: &Value, rows: u64, roles: &Roles, settings: &ExportSettings) -> Value {
    let mut config = source.clone();
    config["dtype"] = settings.dtype.name().into();
    config["torch_dtype"] = settings.dtype.name().into();
    config["use_cache"] = settings.use_cache.into();
    if let Some(size) = settings.vocab_size {
        config["vocab_size"] = size.into();
    }
    if let Some(size) = settings.per_layer_vocab_size {
        config["vocab_size_per_layer_input"] = size.into();
    }
    if settings.unties_head {
        config["tie_word_embeddings"] = false.into();
        // LFM2 has a second name for it, which wins.
        if let Some(is_tied) = config.get_mut("tie_embedding") {
            *is_tied = false.into();
        }
    }
    align_token_ids(&mut config, rows, roles, &[]);
    if let Some(config) = config.as_object_mut() {
        // The first is a path on this machine; the second names code that the export does not hold.
        config.shift_remove("_name_or_path");
        config.shift_remove("auto_map");
        // The weights were decoded as they were loaded.
        config.shift_remove(QUANTIZATION_CONFIG);
    }
    config
}

pub(super) fn generation_config(files: &ModelFiles, roles: &Roles, settings: &ExportSettings) -> Value {
    let mut config = Value::from(files.generation_config().clone());
    for key in ["bos_token_id", "eos_token_id", "pad_token_id"] {
        for source in [files.config(), files.text_config()] {
            if config[key].is_null() && !source[key].is_null() {
                config[key] = source[key].clone();
            }
        }
    }
    align_token_ids(&mut config, embedding_rows(files, settings), roles, &settings.extra_eos_ids);
    if let Some(config) = config.as_object_mut() {
        // With this mark, transformers 4 would prefer config.json's settings, `use_cache: false` among them.
        config.shift_remove("_from_model_config");
        match settings.raw_prompts {
            Some(true) => config.insert(RAW_PROMPTS.into(), true.into()),
            Some(false) => config.shift_remove(RAW_PROMPTS),
            None => None,
        };
    }
    config
}

fn embedding_rows(files: &ModelFiles, settings: &ExportSettings) -> u64 {
    settings
        .vocab_size
        .map(|size| size as u64)
        .or(files.text_config()["vocab_size"].as_u64())
        .unwrap_or(u64::MAX)
}

/// Sets a config's token ids to the tokenizer's, if the embedding has `rows` for them. Earlier EOS ids are
/// kept.
fn align_token_ids(config: &mut Value, rows: u64, roles: &Roles, extra_eos_ids: &[u32]) {
    let id = |role: &str| roles.get(role).map(|token| token.id).filter(|&id| u64::from(id) < rows);
    for role in ["bos_token", "pad_token"] {
        if let Some(id) = id(role) {
            config[format!("{role}_id")] = id.into();
        }
    }
    let mut ends = match &config["eos_token_id"] {
        Value::Null => Vec::new(),
        Value::Array(ids) => ids.clone(),
        id => vec![id.clone()],
    };
    for id in id("eos_token").iter().chain(extra_eos_ids).map(|&id| Value::from(id)) {
        if !ends.contains(&id) {
            ends.push(id);
        }
    }
    config["eos_token_id"] = if ends.len() > 1 { ends.into() } else { ends.pop().into() };
}

pub(super) fn tokenizer_config(tokenizer: &Tokenizer, roles: &Roles) -> Value {
    const KEPT: [&str; 11] = [
        "add_prefix_space",
        "chat_control_tokens",
        "clean_up_tokenization_spaces",
        "model_max_length",
        "padding_side",
        "processor_class",
        "response_schema",
        "response_template",
        "sanitize_control_tokens",
        "split_special_tokens",
        "truncation_side",
    ];
    let mut config = Map::new();
    // This class follows tokenizer.json, as training did. A family's own class might split text differently.
    config.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
    config.insert("model_input_names".into(), json!(["input_ids", "attention_mask"]));
    // A length too large for an integer means that there is no limit.
    let kept =
        tokenizer.config().iter().filter(|(key, value)| KEPT.contains(&key.as_str()) && !value.is_f64());
    config
        .extend(kept.filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.clone(), value.clone())));
    config.extend(tokenizer.special_tokens_map(roles));
    // A processor asks its tokenizer for roles such as `image_token`, and transformers 4 finds them only here.
    let unusual = roles.iter().filter(|(role, _)| !USUAL_ROLES.contains(&role.as_str()));
    let unusual = Map::from_iter(unusual.map(|(role, token)| (role.clone(), json!(token.text))));
    config.extend((!unusual.is_empty()).then(|| ("extra_special_tokens".to_owned(), unusual.into())));
    // With this list present, the token files of an older model in the same folder are not read.
    let added: BTreeMap<_, _> = tokenizer.added_tokens().collect();
    config.insert("added_tokens_decoder".into(), json!(added));
    config.into()
}

/// A processor prefers a template in its config to `chat_template.jinja`. This returns such a config without it, if
/// it is not the `template` that is saved.
pub(super) fn without_other_template(contents: &[u8], template: Option<&str>) -> Option<Map<String, Value>> {
    let mut config: Map<String, Value> = serde_json::from_slice(contents).ok()?;
    let own = config.shift_remove("chat_template")?;
    (!own.is_null() && own.as_str() != template).then_some(config)
}

/// A local base model is named by its absolute path, so that the adapter loads from any working directory.
pub(super) fn adapter_config(base: &ModelFiles, fields: &Value) -> Result<Value> {
    let mut config = fields.clone();
    config["peft_type"] = "LORA".into();
    config["task_type"] = "CAUSAL_LM".into();
    config["bias"] = "none".into();
    config["inference_mode"] = true.into();
    config["base_model_name_or_path"] = match base.hub_name() {
        Some(name) => name.into(),
        None => std::path::absolute(base.name())?.to_string_lossy().into(),
    };
    Ok(config)
}
