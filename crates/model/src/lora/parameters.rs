//! `target_parameters`: adapters on weights that are no linear module's, as a router's and the experts' are not.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::config::{LoraConfig, LoraSource, Modules, Targets, is_named};
use crate::decoder::Decoder;
use crate::mixers::moe::{DOWN, GATE_UP};
use crate::params::{Parameter, Role};

/// The modules that Qwen3-MoE had in transformers 4, each with the parameter that holds its weight now.
pub(super) const FORMER_MODULES: [(&str, &str); 4] =
    [("gate", "gate.weight"), ("gate_proj", GATE_UP), ("up_proj", GATE_UP), ("down_proj", DOWN)];

fn is_of_moe(parameter: &Parameter) -> bool {
    matches!(parameter.role, Role::Router | Role::Experts)
}

/// Rewrites targets that name [`FORMER_MODULES`] as PEFT does. Gate and up share one adapter, of twice the rank.
pub(super) fn convert_former_modules(base: &Decoder, lora: &LoraConfig, config: &mut Value) -> Result<()> {
    let (mut modules, mut parameters) = (Vec::new(), BTreeSet::from_iter(lora.target_parameters.clone()));
    let mut halves = BTreeSet::new();
    for name in spelt_out(base, lora)? {
        let former = FORMER_MODULES.iter().find(|(module, _)| is_named(&name, module));
        let renamed =
            former.map(|(module, parameter)| format!("{}{parameter}", &name[..name.len() - module.len()]));
        let renamed =
            renamed.filter(|name| base.parameters.iter().any(|p| is_of_moe(p) && is_named(&p.name, name)));
        // A dense layer has modules of the same names.
        let is_linear = base.parameters.iter().any(|p| p.role == Role::Linear && is_named(p.module(), &name));
        if let Some(&(module, GATE_UP)) = former
            && renamed.is_some()
        {
            halves.insert(module);
        }
        if is_linear || renamed.is_none() {
            modules.push(name);
        }
        parameters.extend(renamed);
    }
    ensure!(
        halves.len() != 1,
        "the experts' gate_proj and up_proj are one tensor, and share an adapter; name both in --lora_target_modules"
    );
    if !halves.is_empty() {
        let pattern = format!(r".*\.{GATE_UP}");
        config["rank_pattern"][&pattern] = lora.rank.default.saturating_mul(2).into();
        let alpha = 2.0 * lora.alpha.default;
        config["alpha_pattern"][&pattern] =
            if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) };
    }
    config["target_modules"] = json!(modules);
    if !parameters.is_empty() {
        config["target_parameters"] = json!(parameters);
    }
    Ok(())
}

/// Returns the targets as names. PEFT keeps only the last part of what a regular expression matches, and so adapts
/// layers that it does not match; full names mean the same to PEFT as to us. An expression may also count the experts, as
/// their former names did.
fn spelt_out(base: &Decoder, lora: &LoraConfig) -> Result<Vec<String>> {
    if let Targets::Given(Modules::Names(names)) = &lora.targets {
        return Ok(names.clone());
    }
    let mut modules = BTreeSet::new();
    for parameter in &base.parameters {
        let module = parameter.module();
        if parameter.name.ends_with(".weight") && lora.targets(module) {
            modules.insert(module.to_owned());
        }
        let Some(experts) = parameter.experts() else { continue };
        for (former, _) in FORMER_MODULES.iter().filter(|(_, name)| is_named(&parameter.name, name)) {
            let name = format!("{module}.{former}");
            let matched =
                (0..experts).filter(|expert| lora.targets(&format!("{module}.{expert}.{former}"))).count();
            ensure!(
                matched == 0 || matched == experts,
                "--lora_target_modules matches {matched} of the {experts} experts in `{module}`, which share one \
                 adapter; match all of them or none"
            );
            if matched > 0 || lora.targets(&name) {
                modules.insert(name);
            }
        }
    }
    Ok(Vec::from_iter(modules))
}

/// Returns the parameters that `target_parameters` names.
pub(super) fn targeted<'a>(
    base: &'a Decoder,
    lora: &LoraConfig,
    source: LoraSource,
) -> Result<Vec<&'a Parameter>> {
    let choices = || {
        let of_moe = base.parameters.iter().filter(|parameter| is_of_moe(parameter));
        let names: BTreeSet<_> = of_moe.map(|parameter| short_name(&parameter.name)).collect();
        Vec::from_iter(names.into_iter().chain(["the weights of linear layers"])).join(", ")
    };
    if source == LoraSource::Flags {
        for name in &lora.target_parameters {
            ensure!(
                base.parameters.iter().any(|parameter| is_named(&parameter.name, name)),
                "--lora_target_parameters {name} matches no parameter; the choices are {}",
                choices()
            );
        }
    }
    let targeted: Vec<_> = base.parameters.iter().filter(|p| lora.targets_parameter(&p.name)).collect();
    for parameter in &targeted {
        let name = &parameter.name;
        ensure!(
            is_of_moe(parameter) || parameter.role == Role::Linear && !base.spec.lora.fan_in_fan_out,
            "`{name}` cannot be among --lora_target_parameters; the choices are {}",
            choices()
        );
        ensure!(
            !(name.ends_with(".weight") && lora.targets(parameter.module())),
            "`{name}` is in both --lora_target_modules and --lora_target_parameters; leave it out of one"
        );
        ensure!(
            !lora.saves(name),
            "`{name}` is both to have an adapter and to train whole; leave it out of the targets or of \
             --lora_modules_to_save"
        );
        ensure!(
            !lora.use_dora,
            "PEFT has no DoRA for `{}`, which it adapts as a parameter; leave out --use_dora, or target only modules",
            short_name(name)
        );
        let remedy = match source {
            LoraSource::Flags => "give --lora_dropout 0",
            LoraSource::File => "set lora_dropout to 0 in its adapter_config.json",
        };
        ensure!(
            lora.dropout == 0.0,
            "an adapter on `{}` can have no dropout, and PEFT would not load it; {remedy}",
            short_name(name)
        );
    }
    Ok(targeted)
}

/// Returns the last two parts of a parameter's name.
pub(super) fn short_name(name: &str) -> &str {
    name.rmatch_indices('.').nth(1).map_or(name, |(dot, _)| &name[dot + 1..])
}
