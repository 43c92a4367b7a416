//! Typed reads of `adapter_config.json`. A field that is set, and not known here, is refused.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use regex::bytes::{Regex, RegexBuilder};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{AdapterShape, HEAD};
use crate::families::config::Config;

const MAX_RANK: usize = 1 << 14;

/// Fields that are read, and then those that cannot change the mathematics by themselves.
const KNOWN: [&str; 27] = [
    "peft_type",
    "task_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
    "bias",
    "init_lora_weights",
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
];

pub(super) struct LoraConfig {
    pub(super) targets: Targets,
    excluded: Option<Modules>,
    /// If not empty, a list of targets applies to these blocks only.
    pub(super) blocks: Vec<usize>,
    pub(super) saved: Vec<String>,
    pub(super) keeps_tie: bool,
    tokens: Tokens,
    rank: ByModule<usize>,
    alpha: ByModule<f64>,
    dropout: f32,
    rank_stabilised: bool,
}

pub(super) enum Targets {
    /// The queries and the values.
    Default,
    AllLinear,
    Given(Modules),
}

pub(super) enum Modules {
    /// Each is the end of a module's name.
    Names(Vec<String>),
    /// It matches a whole name.
    Pattern(Regex),
}

/// `trainable_token_indices`
enum Tokens {
    OfEmbedding(Vec<u32>),
    /// By the end of a module's name.
    ByModule(BTreeMap<String, Vec<u32>>),
}

/// A value, and the patterns of modules that have another. The first that matches wins.
struct ByModule<T>(T, Vec<(Regex, T)>);

impl LoraConfig {
    pub(super) fn new(fields: &Value) -> Result<Self> {
        let config = Config(fields);
        refuse_variants(config)?;
        let targets = match config.raw("target_modules") {
            Some(Value::String(word)) if word.eq_ignore_ascii_case("all-linear") => Targets::AllLinear,
            _ => Modules::read(config, "target_modules")?.map_or(Targets::Default, Targets::Given),
        };
        let blocks = match config.raw("layers_to_transform") {
            Some(Value::Number(_)) => vec![config.or("layers_to_transform", 0)?],
            _ => config.or("layers_to_transform", Vec::new())?,
        };
        let tokens = match config.raw("trainable_token_indices") {
            Some(Value::Object(_)) => {
                Tokens::ByModule(config.or("trainable_token_indices", BTreeMap::new())?)
            }
            _ => Tokens::OfEmbedding(config.or("trainable_token_indices", Vec::new())?),
        };
        Ok(Self {
            targets,
            tokens,
            excluded: Modules::read(config, "exclude_modules")?,
            blocks,
            saved: config.or("modules_to_save", Vec::new())?,
            keeps_tie: config.or("ensure_weight_tying", false)?,
            rank: ByModule::read(config, config.or("r", 8)?, "rank_pattern")?,
            alpha: ByModule::read(config, config.or("lora_alpha", 8.0)?, "alpha_pattern")?,
            dropout: config.rate("lora_dropout", 0.0)?,
            rank_stabilised: config.or("use_rslora", false)?,
        })
    }

    /// Whether the targets name a module, and it is not excluded. Implied targets must have been spelt out.
    pub(super) fn targets(&self, module: &str) -> bool {
        matches!(&self.targets, Targets::Given(targets) if targets.hold(module))
            && !self.excluded.as_ref().is_some_and(|excluded| excluded.hold(module))
    }

    /// Whether a parameter lies in a module that trains whole.
    pub(super) fn saves(&self, parameter: &str) -> bool {
        self.saved.iter().any(|saved| is_within(parameter, saved))
    }

    /// The tokens whose rows train in the module `embedding`, and in the head.
    pub(super) fn trainable_tokens(&self, embedding: &str) -> Result<[&[u32]; 2]> {
        let by_module = match &self.tokens {
            Tokens::OfEmbedding(ids) => return Ok([ids, &[]]),
            Tokens::ByModule(by_module) => by_module,
        };
        let mut tokens: [&[u32]; 2] = [&[], &[]];
        for (name, ids) in by_module {
            let Some(table) = [embedding, HEAD].iter().position(|module| is_named(module, name)) else {
                bail!(
                    "`trainable_token_indices` names `{name}`, which is neither `{embedding}` nor `{HEAD}`"
                );
            };
            tokens[table] = ids;
        }
        Ok(tokens)
    }

