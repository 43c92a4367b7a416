//! Maps TRL's LoRA flags to the fields of PEFT's `LoraConfig`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::flags::{Flag, Key, key};
use crate::options::{Lora, LoraField, Options};
use crate::values::FlagValues;

/// Returns the flags that describe an adapter, and so mean nothing in full fine-tuning.
pub fn lora_flags() -> [&'static Flag; 9] {
    [
        key::lora_r,
        key::lora_alpha,
        key::lora_dropout,
        key::lora_target_modules,
        key::lora_target_parameters,
        key::lora_modules_to_save,
        key::use_rslora,
        key::use_dora,
        key::lora_trainable_token_indices,
    ]
}

pub(crate) fn lora(values: &FlagValues) -> Result<Option<Lora>> {
    let adapter = values.get(key::adapter_name_or_path).filter(|name| !name.is_empty());
    if !values.get(key::use_peft) {
        if adapter.is_none() {
            return Ok(None);
        }
        ensure!(!values.is_given(key::use_peft), "--adapter_name_or_path cannot go with --use_peft false");
    }
    let fields = [
        field(values, key::lora_r, "r"),
        field(values, key::lora_alpha, "lora_alpha"),
        field(values, key::lora_dropout, "lora_dropout"),
        field(values, key::lora_target_modules, "target_modules"),
        field(values, key::lora_target_parameters, "target_parameters"),
        field(values, key::lora_modules_to_save, "modules_to_save"),
        field(values, key::use_rslora, "use_rslora"),
        field(values, key::use_dora, "use_dora"),
    ];
    // An existing adapter has its own config, which a flag's default must not contradict.
    let fields = fields.into_iter().filter(|(is_given, _)| adapter.is_none() || *is_given);
    let fields = fields.map(|(_, field)| field).collect();
    Ok(Some(Lora { adapter, fields, trainable_tokens: trainable_tokens(values)? }))
}

/// Returns whether the user gave the flag, and the field `name` that it sets.
fn field<T>(values: &FlagValues, key: &Key<T>, name: &str) -> (bool, LoraField) {
    let value = match values.get_json(key) {
        // As in TRL, a single target that is not a module's name is all-linear or a regular expression.
        Value::Array(mut words)
            if name == "target_modules" && words.len() == 1 && !is_module_name(&words[0]) =>
        {
            words.remove(0)
        }
        // PEFT declares alpha an integer, and some readers of its files insist on one.
        Value::Number(number)
            if let Some(Ok(whole)) = number.to_string().strip_suffix(".0").map(str::parse) =>
        {
            whole
        }
        value => value,
    };
    (values.is_given(key), LoraField { flag: key.name.to_owned(), name: name.to_owned(), value })
}

fn is_module_name(word: &Value) -> bool {
    word.as_str().is_some_and(|word| word.chars().all(|c| c.is_alphanumeric() || "_.".contains(c)))
}

/// Returns `None` for `auto`.
fn trainable_tokens(values: &FlagValues) -> Result<Option<Vec<u32>>> {
    let words = values.get(key::lora_trainable_token_indices);
    match &words[..] {
        [word] if word.eq_ignore_ascii_case("auto") => return Ok(None),
        [word] if word.eq_ignore_ascii_case("none") => return Ok(Some(Vec::new())),
        _ => {}
    }
    let id = |word: &String| {
        word.parse().ok().with_context(|| {
            format!("--lora_trainable_token_indices takes auto, none or token ids, and {word} is no id")
        })
    };
    let ids = words.iter().map(id).collect::<Result<BTreeSet<u32>>>()?;
    Ok(Some(ids.into_iter().collect()))
}

pub(crate) fn note(values: &FlagValues, options: &Options) -> Option<String> {
    let unused = lora_flags().into_iter().find(|flag| options.lora.is_none() && values.is_given(flag))?;
    Some(format!("--{} has no effect without --use_peft: every weight is tuned", unused.name))
}
