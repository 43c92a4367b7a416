//! The configurations and splits that a data set declares in the YAML at the top of its `README.md`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::{Splits, by_split};
use crate::options::DataFiles;

#[derive(Default)]
pub(super) struct Config {
    pub data_dir: Option<String>,
    /// `None` leaves the splits to the files' names.
    pub splits: Option<Splits>,
}

#[derive(Deserialize)]
struct Card {
    configs: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Entry {
    Declared(Declared),
    /// Old cards list bare names, which only their loading script understood.
    Name(#[expect(dead_code, reason = "only its type matters")] String),
}

#[derive(Deserialize)]
struct Declared {
    config_name: serde_json::Value,
    #[serde(default)]
    default: bool,
    data_dir: Option<String>,
    data_files: Option<Files>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Files {
    BySplit(Vec<SplitFiles>),
    Plain(DataFiles),
}

#[derive(Deserialize)]
struct SplitFiles {
    split: String,
    path: DataFiles,
}

impl Declared {
    /// A name such as 2023 is a number to YAML.
    fn name(&self) -> String {
        self.config_name.as_str().map_or_else(|| self.config_name.to_string(), str::to_owned)
    }
}

/// The configuration called `name`, or else, if `wants_default`, the default one.
pub(super) fn config(readme: Option<&Path>, name: Option<&str>, wants_default: bool) -> Result<Config> {
    let mut configs =
        readme.map(read).transpose().context("the YAML at the top of README.md")?.unwrap_or_default();
    let names: Vec<String> = configs.iter().map(Declared::name).collect();
    let index = match name {
        None | Some("default") if configs.is_empty() => return Ok(Config::default()),
        None if !wants_default => return Ok(Config::default()),
        Some(name) if configs.is_empty() => {
            bail!("it declares no configurations, so not `{name}`; leave that out")
        }
        Some(name) => (names.iter().position(|declared| declared == name))
            .with_context(|| format!("it has no configuration `{name}`, only: {}", names.join(", ")))?,
        None => (0..names.len())
            .find(|&index| names.len() == 1 || names[index] == "default" || configs[index].default)
            .with_context(|| format!("choose a configuration with --dataset_config: {}", names.join(", ")))?,
    };
    let Declared { data_dir, data_files, .. } = configs.swap_remove(index);
    let files = data_files.map(|files| match files {
        Files::Plain(files) => files,
        Files::BySplit(splits) => {
            DataFiles::BySplit(splits.into_iter().map(|files| (files.split, files.path)).collect())
        }
    });
    Ok(Config { data_dir, splits: files.as_ref().map(by_split).transpose()? })
}

fn read(readme: &Path) -> Result<Vec<Declared>> {
    /// The header is at the start; the largest published ones have a few megabytes.
    const MOST_BYTES: u64 = 64 << 20;
    let mut bytes = Vec::new();
    std::fs::File::open(readme)?.take(MOST_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let mut lines = text.trim_start_matches('\u{feff}').trim_start().lines();
    if lines.next().map(str::trim_end) != Some("---") {
        return Ok(Vec::new());
    }
    let yaml: Vec<&str> = lines.take_while(|line| line.trim_end() != "---").collect();
    if !yaml.iter().any(|line| line.starts_with("configs")) {
        return Ok(Vec::new());
    }
    let entries = serde_saphyr::from_str::<Card>(&yaml.join("\n"))?.configs.unwrap_or_default();
    let declared = |entry| if let Entry::Declared(config) = entry { Some(config) } else { None };
    Ok(entries.into_iter().filter_map(declared).collect())
}
