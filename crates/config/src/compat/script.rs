//! The SCRIPT of `shardtune launch`. It is only a name: nothing is ever read from it or run.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::layering::Settings;

const MODULE: &str = "trl.scripts.sft";
const OLD_SCRIPT: &str = "examples/scripts/sft.py";
const OLD_DATASET: &str = "timdettmers/openassistant-guanaco";

/// Refuses a script whose work is not ours.
pub fn check(script: &str, is_module: bool) -> Result<()> {
    ensure!(
        if is_module { script == MODULE } else { script.ends_with("sft.py") },
        "cannot launch {script:?}: shardtune runs no Python, and only does the work of TRL's supervised \
         fine-tuning script. Name a SCRIPT that ends in sft.py, or -m {MODULE}, or use `shardtune sft`"
    );
    Ok(())
}

/// Brings in the script's own defaults, and returns what the user should know about it.
pub fn apply(script: &str, settings: &mut Settings) -> Vec<String> {
    let mut notes = Vec::new();
    let path = Path::new(script);
    if path.is_file() {
        notes.push(format!("the code in {script} is not run; shardtune's own trainer takes its place"));
    }
    if path.ends_with(OLD_SCRIPT) && settings.layer("dataset_name").or(settings.layer("datasets")).is_none() {
        settings.set_script_default("dataset_name", OLD_DATASET);
        notes.push(format!(
            "no --dataset_name, so the data is {OLD_DATASET}, the old default of {OLD_SCRIPT}"
        ));
    }
    notes
}
