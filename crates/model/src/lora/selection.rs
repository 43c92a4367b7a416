//! Which modules get an adapter, which train whole and which rows train, by PEFT's rules for names.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::config::{LoraConfig, LoraSource, Modules, Targets, is_named, is_within};
use super::parameters::{self, FORMER_MODULES, short_name};
use super::tie::Tie;
use super::wrapper::confine_to_language_model;
use crate::decoder::Decoder;
use crate::layers::head::{HEAD_MODULE, HEAD_WEIGHT};
use crate::naming::Naming;
use crate::params::adapters::LoraPlan;
use crate::params::{Parameter, Registry, Role};
use crate::spec::ModelSpec;

impl Decoder {
    /// Freezes the model, and adds the adapter that `config` describes in the form of `adapter_config.json`. The
    /// decoder's spec is `spec`, but perhaps no longer tied.
    pub fn with_lora(spec: ModelSpec, config: &Value, source: LoraSource) -> Result<Self> {
        let mut base = Decoder::new(spec);
        let mut config = config.clone();
        rename_head(&base.spec, &mut config);
        let mut lora = LoraConfig::new(&config)?;
        if !matches!(lora.targets, Targets::Given(_)) {
            let names = implied_names(&base, &lora);
            config["target_modules"] = json!(names);
            lora.targets = Targets::Given(Modules::Names(names));
        }
        if base.spec.lora.names_experts_as_modules {
            parameters::convert_former_modules(&base, &lora, &mut config)?;
            lora = LoraConfig::new(&config)?;
        }
        if source == LoraSource::Flags {
            refuse_unmatched(&base, &lora)?;
        }
        let tie = match base.tied_parameter() {
            Some(embedding) => Tie::of(base.parameters[embedding].module(), &lora, source)?,
            None => Tie::Kept,
        };
        if tie != Tie::Kept {
            base.spec.embedding.tied = false;
            base = Decoder::new(base.spec);
        }
        config["fan_in_fan_out"] = base.spec.lora.fan_in_fan_out.into();

        let mut selection = Selection { plan: LoraPlan::default(), config };
        selection.choose_trained(&base, &lora);
        for parameter in parameters::targeted(&base, &lora, source)? {
            selection.plan.adapters.insert(parameter.name.clone(), lora.shape_of(&parameter.name)?);
        }
        selection.choose_adapters(&base, &lora, tie)?;
        selection.choose_tokens(&base, &lora)?;
        let mut decoder =
            Self::declare(base.spec, Registry { lora: Some(selection.plan), ..Registry::default() });
        if decoder.spec.is_wrapped() {
            confine_to_language_model(&mut selection.config, &decoder)?;
        }
        decoder.adapter_config = Some(selection.config);
        Ok(decoder)
    }
}

struct Selection {
    plan: LoraPlan,
    /// The config to save is the one given, with nothing left to defaults.
    config: Value,
}

impl Selection {
    fn choose_trained(&mut self, base: &Decoder, lora: &LoraConfig) {
        let is_saved = |name: &str| lora.saves(name);
        self.plan
            .trained
            .extend(base.parameters.iter().map(|p| p.name.clone()).filter(|name| is_saved(name)));
        let tied = base.tied_parameter().map(|index| &base.parameters[index].name);
        let tied = tied.filter(|name| is_saved(name) || is_saved(HEAD_WEIGHT));
        self.config["ensure_weight_tying"] = tied.is_some().into();
        let Some(tied) = tied else { return };
        self.plan.trained.insert(tied.clone());
        // PEFT restores the tie only if it finds a name that it knows, and it does not know every embedding's.
        if !is_saved(HEAD_WEIGHT) {
            self.config["modules_to_save"] =
                json!([&lora.modules_to_save[..], &[HEAD_MODULE.to_owned()]].concat());
        }
    }

    fn choose_adapters(&mut self, base: &Decoder, lora: &LoraConfig, tie: Tie) -> Result<()> {
        let tables: Vec<usize> = base.vocabulary_tables().collect();
        let frozen = base.parameters.iter().enumerate().filter(|(_, p)| !self.plan.trained.contains(&p.name));
        for (index, parameter) in frozen.filter(|(_, p)| p.name.ends_with(".weight")) {
            let (module, is_table) = (parameter.module(), tables.contains(&index));
            if !(lora.adapts(module, base.layer_of(parameter))
                || is_table && tie == Tie::UntiedWithBothAdapted)
            {
                continue;
            }
            ensure!(
                parameter.role != Role::Router,
                "`{module}` is no linear module; adapt the router with --lora_target_parameters {}",
                short_name(&parameter.name)
            );
            ensure!(
                is_table || parameter.role == Role::Linear,
                "`{module}` cannot have an adapter: only {}, {HEAD_MODULE} and the linear layers can ({}). \
                 --lora_modules_to_save trains a module whole",
                base.spec.embedding.module,
                linear_names(base).join(", ")
            );
            let shape = lora.shape_of(module)?;
            // The embedding's adapter is indexed by element, in 32 bits.
            ensure!(
                parameter.role != Role::Embedding || shape.rank * parameter.shape[0] < u32::MAX as usize,
                "the LoRA rank {} is too high for `{module}`",
                shape.rank
            );
            self.plan.adapters.insert(parameter.name.clone(), shape);
        }
        ensure!(
            !self.plan.adapters.is_empty(),
            "the LoRA targets match no linear layer that is frozen; {} has {}",
            searched_model(base),
            linear_names(base).join(", ")
        );
        Ok(())
    }

