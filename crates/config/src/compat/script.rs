//! Interprets the SCRIPT of `shardtune launch`. It is only a name: nothing is ever read from it or run.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::Method;
use crate::flags::{Flag, key};
use crate::values::FlagValues;

/// The packages in which TRL has kept its scripts.
const PACKAGES: [&str; 2] = ["trl.scripts.", "trl.commands.scripts."];
/// These words make a script another method's, which generates the answers that it trains on.
const ON_POLICY_WORDS: [&str; 3] = ["online", "iterative", "async"];
/// Scripts that once had a default data set, each with that data set.
const OLD_DATASETS: [(&str, &str); 4] = [
    ("examples/scripts/sft.py", "timdettmers/openassistant-guanaco"),
    ("examples/scripts/sft_trainer.py", "timdettmers/openassistant-guanaco"),
    ("examples/scripts/dpo.py", "Anthropic/hh-rlhf"),
    ("examples/scripts/kto.py", "trl-lib/kto-mix-14k"),
];

/// Returns the method whose work the script does, and refuses any other script.
pub fn method(script: &str, launcher_flags: &[(&Flag, Value)]) -> Result<Method> {
    key::module.mark_read();
    let is_module = launcher_flags
        .iter()
        .any(|(flag, raw)| flag.name == key::module.name && flag.validate(raw).is_ok_and(|on| on == true));
    let method = if is_module { method_of_module(script) } else { method_of_file(script) };
    method.with_context(|| {
        format!(
            "cannot launch {script:?}: shardtune runs no Python, and only does the work of TRL's sft.py, dpo.py and \
             kto.py. Name one of those as SCRIPT, or a module such as -m trl.scripts.dpo, or use `shardtune sft`, \
             `dpo` or `kto`"
        )
    })
}

fn method_of_module(module: &str) -> Option<Method> {
    Method::named(PACKAGES.iter().find_map(|package| module.strip_prefix(package))?)
}

fn method_of_file(path: &str) -> Option<Method> {
    let stem = path.rsplit('/').next()?.strip_suffix(".py")?;
    let stem = stem.strip_suffix("_trainer").unwrap_or(stem);
    if stem.ends_with("sft") {
        return Some(Method::Sft);
    }
    // The last word must match whole, since sdpo.py, tdpo.py and others are methods of their own.
    let words: Vec<_> = stem.split(['_', '-', '.']).collect();
    let is_on_policy = words.iter().any(|word| ON_POLICY_WORDS.contains(word));
    Method::named(words.last()?).filter(|_| !is_on_policy)
}

/// Applies the script's own defaults, and returns notes about the script for the user.
pub fn apply(script: &str, values: &mut FlagValues) -> Vec<String> {
    let mut notes = Vec::new();
    let path = Path::new(script);
    if path.is_file() {
        notes.push(format!("the code in {script} is not run; shardtune's own trainer takes its place"));
    }
    let names_data = values.is_given(key::dataset_name) || values.is_given(key::datasets);
    if let Some((old_script, dataset)) =
        OLD_DATASETS.iter().find(|(name, _)| path.ends_with(name) && !names_data)
    {
        values.set_script_default(key::dataset_name, Some((*dataset).to_owned()));
        notes.push(format!("no --dataset_name, so the data is {dataset}, the old default of {old_script}"));
    }
    notes
}
