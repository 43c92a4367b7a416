//! Which modules get an adapter, and which train whole, by PEFT's rules for names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Origin;
use super::settings::{Modules, Settings, Targets, is_named};
use crate::description::QkvNames;
use crate::parameters::Role;
use crate::{Decoder, HEAD_WEIGHT, Parameter};

const HEAD: &str = "lm_head";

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
    /// The config to save: the one given, with nothing left to defaults.
    pub(crate) config: Value,
}

impl Selection {
    /// `base` has no adapters.
    pub(crate) fn new(base: &Decoder, config: &Value, origin: Origin) -> Result<Self> {
        let (settings, mut config) = (Settings::new(config)?, config.clone());
        let targets = match &settings.targets {
            Targets::Given(targets) => targets,
            implied => {
                let names = implied_names(base, implied);
                config["target_modules"] = json!(names);
                &Modules::Names(names)
            }
        };
        let mut selection = Self { adapters: BTreeMap::new(), trained: BTreeSet::new(), config };
        if origin == Origin::Flags {
            refuse_unmatched(base, targets, &settings.saved)?;
        }
        selection.choose_trained(base, &settings)?;
        selection.choose_adapters(base, targets, &settings)?;
        selection.config["fan_in_fan_out"] = base.description.names.input_major.into();
        Ok(selection)
    }

    fn choose_trained(&mut self, base: &Decoder, settings: &Settings) -> Result<()> {
        let is_saved = |name: &str| settings.saved.iter().any(|saved| is_within(name, saved));
        self.trained.extend(base.parameters.iter().map(|p| p.name.clone()).filter(|name| is_saved(name)));
        let tied = base.tied_parameter().map(|index| &base.parameters[index].name);
        let tied = tied.filter(|name| is_saved(name) || is_saved(HEAD_WEIGHT));
        self.config["ensure_weight_tying"] = tied.is_some().into();
        let Some(tied) = tied else { return Ok(()) };
        ensure!(
            settings.keeps_tie,
            "`modules_to_save` parts the head from the embedding, which this model ties, since \
             `ensure_weight_tying` is not set; only adapters that keep the tie can be used"
        );
        self.trained.insert(tied.clone());
        // PEFT restores the tie only if it finds a name that it knows, and it does not know every embedding's.
        if !is_saved(HEAD_WEIGHT) {
            self.config["modules_to_save"] = json!([&settings.saved[..], &[HEAD.to_owned()]].concat());
        }
        Ok(())
    }

    fn choose_adapters(&mut self, base: &Decoder, targets: &Modules, settings: &Settings) -> Result<()> {
        let is_chosen = |module: &str| {
            targets.hold(module) && !settings.excluded.as_ref().is_some_and(|excluded| excluded.hold(module))
        };
        let in_chosen_block = |Parameter { unit, .. }: &Parameter| {
            settings.blocks.is_empty()
                || (1..=base.blocks.len()).contains(unit) && settings.blocks.contains(&(unit - 1))
        };
        let refusal = |module| {
            format!(
                "`{module}` cannot have an adapter: only the linear layers before the head can ({}). \
                 --lora_modules_to_save trains a module whole",
                linear_names(base).join(", ")
            )
        };
        ensure!(base.tied_parameter().is_none() || !is_chosen(HEAD), refusal(HEAD));
        for parameter in base.parameters.iter().filter(|p| !self.trained.contains(&p.name)) {
            let module = module_of(parameter);
            if parameter.name.ends_with(".weight") && is_chosen(module) && in_chosen_block(parameter) {
                ensure!(parameter.role == Role::Projection, refusal(module));
                self.adapters.insert(parameter.name.clone(), settings.shape_of(module)?);
            }
        }
        ensure!(
            !self.adapters.is_empty(),
            "the LoRA targets match no linear layer that is frozen; this model has {}",
            linear_names(base).join(", ")
        );
        Ok(())
    }
}

fn module_of(parameter: &Parameter) -> &str {
    parameter.name.rsplit_once('.').map_or("", |(module, _)| module)
}

fn last_part(module: &str) -> String {
    module.rsplit('.').next().unwrap_or(module).to_owned()
}

/// Whether a parameter lies anywhere inside a module that is called `name`.
fn is_within(parameter: &str, name: &str) -> bool {
    parameter.match_indices('.').any(|(end, _)| is_named(&parameter[..end], name))
}

fn linear_names(base: &Decoder) -> Vec<String> {
    let linear = base.parameters.iter().filter(|parameter| parameter.role == Role::Projection);
    let names: BTreeSet<String> = linear.map(|parameter| last_part(module_of(parameter))).collect();
    names.into_iter().collect()
}

fn implied_names(base: &Decoder, targets: &Targets) -> Vec<String> {
    match (targets, &base.description.names.qkv) {
        (Targets::AllLinear, _) => linear_names(base),
        (_, QkvNames::Separate([query, _, value])) => vec![last_part(query), last_part(value)],
        (_, QkvNames::Fused(name)) => vec![last_part(name)],
    }
}

fn refuse_unmatched(base: &Decoder, targets: &Modules, saved: &[String]) -> Result<()> {
    if let Modules::Names(names) = targets {
        for name in names {
            ensure!(
                name == HEAD || base.parameters.iter().any(|parameter| is_named(module_of(parameter), name)),
                "--lora_target_modules {name} matches no layer; this model has {}, and all-linear alone means them all",
                linear_names(base).join(", ")
            );
        }
    }
    for name in saved {
        ensure!(
            name == HEAD || base.parameters.iter().any(|parameter| is_within(&parameter.name, name)),
            "--lora_modules_to_save {name} matches no module with weights, such as {} or {HEAD}",
            base.description.names.tokens
        );
    }
    Ok(())
}
