//! Which modules get an adapter, which train whole and which rows train, by PEFT's rules for names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::config::{LoraConfig, Modules, Targets, is_named, is_within};
use super::tie::Tie;
use super::{HEAD, LoraSource};
use crate::params::Role;
use crate::spec::QkvNames;
use crate::{Decoder, HEAD_WEIGHT, ModelSpec, Parameter};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AdapterShape {
    pub(crate) rank: usize,
    pub(crate) scale: f32,
    pub(crate) dropout: f32,
}

pub(crate) struct Selection {
    /// By the name of the weight.
    pub(crate) adapters: BTreeMap<String, AdapterShape>,
    /// The parameters of the base that are not frozen.
    pub(crate) trained: BTreeSet<String>,
    /// The tokens whose rows train, by the name of a frozen table.
    pub(crate) trainable_tokens: BTreeMap<String, Vec<u32>>,
    /// The config to save: the one given, with nothing left to defaults.
    pub(crate) config: Value,
}

impl Selection {
    /// Also returns the model to which it applies: `model`, but perhaps no longer tied.
    pub(crate) fn new(model: ModelSpec, config: &Value, origin: LoraSource) -> Result<(Self, ModelSpec)> {
        let (mut base, mut settings, mut config) =
            (Decoder::new(model), LoraConfig::new(config)?, config.clone());
        if !matches!(settings.targets, Targets::Given(_)) {
            let names = implied_names(&base, &settings.targets);
            config["target_modules"] = json!(names);
            settings.targets = Targets::Given(Modules::Names(names));
        }
        if origin == LoraSource::Flags {
            refuse_unmatched(&base, &settings)?;
        }
        let tie = match base.tied_parameter() {
            Some(embedding) => Tie::of(base.parameters[embedding].module(), &settings, origin)?,
            None => Tie::Kept,
        };
        if tie != Tie::Kept {
            base = Decoder::new(ModelSpec { tied: false, ..base.spec });
        }
        config["fan_in_fan_out"] = base.spec.names.input_major.into();
        let (adapters, trained, trainable_tokens) = Default::default();
        let mut selection = Self { adapters, trained, trainable_tokens, config };
        selection.choose_trained(&base, &settings);
        selection.choose_adapters(&base, &settings, tie)?;
        selection.choose_tokens(&base, &settings)?;
        Ok((selection, base.spec))
    }

    fn choose_trained(&mut self, base: &Decoder, settings: &LoraConfig) {
        let is_saved = |name: &str| settings.saves(name);
        self.trained.extend(base.parameters.iter().map(|p| p.name.clone()).filter(|name| is_saved(name)));
        let tied = base.tied_parameter().map(|index| &base.parameters[index].name);
        let tied = tied.filter(|name| is_saved(name) || is_saved(HEAD_WEIGHT));
        self.config["ensure_weight_tying"] = tied.is_some().into();
        let Some(tied) = tied else { return };
        self.trained.insert(tied.clone());
        // PEFT restores the tie only if it finds a name that it knows, and it does not know every embedding's.
        if !is_saved(HEAD_WEIGHT) {
            self.config["modules_to_save"] = json!([&settings.saved[..], &[HEAD.to_owned()]].concat());
        }
    }

    fn choose_adapters(&mut self, base: &Decoder, settings: &LoraConfig, tie: Tie) -> Result<()> {
        let in_chosen_block = |Parameter { unit, .. }: &Parameter| {
            settings.blocks.is_empty()
                || (1..=base.blocks.len()).contains(unit) && settings.blocks.contains(&(unit - 1))
        };
        let tables: Vec<usize> = base.vocabulary_tables().collect();
        let frozen = base.parameters.iter().enumerate().filter(|(_, p)| !self.trained.contains(&p.name));
        for (index, parameter) in frozen.filter(|(_, p)| p.name.ends_with(".weight") && in_chosen_block(p)) {
            let (module, is_table) = (parameter.module(), tables.contains(&index));
            if !(settings.targets(module) || is_table && tie == Tie::PartedWithBothAdapted) {
                continue;
            }
            ensure!(
                is_table || parameter.role == Role::Projection,
                "`{module}` cannot have an adapter: only {}, {HEAD} and the linear layers can ({}). \
                 --lora_modules_to_save trains a module whole",
                base.spec.names.tokens,
                linear_names(base).join(", ")
            );
            let shape = settings.shape_of(module)?;
            // The embedding's adapter is indexed by element, in 32 bits.
            ensure!(
                parameter.role != Role::Table || shape.rank * parameter.shape[0] < u32::MAX as usize,
                "the LoRA rank {} is too high for `{module}`",
                shape.rank
            );
            self.adapters.insert(parameter.name.clone(), shape);
        }
        ensure!(
            !self.adapters.is_empty(),
            "the LoRA targets match no linear layer that is frozen; this model has {}",
            linear_names(base).join(", ")
        );
        Ok(())
    }

    fn choose_tokens(&mut self, base: &Decoder, settings: &LoraConfig) -> Result<()> {
        let tables: Vec<&Parameter> = base.vocabulary_tables().map(|index| &base.parameters[index]).collect();
        let tokens = settings.trainable_tokens(tables[0].module())?;
        for (table, ids) in tables.into_iter().zip(tokens).filter(|(_, ids)| !ids.is_empty()) {
            ensure!(
                !self.trained.contains(&table.name) && !self.adapters.contains_key(&table.name),
                "`{}` trains whole or has an adapter, so it cannot have `trainable_token_indices` as well",
                table.module()
            );
            let (vocabulary, mut seen) = (table.shape[0], BTreeSet::new());
            for &id in ids {
                ensure!(
                    (id as usize) < vocabulary,
                    "the trainable token {id} is outside the model's vocabulary of {vocabulary}"
                );
                ensure!(seen.insert(id), "the trainable token {id} is listed twice");
            }
            self.trainable_tokens.insert(table.name.clone(), ids.to_vec());
        }
        Ok(())
    }
}

fn last_part(module: &str) -> String {
    module.rsplit('.').next().unwrap_or(module).to_owned()
}

fn linear_names(base: &Decoder) -> Vec<String> {
    let linear = base.parameters.iter().filter(|parameter| parameter.role == Role::Projection);
    let names: BTreeSet<String> = linear.map(|parameter| last_part(parameter.module())).collect();
    names.into_iter().collect()
}

fn implied_names(base: &Decoder, targets: &Targets) -> Vec<String> {
    match (targets, &base.spec.names.qkv) {
        (Targets::AllLinear, _) => linear_names(base),
        (_, QkvNames::Separate([query, _, value])) => vec![last_part(query), last_part(value)],
        (_, QkvNames::Fused(name)) => vec![last_part(name)],
    }
}

fn refuse_unmatched(base: &Decoder, settings: &LoraConfig) -> Result<()> {
    if let Targets::Given(Modules::Names(names)) = &settings.targets {
        for name in names {
            ensure!(
                name == HEAD || base.parameters.iter().any(|parameter| is_named(parameter.module(), name)),
                "--lora_target_modules {name} matches no layer; this model has {}, and all-linear alone means them all",
                linear_names(base).join(", ")
            );
        }
    }
    for name in &settings.saved {
        ensure!(
            name == HEAD || base.parameters.iter().any(|parameter| is_within(&parameter.name, name)),
            "--lora_modules_to_save {name} matches no module with weights, such as {} or {HEAD}",
            base.spec.names.tokens
        );
    }
    Ok(())
}
