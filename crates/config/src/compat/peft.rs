//! From TRL's LoRA flags to the fields of PEFT's config.

use std::collections::BTreeSet;

use crate::Options;
use crate::options::{Lora, LoraField};
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::layering::Settings;

/// Each flag with its field.
const FIELDS: [(&str, &str); 6] = [
    ("lora_r", "r"),
    ("lora_alpha", "lora_alpha"),
    ("lora_dropout", "lora_dropout"),
    ("lora_target_modules", "target_modules"),
    ("lora_modules_to_save", "modules_to_save"),
    ("use_rslora", "use_rslora"),
];

const TOKENS_FLAG: &str = "lora_trainable_token_indices";

pub fn options(settings: &Settings) -> Result<Option<Lora>> {
    let adapter = settings.get::<Option<String>>("adapter_name_or_path")?.filter(|name| !name.is_empty());
    if !settings.get::<bool>("use_peft")? {
        if adapter.is_none() {
            return Ok(None);
        }
        ensure!(
            settings.layer("use_peft").is_none(),
            "--adapter_name_or_path cannot go with --use_peft false"
        );
    }
    let mut fields = Vec::new();
    for (flag, name) in
        FIELDS.into_iter().filter(|(flag, _)| adapter.is_none() || settings.layer(flag).is_some())
    {
        let value = match settings.get(flag)? {
            // As in TRL, one target that is no plain name is all-linear or a regular expression.
            Value::Array(mut words)
                if name == "target_modules" && words.len() == 1 && !is_name(&words[0]) =>
            {
                words.remove(0)
            }
            // PEFT declares alpha an integer, and some readers of its files insist.
            Value::Number(number) if let Some(whole) = number.to_string().strip_suffix(".0") => {
                whole.parse()?
            }
            value => value,
        };
        fields.push(LoraField { flag: flag.to_owned(), name: name.to_owned(), value });
    }
    Ok(Some(Lora { adapter, fields, trainable_tokens: trainable_tokens(settings)? }))
}

/// `None` for `auto`.
fn trainable_tokens(settings: &Settings) -> Result<Option<Vec<u32>>> {
    let words = settings.get::<Option<Vec<String>>>(TOKENS_FLAG)?.unwrap_or_default();
    match &words[..] {
        [word] if word.eq_ignore_ascii_case("auto") => return Ok(None),
        [word] if word.eq_ignore_ascii_case("none") => return Ok(Some(Vec::new())),
        _ => {}
    }
    let id = |word: &String| {
        let id = word.parse().ok();
        id.with_context(|| format!("--{TOKENS_FLAG} takes auto, none or token ids, and {word} is no id"))
    };
    let ids = words.iter().map(id).collect::<Result<BTreeSet<u32>>>()?;
    Ok(Some(ids.into_iter().collect()))
}

fn is_name(word: &Value) -> bool {
    word.as_str().is_some_and(|word| word.chars().all(|c| c.is_alphanumeric() || "_.".contains(c)))
}

pub fn note(settings: &Settings, options: &Options) -> Option<String> {
    let mut flags = FIELDS.into_iter().map(|(flag, _)| flag).chain([TOKENS_FLAG]);
    let flag = flags.find(|flag| options.lora.is_none() && settings.layer(flag).is_some())?;
    Some(format!("--{flag} has no effect without --use_peft: every weight is tuned"))
}
