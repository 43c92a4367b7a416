//! What a data set declares in the YAML at the top of its `README.md`, or in `.huggingface.yaml`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

use super::Splits;
use super::patterns::by_split;
use super::tree::FileTree;
use crate::options::DataFiles;
use crate::read::{ReadOptions, is_true};

#[derive(Default)]
pub(super) struct Card {
    configs: Vec<(String, Map<String, Value>)>,
    infos: Vec<Info>,
}

#[derive(Default)]
pub(super) struct CardConfig {
    pub data_dir: Option<String>,
    /// `None` leaves the splits to the files' names.
    pub splits: Option<Splits>,
    pub read_options: ReadOptions,
    /// The number of rows in each split, where the card gives it.
    pub rows: BTreeMap<String, usize>,
}

#[derive(Deserialize)]
struct Configs {
    configs: Option<Vec<Value>>,
}

#[derive(Deserialize)]
struct Infos {
    dataset_info: Option<OneOrMany>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany {
    Many(Vec<Info>),
    One(Info),
}

#[derive(Deserialize)]
struct Info {
    config_name: Option<Value>,
    #[serde(default)]
    splits: Vec<SplitInfo>,
}

#[derive(Deserialize)]
struct SplitInfo {
    name: Value,
    num_examples: Option<usize>,
}

impl Card {
    pub(super) fn read(tree: &FileTree) -> Result<Self> {
        let mut card = Self::default();
        for name in ["README.md", ".huggingface.yaml"].into_iter().filter(|name| tree.has(name)) {
            let text = tree.text(name)?;
            let yaml = if name == "README.md" { front_matter(&text) } else { text };
            card.update(&yaml).with_context(|| format!("the YAML in {name}"))?;
        }
        Ok(card)
    }

    fn update(&mut self, yaml: &str) -> Result<()> {
        // Row counts are only a check, so a malformed `dataset_info` is ignored.
        match parse::<Infos>(yaml).ok().and_then(|card| card.dataset_info) {
            Some(OneOrMany::Many(infos)) => self.infos = infos,
            Some(OneOrMany::One(info)) => self.infos = vec![info],
            None => {}
        }
        if !yaml.contains("configs") {
            return Ok(());
        }
        let Some(entries) = parse::<Configs>(yaml)?.configs else { return Ok(()) };
        self.configs.clear();
        for entry in entries {
            // Old cards list bare names, which only their loading script understood.
            let Value::Object(config) = entry else { continue };
            let name = text(config.get("config_name").context("a configuration has no `config_name`")?);
            self.configs.retain(|(earlier, _)| *earlier != name);
            self.configs.push((name, config));
        }
        Ok(())
    }

    pub(super) fn declares(&self, name: &str) -> bool {
        self.configs.iter().any(|(declared, _)| declared == name)
    }

    /// Returns the configuration called `name`, or else the default one. A missing default is an error if
    /// `needs_default`.
    pub(super) fn config(&self, name: Option<&str>, needs_default: bool) -> Result<CardConfig> {
        let names = || Vec::from_iter(self.configs.iter().map(|(name, _)| name.as_str())).join(", ");
        let name = match name.or_else(|| self.default_name()) {
            None | Some("default") if self.configs.is_empty() => {
                return Ok(CardConfig { rows: self.rows("default"), ..CardConfig::default() });
            }
            None if needs_default => bail!("choose a configuration with --dataset_config: {}", names()),
            None => return Ok(CardConfig::default()),
            Some(name) if self.configs.is_empty() => {
                bail!("it declares no configurations, so not `{name}`; leave that out")
            }
            Some(name) => name,
        };
        let (_, config) = (self.configs.iter().find(|(declared, _)| declared == name))
            .with_context(|| format!("it has no configuration `{name}`, only: {}", names()))?;
        let given = |key| config.get(key).filter(|value| !value.is_null());
        let splits = given("data_files").map(splits).transpose();
        Ok(CardConfig {
            data_dir: given("data_dir").map(text),
            splits: splits.with_context(|| format!("`data_files` of the card's configuration `{name}`"))?,
            read_options: ReadOptions::new(config)?,
            rows: self.rows(name),
        })
    }

    fn default_name(&self) -> Option<&str> {
        let is_default = |(name, config): &&(String, Map<_, _>)| {
            self.configs.len() == 1 || name == "default" || config.get("default").is_some_and(is_true)
        };
        match (&Vec::from_iter(self.configs.iter().filter(is_default))[..], &self.infos[..]) {
            ([(name, _)], _) => Some(name),
            ([], [info]) => {
                self.configs.iter().map(|(name, _)| name.as_str()).find(|name| *name == info.name())
            }
            _ => None,
        }
    }

    fn rows(&self, config: &str) -> BTreeMap<String, usize> {
        let splits = self.infos.iter().filter(|info| info.name() == config).flat_map(|info| &info.splits);
        splits.filter_map(|split| Some((text(&split.name), split.num_examples?))).collect()
    }
}

impl Info {
    fn name(&self) -> String {
        self.config_name.as_ref().map_or("default".into(), text)
    }
}

fn front_matter(readme: &str) -> String {
    let lines: Vec<&str> = readme.trim_start_matches('\u{feff}').trim_start().lines().collect();
    let is_fence = |line: &&str| line.trim_end() == "---";
    match lines.split_first() {
        Some((first, rest)) if is_fence(first) => rest.split(is_fence).next().unwrap_or_default().join("\n"),
        _ => String::new(),
    }
}

/// Parses YAML as PyYAML does: `n` is a string, and a repeated key is no error. A card may have thousands of
/// configurations.
fn parse<T: DeserializeOwned>(yaml: &str) -> Result<T> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_events: 8_000_000, max_nodes: 4_000_000, enforce_alias_anchor_ratio: false },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        strict_booleans: true,
    };
    Ok(serde_saphyr::from_str_with_options(yaml, options)?)
}

/// Converts a scalar to text, since YAML reads a name such as 2023 as a number.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn splits(files: &Value) -> Result<Splits> {
    let Some(entries) = files.as_array().filter(|entries| entries.iter().any(Value::is_object)) else {
        return by_split(&DataFiles::deserialize(files)?);
    };
    let mut splits = BTreeMap::new();
    for entry in entries {
        let (Some(split), Some(path)) = (entry.get("split"), entry.get("path")) else {
            bail!("each entry needs a `split` and a `path`")
        };
        if splits.insert(text(split), DataFiles::deserialize(path)?).is_some() {
            bail!("the split {split} is there twice");
        }
    }
    by_split(&DataFiles::BySplit(splits))
}
