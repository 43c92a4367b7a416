//! The committed parity cases.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::json::read_json;
use super::paths::fixtures;

/// Returns the folder of each case, in the order of their names.
pub(crate) fn parity_cases() -> Result<Vec<PathBuf>> {
    let mut cases = Vec::new();
    for entry in fs::read_dir(fixtures())? {
        let folder = entry?.path();
        if folder.join("expected.json").is_file() {
            cases.push(folder);
        }
    }
    cases.sort();
    Ok(cases)
}

/// Copies a case's model into the new folder `to`, with every dropout probability in its config set to 0.1.
pub(crate) fn copy_model_with_dropout(case: &Path, to: &Path) -> Result<()> {
    fs::create_dir(to)?;
    for file in fs::read_dir(case.join("model"))? {
        let file = file?;
        fs::copy(file.path(), to.join(file.file_name()))?;
    }
    let mut config = read_json(&to.join("config.json"))?;
    let language_model =
        if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    for (name, value) in language_model.as_object_mut().context("config.json is not an object")? {
        if name.ends_with("dropout") || name.ends_with("pdrop") {
            *value = 0.1.into();
        }
    }
    Ok(fs::write(to.join("config.json"), config.to_string())?)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::tools::repository;

    #[test]
    fn every_family_file_has_its_committed_case() {
        let name = |path: &Path| path.file_stem().unwrap().to_owned();
        let files = fs::read_dir(repository().join("interop/reference/cases")).unwrap();
        let described: BTreeSet<_> = files.map(|file| name(&file.unwrap().path())).collect();
        let committed: BTreeSet<_> = parity_cases().unwrap().iter().map(|case| name(case)).collect();
        assert_eq!(described, committed, "run `cargo xtask fixtures FAMILY`");
    }
}
