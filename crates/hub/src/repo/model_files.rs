//! Which files make up a model, and where they lie on this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::HubEnv;
use super::file_names::{
    ADAPTER_CONFIG, ADDED_TOKENS, PROCESSOR_FILES, SPECIAL_TOKENS_MAP, is_copied, template_name,
};
use super::location::Location;
use crate::disk::{read_bytes, read_json};

/// The configs and tokenizer files that are fetched if the model has them.
const OPTIONAL: [&str; 7] = [
    "generation_config.json",
    "tokenizer_config.json",
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS,
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
];
/// shardtune's key in `generation_config.json`. That file travels with a model, while the export's record may
/// not.
pub(crate) const RAW_PROMPTS: &str = "shardtune_raw_prompts";
/// The field in which a multimodal model's config holds that of its language model.
pub(crate) const TEXT_CONFIG: &str = "text_config";
pub(crate) const QUANTIZATION_CONFIG: &str = "quantization_config";
/// The weight files, in transformers' order of preference.
const WEIGHTS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// How much of a model to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The configs and the tokenizer.
    Metadata,
    /// The configs, the tokenizer and the weights.
    Weights,
}

/// The local paths of a model's files. One rank of a machine finds them and sends this to the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelFiles {
    name: String,
    from_hub: bool,
    is_adapter: bool,
    config: Value,
    /// This is kept in memory, since every save needs it and the folder may be gone by then.
    generation_config: Map<String, Value>,
    metadata: BTreeMap<String, PathBuf>,
    /// The tokenizer's files that go into an export as they are, by name.
    copied: BTreeMap<String, PathBuf>,
    /// The contents of the processor's files, by name. Every save needs these too.
    processor_files: BTreeMap<String, Vec<u8>>,
    weights: Vec<PathBuf>,
    /// The remaining files: the config, the processor's, and the index of sharded weights.
    other_paths: Vec<PathBuf>,
}

impl ModelFiles {
    /// Finds a model in a folder, or else on the Hub at `revision` (`main` if none).
    pub fn find(name_or_path: &str, revision: Option<&str>, need: Need) -> Result<Self> {
        Self::find_with(&HubEnv::from_env()?, name_or_path, revision, need)
    }

    pub(crate) fn find_with(env: &HubEnv, name: &str, revision: Option<&str>, need: Need) -> Result<Self> {
        let location = Location::open(env, name, revision)?;
        if !location.has("config.json") && location.has(ADAPTER_CONFIG) {
            bail!(
                "{name} holds a PEFT adapter, not a model: give it to --adapter_name_or_path, or \
                 `shardtune merge` it into its base model first"
            );
        }
        Self::gather(&location, name, "config.json", (need == Need::Weights).then_some(&WEIGHTS))
    }

    /// Finds a PEFT adapter, with its weights. Its config is `adapter_config.json`.
    pub fn find_adapter(name_or_path: &str) -> Result<Self> {
        let location = Location::open(&HubEnv::from_env()?, name_or_path, None)?;
        Self::gather(&location, name_or_path, ADAPTER_CONFIG, Some(&ADAPTER_WEIGHTS))
    }

    /// Finds a model or an adapter, with its weights. An adapter takes precedence, as in transformers.
    pub fn find_model_or_adapter(name_or_path: &str) -> Result<Self> {
        let location = Location::open(&HubEnv::from_env()?, name_or_path, None)?;
        if location.has(ADAPTER_CONFIG) {
            return Self::gather(&location, name_or_path, ADAPTER_CONFIG, Some(&ADAPTER_WEIGHTS));
        }
        Self::gather(&location, name_or_path, "config.json", Some(&WEIGHTS))
    }