    fn choose_tokens(&mut self, base: &Decoder, lora: &LoraConfig) -> Result<()> {
        let tables: Vec<&Parameter> = base.vocabulary_tables().map(|index| &base.parameters[index]).collect();
        let tokens = lora.trainable_tokens(tables[0].module())?;
        for (table, ids) in tables.into_iter().zip(tokens).filter(|(_, ids)| !ids.is_empty()) {
            ensure!(
                !self.plan.trained.contains(&table.name) && !self.plan.adapters.contains_key(&table.name),
                "`{}` trains whole or has an adapter, so it cannot have `trainable_token_indices` as well",
                table.module()
            );
            let (vocab_size, mut seen) = (table.shape[0], BTreeSet::new());
            for &id in ids {
                ensure!(
                    (id as usize) < vocab_size,
                    "the trainable token {id} is outside the model's vocabulary of {vocab_size}"
                );
                ensure!(seen.insert(id), "the trainable token {id} is listed twice");
            }
            self.plan.trainable_tokens.insert(table.name.clone(), ids.to_vec());
        }
        Ok(())
    }
}

/// Says in a message where a name was looked for.
fn searched_model(base: &Decoder) -> &'static str {
    if base.spec.is_wrapped() { "the towers do not train, and the language model" } else { "this model" }
}

/// GPT-NeoX's head is `embed_out` in its files and in transformers 4, and commands still call it so.
fn rename_head(spec: &ModelSpec, config: &mut Value) {
    let released = Naming::Released.rename(spec, HEAD_MODULE);
    for key in ["target_modules", "modules_to_save"] {
        let names = config.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten();
        names.filter(|name| **name == released).for_each(|name| *name = HEAD_MODULE.into());
    }
}

fn last_part(module: &str) -> String {
    module.rsplit('.').next().unwrap_or(module).to_owned()
}

fn linear_names(base: &Decoder) -> Vec<String> {
    let linear = base.parameters.iter().filter(|parameter| parameter.role == Role::Linear);
    let names: BTreeSet<String> = linear.map(|parameter| last_part(parameter.module())).collect();
    names.into_iter().collect()
}

fn implied_names(base: &Decoder, lora: &LoraConfig) -> Vec<String> {
    if let Targets::AllLinear = lora.targets {
        let has_former = base.spec.lora.names_experts_as_modules && base.spec.experts_and_top_k().is_some();
        let former = FORMER_MODULES.iter().filter(|_| has_former).map(|(module, _)| (*module).to_owned());
        return BTreeSet::from_iter(linear_names(base).into_iter().chain(former)).into_iter().collect();
    }
    if base.spec.lora.yields_to_parameters && !lora.target_parameters.is_empty() {
        return Vec::new();
    }
    // A family's defaults cover each kind of layer, and a model may lack a kind.
    let defaults = base.spec.lora.target_modules.iter().filter(|name| has_module(base, name));
    defaults.map(|&name| name.to_owned()).collect()
}

/// Whether a module that has a weight of its own is called `name`.
fn has_module(base: &Decoder, name: &str) -> bool {
    let mut modules = base.parameters.iter().filter_map(|parameter| parameter.name.strip_suffix(".weight"));
    name == HEAD_MODULE || modules.any(|module| is_named(module, name))
}

fn refuse_unmatched(base: &Decoder, lora: &LoraConfig) -> Result<()> {
    let of_experts = match base.spec.experts_and_top_k() {
        Some(_) => ". The experts take --lora_target_parameters experts.gate_up_proj experts.down_proj",
        None => "",
    };
    if let Targets::Given(Modules::Names(names)) = &lora.targets {
        for name in names {
            ensure!(
                has_module(base, name),
                "--lora_target_modules {name} matches no layer; {} has {}, and all-linear alone means them all{of_experts}",
                searched_model(base),
                linear_names(base).join(", ")
            );
        }
    }
    for name in &lora.modules_to_save {
        ensure!(
            name == HEAD_MODULE || base.parameters.iter().any(|parameter| is_within(&parameter.name, name)),
            "--lora_modules_to_save {name} matches no module with weights; {} has {} and {HEAD_MODULE}, for example",
            searched_model(base),
            base.spec.embedding.module
        );
    }
    Ok(())
}
