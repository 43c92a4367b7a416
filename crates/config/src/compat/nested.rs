//! Flags whose value is an object of settings, such as `--model_init_kwargs`. Each key acts as a flag, has no effect,
//! or is refused by name.

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use crate::flags::{self, Flag};

/// No setting lies deeper, or in a section with a longer name. Each key repeats the names above it, so without these
/// limits a small input could fill memory.
const MAX_SECTION_DEPTH: usize = 2;
const MAX_SECTION_NAME: usize = 40;

/// Keys are written as [`flatten`] writes them.
pub(crate) struct Object {
    pub(crate) flag: &'static str,
    /// Keys whose last part is the name of their flag.
    flags: &'static [&'static str],
    /// Other keys that act as a flag, each with that flag.
    renamed: &'static [(&'static str, &'static str)],
    /// Keys that have no effect, alone or with all that they hold.
    idle: &'static [&'static str],
    /// What to do about any other key.
    remedy: &'static str,
}

pub(crate) const OBJECTS: &[Object] = &[
    Object {
        flag: "model_init_kwargs",
        flags: &[
            "dtype",
            "torch_dtype",
            "attn_implementation",
            "use_flash_attention_2",
            "experts_implementation",
            "use_kernels",
            "trust_remote_code",
            "use_cache",
            "cache_dir",
            "low_cpu_mem_usage",
            "router_aux_loss_coef",
            "load_in_4bit",
            "load_in_8bit",
            "quantization_config.load_in_4bit",
            "quantization_config.load_in_8bit",
            "quantization_config.bnb_4bit_quant_type",
            "quantization_config.bnb_4bit_use_double_quant",
            "quantization_config.bnb_4bit_compute_dtype",
            "quantization_config.bnb_4bit_quant_storage",
        ],
        renamed: &[
            ("revision", "model_revision"),
            ("_attn_implementation", "attn_implementation"),
            ("token", "use_auth_token"),
        ],
        idle: &["device_map", "max_memory", "offload_folder", "use_safetensors", "tp_plan"],
        remedy: "To change the model, edit config.json in a copy of it",
    },
    Object {
        flag: "ref_model_init_kwargs",
        flags: &[],
        renamed: &[],
        idle: &[
            "dtype",
            "torch_dtype",
            "attn_implementation",
            "use_flash_attention_2",
            "trust_remote_code",
            "use_cache",
            "low_cpu_mem_usage",
            "device_map",
        ],
        remedy: "The reference is the model that the run starts from, so give the key in --model_init_kwargs",
    },
    Object {
        flag: "dataset_kwargs",
        flags: &["skip_prepare_dataset"],
        renamed: &[],
        // TRL no longer reads these either.
        idle: &["add_special_tokens", "append_concat_token"],
        remedy: "TRL reads only skip_prepare_dataset",
    },
    Object {
        flag: "accelerator_config",
        flags: &["split_batches", "dispatch_batches"],
        renamed: &[("gradient_accumulation_kwargs.num_steps", "gradient_accumulation_steps")],
        idle: &[
            "even_batches",
            "use_seedable_sampler",
            "non_blocking",
            "use_configured_state",
            "gradient_accumulation_kwargs",
        ],
        remedy: "transformers' AcceleratorConfig has no such field",
    },
];

impl Object {
    /// Returns the flags that `keys` give, and adds the keys without effect to `idle_keys`. `is_given` tells
    /// which flags have a value already.
    pub(crate) fn unpack(
        &self,
        keys: Map<String, Value>,
        is_given: impl Fn(&Flag) -> bool,
        idle_keys: &mut Vec<String>,
    ) -> Result<Vec<(&'static Flag, Value)>> {
        let mut given = Vec::new();
        let keys = flatten(keys);
        // bitsandbytes' own default is not that of TRL's flag. A type that is given comes later, and wins.
        let is_4bit = keys.get("quantization_config.load_in_4bit") == Some(&Value::Bool(true));
        if is_4bit && !is_given(flags::key::bnb_4bit_quant_type) {
            given.push((&**flags::key::bnb_4bit_quant_type, "fp4".into()));
        }
        for (path, raw) in keys {
            if let Some(flag) = self.flag_of(&path) {
                given.push((flag, raw));
            } else if let Some(idle) = self.idle.iter().find(|idle| is_within(&path, idle)) {
                let name = format!("{idle} in --{}", self.flag);
                if !idle_keys.contains(&name) {
                    idle_keys.push(name);
                }
            } else {
                bail!("the key {path:?} is refused. {}", self.remedy);
            }
        }
        Ok(given)
    }

    fn flag_of(&self, path: &str) -> Option<&'static Flag> {
        match self.renamed.iter().find(|(key, _)| *key == path) {
            Some((_, flag)) => flags::find(flag),
            None if self.flags.contains(&path) => flags::find(path.rsplit('.').next()?),
            None => None,
        }
    }
}

/// Gives each value that is not null a key of its own, such as `optimizer.params.lr`.
pub(crate) fn flatten(keys: Map<String, Value>) -> Map<String, Value> {
    let mut flat = Map::new();
    flatten_into(&mut flat, "", 0, keys);
    flat
}

fn flatten_into(flat: &mut Map<String, Value>, prefix: &str, depth: usize, keys: Map<String, Value>) {
    for (name, value) in keys {
        match value {
            Value::Null => {}
            Value::Object(inner) if depth < MAX_SECTION_DEPTH && name.len() <= MAX_SECTION_NAME => {
                flatten_into(flat, &format!("{prefix}{name}."), depth + 1, inner);
            }
            value => _ = flat.insert(format!("{prefix}{name}"), value),
        }
    }
}

/// Whether `path` is `key`, or lies below it.
pub(crate) fn is_within(path: &str, key: &str) -> bool {
    path.strip_prefix(key).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_that_acts_has_its_flag() {
        for object in OBJECTS {
            assert!(flags::find(object.flag).is_some());
            for key in object.flags.iter().chain(object.renamed.iter().map(|(key, _)| key)) {
                assert!(object.flag_of(key).is_some(), "{key}");
            }
        }
    }
}