    pub(super) fn shape_of(&self, module: &str) -> Result<AdapterShape> {
        let (rank, alpha) = (self.rank.of(module), self.alpha.of(module));
        ensure!((1..=MAX_RANK).contains(&rank), "the LoRA rank is {rank}; it must be from 1 to {MAX_RANK}");
        let scale = (alpha / if self.rank_stabilised { (rank as f64).sqrt() } else { rank as f64 }) as f32;
        ensure!(
            scale.is_normal(),
            "`lora_alpha` is {alpha}, with which the adapter cannot learn; try twice the rank"
        );
        Ok(AdapterShape { rank, scale, dropout: self.dropout })
    }
}

fn refuse_variants(config: Config) -> Result<()> {
    for (key, only) in [("peft_type", "LORA"), ("task_type", "CAUSAL_LM"), ("bias", "none")] {
        let value = config.or(key, only.to_owned())?;
        ensure!(value == only, "`{key}` is {value:?}; only {only:?} is implemented");
    }
    if let Some(Value::String(method)) = config.raw("init_lora_weights") {
        ensure!(
            ["gaussian", "eva", "orthogonal"].contains(&method.to_lowercase().as_str()),
            "`init_lora_weights` is {method:?}, which is not implemented; save the adapter as plain LoRA in PEFT"
        );
    }
    let fields = config.0.as_object().into_iter().flat_map(Map::keys);
    fields
        .filter(|key| !KNOWN.contains(&key.as_str()))
        .try_for_each(|key| config.refuse(key, "only plain and rank-stabilised LoRA are"))
}

impl Modules {
    fn read(config: Config, key: &str) -> Result<Option<Self>> {
        Ok(match config.raw(key) {
            Some(Value::String(pattern)) => Some(Self::Pattern(whole_name(key, "", pattern)?)),
            _ => config.optional(key)?.map(Self::Names),
        })
    }

    pub(super) fn hold(&self, module: &str) -> bool {
        match self {
            Self::Names(names) => names.iter().any(|name| is_named(module, name)),
            Self::Pattern(pattern) => pattern.is_match(module.as_bytes()),
        }
    }
}

/// Together they bound what a small `adapter_config.json` can make us compile.
const MOST_PATTERNS: usize = 2048;
const MOST_PATTERN_BYTES: usize = 128 << 10;

/// Whether `name` is the last parts of a module's full name.
pub(super) fn is_named(module: &str, name: &str) -> bool {
    module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether a parameter lies anywhere inside a module that is called `name`.
pub(super) fn is_within(parameter: &str, name: &str) -> bool {
    parameter.match_indices('.').any(|(end, _)| is_named(&parameter[..end], name))
}

fn whole_name(key: &str, before: &str, pattern: &str) -> Result<Regex> {
    // Modules have ASCII names, and Unicode's classes would take a thousand times the room.
    (RegexBuilder::new(&format!("^{before}(?:{pattern})$"))
        .unicode(false)
        .size_limit(MOST_PATTERN_BYTES)
        .build())
    .with_context(|| format!("`{key}` holds {pattern:?}, which cannot be used as a regular expression"))
}

impl<T: Copy + DeserializeOwned> ByModule<T> {
    fn read(config: Config, usual: T, key: &str) -> Result<Self> {
        let (patterns, mut exceptions) = (config.or(key, Map::new())?, Vec::new());
        ensure!(patterns.len() <= MOST_PATTERNS, "`{key}` has more than {MOST_PATTERNS} entries");
        for (pattern, value) in patterns {
            let Ok(value) = T::deserialize(&value) else { bail!("`{key}` gives {value} for {pattern:?}") };
            exceptions.push((whole_name(key, r"(?:.*\.)?", &pattern)?, value));
        }
        Ok(Self(usual, exceptions))
    }

    fn of(&self, module: &str) -> T {
        self.1
            .iter()
            .find(|(pattern, _)| pattern.is_match(module.as_bytes()))
            .map_or(self.0, |(_, value)| *value)
    }
}
