//! Typed reads of `adapter_config.json`. A field that is set, and not known here, is refused.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use regex::bytes::{Regex, RegexBuilder};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::hf_config::HfConfig;
use crate::layers::head::HEAD_MODULE;
use crate::params::adapters::AdapterShape;

const MAX_RANK: usize = 1 << 14;
/// These two bound what a small `adapter_config.json` can make us compile.
const MAX_PATTERNS: usize = 2048;
const MAX_PATTERN_BYTES: usize = 128 << 10;

/// The list has the fields that are read, and then those that cannot change the mathematics by themselves.
const KNOWN_FIELDS: [&str; 29] = [
    "peft_type",
    "task_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "use_dora",
    "target_modules",
    "target_parameters",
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

/// Where an adapter's config comes from. Flags are checked more strictly than a file that PEFT has accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoraSource {
    Flags,
    File,
}

pub(super) struct LoraConfig {
    pub(super) targets: Targets,
    /// Each is the end of a parameter's name. Nothing narrows these.
    pub(super) target_parameters: Vec<String>,
    excluded: Option<Modules>,
    /// If this is not empty, the targets apply to these layers only, unless they are full names.
    layers_to_transform: Vec<usize>,
    pub(super) modules_to_save: Vec<String>,
    pub(super) ensure_weight_tying: bool,
    tokens: Tokens,
    pub(super) rank: ByModule<usize>,
    pub(super) alpha: ByModule<f64>,
    pub(super) dropout: f32,
    use_rslora: bool,
    pub(super) use_dora: bool,
}

pub(super) enum Targets {
    /// The family's usual targets apply.
    Default,
    AllLinear,
    Given(Modules),
}

pub(super) enum Modules {
    /// Each is the end of a module's name.
    Names(Vec<String>),
    /// The regular expression must match a module's full name.
    Pattern(Regex),
}

/// The two forms of `trainable_token_indices`.
enum Tokens {
    OfEmbedding(Vec<u32>),
    /// Each key is the end of a module's name.
    ByModule(BTreeMap<String, Vec<u32>>),
}

/// A value, and the patterns of modules that have another. The first that matches wins.
pub(super) struct ByModule<T> {
    pub(super) default: T,
    exceptions: Vec<(Regex, T)>,
}

impl LoraConfig {
    pub(super) fn new(fields: &Value) -> Result<Self> {
        let config = HfConfig(fields);
        refuse_variants(config)?;
        let targets = match config.raw("target_modules") {
            Some(Value::String(word)) if word.eq_ignore_ascii_case("all-linear") => Targets::AllLinear,
            _ => Modules::read(config, "target_modules")?.map_or(Targets::Default, Targets::Given),
        };
        let layers_to_transform = match config.raw("layers_to_transform") {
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
            target_parameters: config.or("target_parameters", Vec::new())?,
            tokens,
            excluded: Modules::read(config, "exclude_modules")?,
            layers_to_transform,
            modules_to_save: config.or("modules_to_save", Vec::new())?,
            ensure_weight_tying: config.or("ensure_weight_tying", false)?,
            rank: ByModule::read(config, config.or("r", 8)?, "rank_pattern")?,
            alpha: ByModule::read(config, config.or("lora_alpha", 8.0)?, "alpha_pattern")?,
            dropout: config.dropout("lora_dropout", 0.0)?,
            use_rslora: config.or("use_rslora", false)?,
            use_dora: config.or("use_dora", false)?,
        })
    }

    /// Whether the targets name a module, and it is not excluded. Implied targets must have been spelt out.
    pub(super) fn targets(&self, module: &str) -> bool {
        matches!(&self.targets, Targets::Given(targets) if targets.matches(module))
            && !self.excluded.as_ref().is_some_and(|excluded| excluded.matches(module))
    }

    /// The same for a module of this `layer`, or of none. As in PEFT, `layers_to_transform` does not narrow a target that
    /// is a module's full name, such as `lm_head`.
    pub(super) fn adapts(&self, module: &str, layer: Option<usize>) -> bool {
        let chosen = &self.layers_to_transform;
        let is_in_chosen_layer = chosen.is_empty() || layer.is_some_and(|layer| chosen.contains(&layer));
        let is_named_in_full = match &self.targets {
            Targets::Given(Modules::Names(names)) => names.iter().any(|name| name == module),
            _ => false,
        };
        self.targets(module) && (is_in_chosen_layer || is_named_in_full)
    }

    pub(super) fn targets_parameter(&self, parameter: &str) -> bool {
        self.target_parameters.iter().any(|name| is_named(parameter, name))
    }

    /// Whether a parameter lies in a module that trains whole.
    pub(super) fn saves(&self, parameter: &str) -> bool {
        self.modules_to_save.iter().any(|saved| is_within(parameter, saved))
    }

    /// Returns the tokens whose rows train in the module `embedding`, and in the head.
    pub(super) fn trainable_tokens(&self, embedding: &str) -> Result<[&[u32]; 2]> {
        let by_module = match &self.tokens {
            Tokens::OfEmbedding(ids) => return Ok([ids, &[]]),
            Tokens::ByModule(by_module) => by_module,
        };
        let mut tokens: [&[u32]; 2] = [&[], &[]];
        for (name, ids) in by_module {
            let Some(table) = [embedding, HEAD_MODULE].iter().position(|module| is_named(module, name))
            else {
                bail!(
                    "`trainable_token_indices` names `{name}`, which is neither `{embedding}` nor `{HEAD_MODULE}`"
                );
            };
            tokens[table] = ids;
        }
        Ok(tokens)
    }

    /// `module` may also be a targeted parameter.
    pub(super) fn shape_of(&self, module: &str) -> Result<AdapterShape> {
        let (rank, alpha) = (self.rank.of(module), self.alpha.of(module));
        ensure!((1..=MAX_RANK).contains(&rank), "the LoRA rank is {rank}; it must be from 1 to {MAX_RANK}");
        let divisor = if self.use_rslora { (rank as f64).sqrt() } else { rank as f64 };
        let scale = (alpha / divisor) as f32;
        ensure!(
            scale.is_normal(),
            "`lora_alpha` is {alpha}, with which the adapter cannot learn; try twice the rank"
        );
        Ok(AdapterShape { rank, scale, dropout: self.dropout, is_dora: self.use_dora })
    }
}