    /// Fetches the files. The first of `weights` that exists is used.
    fn gather(location: &Location, name: &str, config: &str, weights: Option<&[&str]>) -> Result<Self> {
        ensure!(location.has(config), location.lacks(name, config));
        let is_adapter = config == ADAPTER_CONFIG;
        let config_path = location.fetch(config)?;
        let config: Map<String, Value> = read_json(&config_path)?;

        let vocabulary: &[&str] =
            if location.has("tokenizer.json") { &["tokenizer.json"] } else { &["vocab.json", "merges.txt"] };
        let templates =
            location.names().iter().map(String::as_str).filter(|file| template_name(file).is_some());
        let mut metadata = BTreeMap::new();
        for file in
            OPTIONAL.iter().chain(vocabulary).copied().chain(templates).filter(|file| location.has(file))
        {
            metadata.insert(file.to_owned(), location.fetch(file)?);
        }
        let mut copied = BTreeMap::new();
        for file in location.names().iter().filter(|file| is_copied(file)) {
            copied.insert(file.clone(), location.fetch(file)?);
        }
        let (mut processor_files, mut other_paths) = (BTreeMap::new(), vec![config_path]);
        for file in PROCESSOR_FILES.into_iter().filter(|file| location.has(file)) {
            let path = location.fetch(file)?;
            processor_files.insert(file.to_owned(), read_bytes(&path)?);
            other_paths.push(path);
        }
        let generation_config =
            metadata.get("generation_config.json").map_or(Ok(Map::new()), |path| read_json(path))?;
        let (index, weights) =
            weights.map_or(Ok((None, Vec::new())), |choices| location.fetch_weights(name, choices))?;
        if let Location::Hub(repo) = location {
            repo.remember_revision();
        }
        Ok(Self {
            name: name.to_owned(),
            from_hub: matches!(location, Location::Hub(_)),
            is_adapter,
            config: config.into(),
            generation_config,
            metadata,
            copied,
            processor_files,
            weights,
            other_paths: index.into_iter().chain(other_paths).collect(),
        })
    }

    /// The folder or Hub name, as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The Hub name, or the last part of the folder's path. This is safe to publish, while a full path may hold
    /// a user's name.
    pub fn public_name(&self) -> &str {
        let folder = Path::new(&self.name).file_name().and_then(|name| name.to_str());
        self.hub_name().or(folder).unwrap_or(&self.name)
    }

    /// Every file that decides what the model computes.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.other_paths.iter().chain(self.metadata.values()).chain(&self.weights).map(PathBuf::as_path)
    }

    /// The size of the tokenizer's files and the generation config, which every saved folder repeats.
    pub fn metadata_bytes(&self) -> u64 {
        let paths: BTreeSet<_> = self.metadata.values().chain(self.copied.values()).collect();
        paths.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum()
    }

    /// The contents of `config.json`: always an object.
    pub fn config(&self) -> &Value {
        &self.config
    }

    /// The settings of the language model: `text_config` if there is one, or else the whole config.
    pub fn text_config(&self) -> &Value {
        Some(&self.config[TEXT_CONFIG]).filter(|text| text.is_object()).unwrap_or(&self.config)
    }

    /// The contents of the processor's files, by name.
    pub fn processor_files(&self) -> &BTreeMap<String, Vec<u8>> {
        &self.processor_files
    }

    /// Returns the config's `quantization_config`, which is null for most models.
    pub fn quantization_config(&self) -> &Value {
        let own = &self.config[QUANTIZATION_CONFIG];
        if own.is_null() { &self.text_config()[QUANTIZATION_CONFIG] } else { own }
    }

    pub fn is_adapter(&self) -> bool {
        self.is_adapter
    }

    pub fn has_tokenizer(&self) -> bool {
        self.metadata.contains_key("tokenizer.json")
    }

    /// The tokens that end generation, according to `generation_config.json` or, without that file, the config.
    pub fn generation_eos_ids(&self) -> Vec<u32> {
        const KEY: &str = "eos_token_id";
        let ids = match &self.config[KEY] {
            _ if !self.generation_config.is_empty() => {
                self.generation_config.get(KEY).unwrap_or(&Value::Null)
            }
            Value::Null => &self.text_config()[KEY],
            ids => ids,
        };
        token_ids(ids)
    }

    /// Whether the model was tuned on prompts that were not put into its chat template.
    pub fn takes_raw_prompts(&self) -> bool {
        self.generation_config.get(RAW_PROMPTS).is_some_and(|is_raw| is_raw == true)
    }

    pub(crate) fn generation_config(&self) -> &Map<String, Value> {
        &self.generation_config
    }

    pub fn hub_name(&self) -> Option<&str> {
        self.from_hub.then_some(&self.name)
    }

    /// The config and tokenizer files that the model has, by name.
    pub(crate) fn metadata(&self) -> &BTreeMap<String, PathBuf> {
        &self.metadata
    }

    pub(crate) fn copied(&self) -> &BTreeMap<String, PathBuf> {
        &self.copied
    }

    /// The object in an optional JSON file; empty if the model has no such file.
    pub(crate) fn object(&self, file: &str) -> Result<Map<String, Value>> {
        self.metadata.get(file).map_or(Ok(Map::new()), |path| read_json(path))
    }

    pub(crate) fn weights(&self) -> &[PathBuf] {
        &self.weights
    }
}

/// Reads a config's field that holds one id or a list of them.
pub(crate) fn token_ids(field: &Value) -> Vec<u32> {
    let ids = field.as_array().map_or(std::slice::from_ref(field), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
