//! Folders that `datasets` wrote with `save_to_disk`.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Splits;
use super::patterns::join;
use super::tree::FileTree;

#[derive(Deserialize)]
struct DatasetDict {
    splits: Vec<String>,
}

#[derive(Deserialize)]
struct State {
    #[serde(rename = "_data_files")]
    files: Vec<Shard>,
    /// Early versions of `datasets` stored a selection of rows beside the shards.
    #[serde(rename = "_indices_data_files")]
    indices: Option<Vec<Shard>>,
}

#[derive(Deserialize)]
struct Shard {
    filename: String,
}

/// The shards of each split in their recorded order, if `folder` was saved. A `Dataset` is the split `train`.
pub(super) fn splits(tree: &FileTree, folder: &str) -> Result<Option<Splits>> {
    let has = |file| tree.has(&join(folder, file));
    if has("state.json") && has("dataset_info.json") {
        return Ok(Some([("train".into(), shards(tree, folder)?)].into()));
    }
    let has_states = tree.names().iter().any(|name| name.ends_with("/state.json"));
    if !(has("dataset_dict.json") && has_states) {
        return Ok(None);
    }
    let DatasetDict { splits } = parse(tree, &join(folder, "dataset_dict.json"))?;
    let split = |split: String| shards(tree, &join(folder, &split)).map(|shards| (split, shards));
    splits.into_iter().map(split).collect::<Result<_>>().map(Some)
}

/// Returns the shards that an earlier save left behind, in any saved folder inside `tree`.
pub(super) fn stale_shards(tree: &FileTree) -> Result<HashSet<&String>> {
    let mut listed = HashMap::new();
    for folder in tree.names().iter().filter_map(|name| name.strip_suffix("/state.json")) {
        if tree.has(&join(folder, "dataset_info.json")) {
            listed.insert(folder, HashSet::<String>::from_iter(shards(tree, folder)?));
        }
    }
    let is_stale = |name: &&String| {
        let shards = name.rsplit_once('/').and_then(|(folder, _)| listed.get(folder));
        name.ends_with(".arrow") && shards.is_some_and(|shards| !shards.contains(*name))
    };
    Ok(tree.names().iter().filter(is_stale).collect())
}

fn shards(tree: &FileTree, folder: &str) -> Result<Vec<String>> {
    let name = join(folder, "state.json");
    let State { files, indices } = parse(tree, &name)?;
    ensure!(
        indices.is_none_or(|indices| indices.is_empty()),
        "{name} is from an early version of `datasets`; load the data and save it again"
    );
    Ok(files.iter().map(|shard| join(folder, &shard.filename)).collect())
}

fn parse<T: DeserializeOwned>(tree: &FileTree, name: &str) -> Result<T> {
    serde_json::from_str(&tree.text(name)?)
        .with_context(|| format!("{name} is not as `save_to_disk` writes it"))
}
