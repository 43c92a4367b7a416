//! An adapter's config for a multimodal model, in which a short name such as `q_proj` also matches the towers, and
//! whose modules have had several names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::config::{LoraConfig, Targets, is_named};

use crate::decoder::Decoder;
use crate::layers::head::{HEAD_MODULE, HEAD_WEIGHT};
use crate::naming::Naming;

impl Decoder {
    /// Returns the config that adapts this model as `config` adapts one whose modules follow `naming`.
    pub fn renamed_adapter_config(&self, config: &Value, naming: Naming) -> Result<Value> {
        let mut renamed = config.clone();
        if naming == Naming::InMemory {
            return Ok(renamed);
        }
        let lora = LoraConfig::new(config)?;
        let theirs = |module: &str| naming.rename(&self.spec, module);
        let weights = self.parameters.iter().filter(|parameter| parameter.name.ends_with(".weight"));
        let mut layers = BTreeMap::from_iter(weights.map(|weight| (weight.module(), self.layer_of(weight))));
        layers.insert(HEAD_MODULE, None);
        let mut modules = Vec::from_iter(layers.keys().copied());
        if let Targets::Given(_) = lora.targets {
            modules.retain(|module| lora.adapts(&theirs(module), layers[module]));
            set_targets(&mut renamed, json!(modules));
        }
        set_saved_modules(&mut renamed, self, &lora.modules_to_save, naming);

        let names = self.parameters.iter().map(|parameter| parameter.name.as_str());
        let parameters: Vec<&str> = names.filter(|name| lora.targets_parameter(&theirs(name))).collect();
        if !lora.target_parameters.is_empty() {
            renamed["target_parameters"] = json!(parameters);
        }

        let (mut ranks, mut alphas) = (Map::new(), Map::new());
        for module in modules.into_iter().chain(parameters) {
            let name = theirs(module);
            ranks.extend(lora.rank.exception(&name).map(|rank| (module.to_owned(), rank.into())));
            alphas.extend(lora.alpha.exception(&name).map(|alpha| (module.to_owned(), alpha.into())));
        }
        renamed["rank_pattern"] = ranks.into();
        renamed["alpha_pattern"] = alphas.into();

        if let Value::Object(by_module) = &mut renamed["trainable_token_indices"] {
            let embedding = self.vocabulary_tables().take(1).map(|table| self.parameters[table].module());
            for table in embedding.chain([HEAD_MODULE]) {
                let key = by_module.keys().find(|key| is_named(&theirs(table), key)).cloned();
                if let Some(ids) = key.and_then(|key| by_module.shift_remove(&key)) {
                    by_module.insert(table.to_owned(), ids);
                }
            }
        }
        Ok(renamed)
    }
}

/// Spells out the `config` of `adapted`, so that it matches nothing in the towers.
pub(super) fn confine_to_language_model(config: &mut Value, adapted: &Decoder) -> Result<()> {
    let lora = LoraConfig::new(config)?;
    let pattern = target_pattern(adapted, &lora);
    set_targets(config, if pattern.is_empty() { json!([]) } else { pattern.into() });
    set_saved_modules(config, adapted, &lora.modules_to_save, Naming::InMemory);
    if !lora.target_parameters.is_empty() {
        let names = adapted.adapters.iter().map(|adapter| &adapted.parameters[adapter.weight].name);
        config["target_parameters"] = names.filter(|name| lora.targets_parameter(name)).cloned().collect();
    }
    Ok(())
}

/// The `targets` are exact, so the fields that would narrow them go.
fn set_targets(config: &mut Value, targets: Value) {
    config["target_modules"] = targets;
    if let Some(fields) = config.as_object_mut() {
        for key in ["exclude_modules", "layers_to_transform", "layers_pattern"] {
            fields.shift_remove(key);
        }
    }
}

/// Lists by its full name each outermost module that one of `names` matches under `naming`.
fn set_saved_modules(config: &mut Value, decoder: &Decoder, names: &[String], naming: Naming) {
    if names.is_empty() {
        return;
    }
    let is_saved = |module: &&str| {
        let module = naming.rename(&decoder.spec, module);
        names.iter().any(|name| is_named(&module, name))
    };
    let of_base = decoder.parameters.iter().filter(|parameter| parameter.is_of_base());
    let parameters = of_base.map(|parameter| parameter.name.as_str()).chain([HEAD_WEIGHT]);
    let saved: BTreeSet<&str> = parameters
        .filter_map(|name| name.match_indices('.').map(|(end, _)| &name[..end]).find(is_saved))
        .collect();
    config["modules_to_save"] = json!(saved);
}

/// Returns a regular expression that matches the full names of the adapted modules, and no other.
fn target_pattern(decoder: &Decoder, lora: &LoraConfig) -> String {
    let layers = format!("{}.{}.", decoder.spec.base_module, decoder.spec.layers_module);
    let mut adapted: BTreeSet<usize> = decoder.adapters.iter().map(|adapter| adapter.weight).collect();
    adapted.retain(|&index| !lora.targets_parameter(&decoder.parameters[index].name));
    let mut alternatives = Vec::new();
    // For each module of a layer, these are the layers in which it has an adapter, and whether any has none.
    let mut by_module: BTreeMap<&str, (Vec<&str>, bool)> = BTreeMap::new();
    for (index, parameter) in decoder.parameters.iter().enumerate() {
        let Some(module) = parameter.name.strip_suffix(".weight") else { continue };
        match module.strip_prefix(&layers).and_then(|rest| rest.split_once('.')) {
            Some((layer, inner)) if adapted.contains(&index) => {
                by_module.entry(inner).or_default().0.push(layer)
            }
            Some((_, inner)) => by_module.entry(inner).or_default().1 = true,
            None if adapted.contains(&index) => alternatives.push(regex::escape(module)),
            None => {}
        }
    }
    let mut by_layers: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (inner, (chosen, skips_some)) in by_module.into_iter().filter(|(_, (chosen, _))| !chosen.is_empty()) {
        let numbers = if skips_some { format!("({})", chosen.join("|")) } else { r"\d+".to_owned() };
        by_layers.entry(numbers).or_default().push(regex::escape(inner));
    }
    for (numbers, inner) in by_layers {
        alternatives.push(format!(r"{}{numbers}\.({})", regex::escape(&layers), inner.join("|")));
    }
    alternatives.join("|")
}
