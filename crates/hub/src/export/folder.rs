//! Everything in an export but the weights. transformers 4 and 5 both load these files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::ModelCard;
use crate::disk::{create_dir, write_json};
use crate::repo::file_names::{ADAPTER_CONFIG, TEMPLATE_FOLDER};
use crate::repo::model_files::{QUANTIZATION_CONFIG, RAW_PROMPTS, TEXT_CONFIG};
use crate::tokenizer::USUAL_ROLES;
use crate::{Dtype, ModelFiles, SpecialToken, Tokenizer, write_atomically};

/// How the trained model differs from the one that it started as.
#[derive(Clone, Debug)]
pub struct ExportSettings {
    /// The type of the exported weights.
    pub dtype: Dtype,
    /// Further tokens that end generation, such as a chat template's end of turn.
    pub extra_eos_ids: Vec<u32>,
    /// Replaces the model's templates.
    pub chat_template: Option<String>,
    /// Whether prompts were trained without the chat template. `None` keeps what the model says.
    pub raw_prompts: Option<bool>,
    /// Replaces the tokenizer's EOS; it must be in the vocabulary.
    pub eos_token: Option<String>,
    /// The same for its pad token.
    pub pad_token: Option<String>,
    pub use_cache: bool,
    /// The rows of the embedding, if they are no longer as the config says.
    pub vocab_size: Option<usize>,
    /// The same for the table of per-layer embeddings.
    pub per_layer_vocab_size: Option<usize>,
    /// Whether the head, which was tied to the embedding, has become a tensor of its own.
    pub unties_head: bool,
    /// `None` leaves out `README.md`, as a checkpoint does.
    pub card: Option<ModelCard>,
    /// PEFT's config, if this is an adapter. It is written in place of the model's config.
    pub adapter: Option<Value>,
}

impl ExportSettings {
    /// Changes only the type, and writes no card.
    pub fn new(dtype: Dtype) -> Self {
        Self {
            dtype,
            extra_eos_ids: Vec::new(),
            chat_template: None,
            raw_prompts: None,
            eos_token: None,
            pad_token: None,
            use_cache: false,
            vocab_size: None,
            per_layer_vocab_size: None,
            unties_head: false,
            card: None,
            adapter: None,
        }
    }
}

type Roles = BTreeMap<String, SpecialToken>;

/// Writes the configs, the tokenizer, its chat templates, the processor's files and the model card into `dir`, which
/// holds no earlier model. Returns the files' paths inside it. Nothing is read from the disk.
pub fn write_model_folder(
    dir: &Path,
    files: &ModelFiles,
    tokenizer: &Tokenizer,
    settings: &ExportSettings,
) -> Result<Vec<PathBuf>> {
    let roles = roles(tokenizer, settings)?;
    let generation = generation_config(files, &roles, settings);
    create_dir(dir)?;
    write_atomically(&dir.join("tokenizer.json"), serde_json::to_vec(tokenizer.inner())?)?;
    write_json(&dir.join("tokenizer_config.json"), &tokenizer_config(tokenizer, &roles))?;
    let mut written = write_chat_templates(dir, tokenizer, settings)?;
    for (name, contents) in tokenizer.companions(&roles, settings.chat_template.is_some()) {
        write_atomically(&dir.join(name), contents)?;
        written.push(name.into());
    }
    let template = settings.chat_template.as_deref().or(tokenizer.chat_template());
    for (name, contents) in files.processor_files() {
        match without_other_template(contents, template) {
            Some(config) => write_json(&dir.join(name), &config)?,
            None => write_atomically(&dir.join(name), contents)?,
        }
        written.push(name.into());
    }
    write_json(&dir.join("generation_config.json"), &generation)?;
    let (config_name, config) = match &settings.adapter {
        Some(adapter) => (ADAPTER_CONFIG, adapter_config(files, adapter)?),
        None => ("config.json", model_config(files, &roles, settings)),
    };
    write_json(&dir.join(config_name), &config)?;
    written.extend(
        ["tokenizer.json", "tokenizer_config.json", "generation_config.json", config_name].map(PathBuf::from),
    );
    if let Some(card) = &settings.card {
        card.write(dir, settings.adapter.is_some(), files.config()["vision_config"].is_object())?;
        written.push(ModelCard::FILE.into());
    }
    Ok(written)
}

/// A processor prefers a template in its config to `chat_template.jinja`. This returns such a config without it, if
/// it is not the `template` that is saved.
fn without_other_template(contents: &[u8], template: Option<&str>) -> Option<Map<String, Value>> {
    let mut config: Map<String, Value> = serde_json::from_slice(contents).ok()?;
    let own = config.shift_remove("chat_template")?;
    (!own.is_null() && own.as_str() != template).then_some(config)
}

/// A local base model is named by its absolute path, so that the adapter loads from any working directory.
fn adapter_config(base: &ModelFiles, fields: &Value) -> Result<Value> {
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

/// Returns the special tokens as they were trained. EOS is the pad token if there is no other.
fn roles(tokenizer: &Tokenizer, settings: &ExportSettings) -> Result<Roles> {
    let mut roles = tokenizer.special_tokens().clone();
    for (role, text) in [("eos_token", &settings.eos_token), ("pad_token", &settings.pad_token)] {
        let Some(text) = text else { continue };
        let id = tokenizer.inner().token_to_id(text).with_context(|| format!("`{text}` is not one token"))?;
        roles.insert(role.to_owned(), SpecialToken { text: text.clone(), id });
    }
    if let Some(eos) = roles.get("eos_token").cloned() {
        roles.entry("pad_token".to_owned()).or_insert(eos);
    }
    Ok(roles)
}

fn model_config(files: &ModelFiles, roles: &Roles, settings: &ExportSettings) -> Value {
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

fn generation_config(files: &ModelFiles, roles: &Roles, settings: &ExportSettings) -> Value {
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

fn tokenizer_config(tokenizer: &Tokenizer, roles: &Roles) -> Value {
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

fn write_chat_templates(
    dir: &Path,
    tokenizer: &Tokenizer,
    settings: &ExportSettings,
) -> Result<Vec<PathBuf>> {
    let replaced = settings.chat_template.clone().map(|template| [("default".to_owned(), template)].into());
    let templates = replaced.unwrap_or_else(|| tokenizer.chat_templates().clone());
    let mut written = Vec::new();
    for (name, template) in templates {
        let mut file = PathBuf::from("chat_template.jinja");
        if name != "default" {
            create_dir(&dir.join(TEMPLATE_FOLDER))?;
            file = Path::new(TEMPLATE_FOLDER).join(format!("{name}.jinja"));
        }
        write_atomically(&dir.join(&file), template)?;
        written.push(file);
    }
    Ok(written)
}
