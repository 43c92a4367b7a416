//! Interprets the SCRIPT of `shardtune launch`. It is only a name: nothing is ever read from it or run.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::flags::key;
use crate::layering::RawFlags;
use crate::values::FlagValues;

const MODULE: &str = "trl.scripts.sft";
const OLD_MODULE: &str = "trl.commands.scripts.sft";
const OLD_SCRIPTS: [&str; 2] = ["examples/scripts/sft.py", "examples/scripts/sft_trainer.py"];
const OLD_DATASET: &str = "timdettmers/openassistant-guanaco";

/// Refuses a script whose work shardtune does not do.
pub fn check(script: &str, launcher_flags: &RawFlags) -> Result<()> {
    let is_sft = match launcher_flags.is_on(key::module) {
        true => script == MODULE || script == OLD_MODULE,
        false => script.ends_with("sft.py") || script.ends_with("sft_trainer.py"),
    };
    ensure!(
        is_sft,
        "cannot launch {script:?}: shardtune runs no Python, and only does the work of TRL's supervised \
         fine-tuning script. Name a SCRIPT that ends in sft.py, or -m {MODULE}, or use `shardtune sft`"
    );
    Ok(())
}

/// Applies the script's own defaults, and returns notes about the script for the user.
pub fn apply(script: &str, values: &mut FlagValues) -> Vec<String> {
    let mut notes = Vec::new();
    let path = Path::new(script);
    if path.is_file() {
        notes.push(format!("the code in {script} is not run; shardtune's own trainer takes its place"));
    }
    let names_data = values.is_given(key::dataset_name) || values.is_given(key::datasets);
    if let Some(old_script) = OLD_SCRIPTS.iter().find(|name| path.ends_with(name) && !names_data) {
        values.set_script_default(key::dataset_name, Some(OLD_DATASET.to_owned()));
        notes.push(format!(
            "no --dataset_name, so the data is {OLD_DATASET}, the old default of {old_script}"
        ));
    }
    notes
}