fn refuse_variants(config: HfConfig) -> Result<()> {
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
        .filter(|key| !KNOWN_FIELDS.contains(&key.as_str()))
        .try_for_each(|key| config.refuse(key, "only LoRA, its rank-stabilised form and DoRA are"))
}

impl Modules {
    fn read(config: HfConfig, key: &str) -> Result<Option<Self>> {
        Ok(match config.raw(key) {
            Some(Value::String(pattern)) => Some(Self::Pattern(full_match_regex(key, "", pattern)?)),
            _ => config.optional(key)?.map(Self::Names),
        })
    }

    pub(super) fn matches(&self, module: &str) -> bool {
        match self {
            Self::Names(names) => names.iter().any(|name| is_named(module, name)),
            Self::Pattern(pattern) => pattern.is_match(module.as_bytes()),
        }
    }
}

/// Whether `name` is the last parts of a module's full name.
pub(super) fn is_named(module: &str, name: &str) -> bool {
    module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether a parameter lies anywhere inside a module that is called `name`.
pub(super) fn is_within(parameter: &str, name: &str) -> bool {
    parameter.match_indices('.').any(|(end, _)| is_named(&parameter[..end], name))
}

fn full_match_regex(key: &str, before: &str, pattern: &str) -> Result<Regex> {
    // Modules have ASCII names, and Unicode's classes would take a thousand times the memory.
    let regex = RegexBuilder::new(&format!("^{before}(?:{pattern})$"))
        .unicode(false)
        .size_limit(MAX_PATTERN_BYTES)
        .build();
    regex.with_context(|| format!("`{key}` holds {pattern:?}, which cannot be used as a regular expression"))
}

impl<T: Copy + DeserializeOwned> ByModule<T> {
    fn read(config: HfConfig, default: T, key: &str) -> Result<Self> {
        let patterns = config.or(key, Map::new())?;
        let mut exceptions = Vec::new();
        ensure!(patterns.len() <= MAX_PATTERNS, "`{key}` has more than {MAX_PATTERNS} entries");
        for (pattern, value) in patterns {
            let Ok(value) = T::deserialize(&value) else { bail!("`{key}` gives {value} for {pattern:?}") };
            exceptions.push((full_match_regex(key, r"(?:.*\.)?", &pattern)?, value));
        }
        Ok(Self { default, exceptions })
    }

    fn of(&self, module: &str) -> T {
        self.exception(module).unwrap_or(self.default)
    }

    pub(super) fn exception(&self, module: &str) -> Option<T> {
        let exception = self.exceptions.iter().find(|(pattern, _)| pattern.is_match(module.as_bytes()));
        exception.map(|(_, value)| *value)
    }
}
